"""Fits the launch cost to the vendor's short kernels in validation/short_kernels.csv.

The rows are every bfloat16 matmul, norm and SwiGLU of under 15 us in a sample of their sources.
Their schedules are not published, so each is rebuilt in the plainest way that fills the chip. What
its modelled work leaves of its measured time is the launch.

A row can also hold time of the host's, or of the vendor's own set-up, and several are far above
their neighbours. That only ever adds, so the fit is a quantile regression to the lower quartile,
on the logarithms of the times.
"""

import csv
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brute

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, Speeds, shipped_chip
from ascend_xla_backend.program.dtypes import ceil_div, round_up
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.validation.assembler import VECTOR_CORE, Assembler, window
from ascend_xla_backend.validation.kernels.gemm import gemm
from ascend_xla_backend.validation.rows import MEASURED

ROWS = MEASURED.with_name("short_kernels.csv")
# The values that are tried for each.
CONSTANTS = {
    "launch_us": slice(0, 5, 0.1),
    "launch_group_us": slice(0, 0.6, 0.01),
    "launch_groups": slice(4, 25, 4),
}
QUANTILE = 0.25
UNLIMITED = 10**6  # a rate at which HBM holds nothing up, as if L2 had every line


class ShortKernel(NamedTuple):
    """A measured row, with the core groups and the modelled work of its rebuilt kernel."""

    id: str
    time_us: float
    groups: int
    work_us: float

    def error(self, speeds: Speeds) -> float:
        return (speeds.time_to_launch(self.groups) + self.work_us) / self.time_us - 1


def matmul(chip: Chip, m: int, n: int, k: int) -> Program:
    """Gives each cube core one block of the result, the smallest for which there are cores."""
    m = round_up(m, 16)
    blocks = ((min(m, rows), columns) for rows in (64, 128) for columns in (32, 64, 128, 256))
    fitting = [x for x in blocks if (m // x[0]) * (n // x[1]) <= chip.groups]
    base = min(fitting, key=lambda x: (x[0] * x[1], sum(x)), default=(128, 256))
    stacked = ceil_div(m // base[0], chip.groups // (n // base[1]))
    share = (stacked * base[0], base[1])
    return gemm(chip, (m, n, k), share, (*base, 64), dtypes=("bf16", "bf16"))


def row_wise(chip: Chip, kernel: str, rows: int, columns: int) -> Program:
    """Shares the rows evenly among the vector cores, which work in float32."""
    share = ceil_div(rows, 2 * chip.groups)
    cores = ceil_div(rows, share)
    columns //= 2 if kernel == "swiglu" else 1
    build = Assembler(kernel, chip, ceil_div(cores, 2))
    core = build.vector
    names = ("x", "y", "residual") if kernel == "add_rms_norm" else ("x", "y")
    narrow = [core.tile("UB", "bf16", share, columns) for _ in names]
    x, y, spare = wide = [core.tile("UB", "f32", share, columns) for _ in range(3)]
    total = replace(core.tile("UB", "f32", 1, share), rows=share, columns=1, transposed=True)
    first = VECTOR_CORE * share

    def store(name: str) -> None:
        core.do("TCVT", narrow[0], x, "RINT")
        result = build.result(name, "bf16", rows, columns)
        core.do("TSTORE", window(result, first, 0, x.shape), narrow[0])

    with core.below(VECTOR_CORE, cores), core.in_sequence():
        for name, tile in zip(names, narrow, strict=True):
            operand = build.operand(name, "bf16", rows, columns)
            core.do("TLOAD", tile, window(operand, first, 0, tile.shape))
        for result, source in zip(wide, narrow, strict=False):
            core.do("TCVT", result, source, "RINT")
        if kernel == "add_rms_norm":
            core.do("TADD", x, x, spare)
            store("sum")
        if kernel == "swiglu":
            core.do("TMULS", spare, x, -1.0)
            core.do("TEXP", spare, spare)
            core.do("TADDS", spare, spare, 1.0)
            core.do("TDIV", x, x, spare)
        else:
            core.do("TMUL", spare, x, x)
            while spare.columns > 256:  # halving is much faster than TROWSUM's own folds
                spare = replace(spare, columns=spare.columns // 2)
                upper = replace(spare, address=spare.address + 4 * spare.columns)
                core.do("TADD", spare, spare, upper)
            core.do("TROWSUM", total, spare, spare)
            core.do("TSQRT", *[replace(total, rows=1, columns=share, transposed=False)] * 2)
            core.do("TROWEXPANDDIV", x, x, total)
        core.do("TMUL", x, x, y)
        store("z")
    return build.program()


def short_kernels() -> list[ShortKernel]:
    """Rebuilds and times every row."""
    kernels = []
    for row in csv.DictReader(ROWS.read_text().splitlines()):
        chip = shipped_chip(row["chip"])
        if row["l2"] == "warm":
            speeds = replace(chip.speeds, hbm_gb_per_s=UNLIMITED, hbm_core_rate=UNLIMITED)
            chip = replace(chip, speeds=speeds)
        sizes = [int(clause.partition("=")[2]) for clause in row["shape"].split()]
        if row["kernel"] == "matmul":
            program = matmul(chip, *sizes)
        else:
            program = row_wise(chip, row["kernel"], *sizes)
        profile = ascend.profile(program)
        work_us = profile.time_us - profile.launch_us
        kernels.append(ShortKernel(row["id"], float(row["time_us"]), program.groups, work_us))
    return kernels


def fit(kernels: Sequence[ShortKernel]) -> Speeds:
    """Returns the default chip's speeds, with the CONSTANTS fitted to some kernels."""

    def speeds_at(point: np.ndarray) -> Speeds:
        return replace(
            shipped_chip(DEFAULT_CHIP).speeds, **dict(zip(CONSTANTS, point, strict=True))
        )

    def loss(point: np.ndarray) -> float:
        errors = np.log1p([x.error(speeds_at(point)) for x in kernels])
        return float(np.maximum((1 - QUANTILE) * errors, -QUANTILE * errors).sum())

    return speeds_at(brute(loss, list(CONSTANTS.values()), finish=None))


def main() -> None:
    kernels = short_kernels()
    speeds = fit(kernels)
    for x in kernels:
        print(
            f"{x.id}: {x.time_us:5.1f} us measured, {x.work_us:4.1f} us of work "
            f"on {x.groups:2} groups, off by {x.error(speeds):+.0%}"
        )
    errors = [abs(x.error(speeds)) for x in kernels]
    print(", ".join(f"{name} = {getattr(speeds, name):g}" for name in CONSTANTS))
    print(f"{statistics.median(errors):.1%} at the median, and {max(errors):.1%} at worst")


if __name__ == "__main__":
    main()
