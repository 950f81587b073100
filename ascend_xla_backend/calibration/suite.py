"""The kernels that `calibrate` times, as rows that `validate` can rebuild.

Each probe is dominated by one or two constants. A card repeats a kernel on a warm L2, while the
model starts cold, so every probe is made to take the same time on both: it either streams through
several times L2's capacity, or goes round a small set of lines hundreds of times.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import ceil_div, round_up
from ascend_xla_backend.validation.predict import predict
from ascend_xla_backend.validation.rows import Row

PROBES = "C1"  # the family of the rows that are fitted
DURATION_US = 100  # long enough that the launch and the first misses are about 1% of it
# A cache that evicts at random still hits 2% of a stream that is this many times its size.
STREAM_L2S = 4
_TILE = "64x256"
_TILE_BYTES = 2**15
_BATCH = 32  # every count is a multiple of this, and so of the transfers in flight


class _Kernel(NamedTuple):
    """A row's words. `{}` in the schedule stands for the count that makes it last DURATION_US."""

    kernel: str
    shape: str
    dtype: str
    schedule: str


def _launch(chip: Chip) -> Iterator[_Kernel]:
    counts = {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, chip.groups}
    for groups in sorted(x for x in counts if x <= chip.groups):
        yield _Kernel("empty", "", "int32", f"{groups} groups")
    yield _Kernel("signals", "", "int32", "{} times")


def _cube(_: Chip) -> Iterator[_Kernel]:
    """Large matmuls give the clock, since the cube takes one cycle for each product of fractals."""
    large = [(128, 128, 64), (128, 64, 128), (64, 128, 128)]
    shortest = [(32, 80, 16), (80, 32, 16), (16, 160, 16)]  # that need no barrier
    shapes = {
        "matmul": [*large, *shortest, (16, 16, 16)],  # the last waits out its latency
        "l1_to_l0a": [(128, 16, 128), (16, 16, 16)],
        "l1_to_l0b": [(16, 128, 128), (16, 16, 16)],
        "l0c_to_l1": [(128, 128, 16), (16, 16, 16)],
        "l0c_to_gm": [(128, 128, 16)],
    }
    for step, sizes in shapes.items():
        for m, n, k in sizes:
            yield _Kernel(step, f"M={m} N={n} K={k}", "fp16", "{} times")


def _l2(chip: Chip) -> Iterator[_Kernel]:
    alone = "1 vector core; {} times"
    yield _Kernel("load", "1x16", "fp16", f"{alone}; 1 tile each; 1 in flight")
    yield _Kernel("load", "1x16", "fp16", f"{alone}; 1 tile each; 32 in flight")
    yield _Kernel("load", "128x16", "fp16", f"{alone}; 1 tile each; 4 in flight")
    yield _Kernel("load", _TILE, "fp16", f"{alone}; 1 tile each; 4 in flight")
    yield _Kernel("store", _TILE, "fp16", f"{alone}; 4 tiles each; 4 in flight")
    # Each core reads its own lines, then all read the same lines at once, and then each line's
    # readers come far enough apart that the earlier ones no longer count.
    together = "all cores; 4 in flight"
    for shape in (_TILE, "48x256"):
        yield _Kernel("load", shape, "fp16", f"{together}; 1 tile each; 200 times")
    for tiles in (4, 8):
        yield _Kernel("load", _TILE, "fp16", f"{together}; {tiles} shared tiles; 100 times")
    for shape, each in ((_TILE, 1), ("48x256", 1), ("40x256", 2), ("32x256", 2)):
        tiles = each * 3 * chip.groups
        yield _Kernel("load", shape, "fp16", f"{together}; {tiles} shared tiles; 600 times")


def _hbm(chip: Chip) -> Iterator[_Kernel]:
    total = ceil_div(STREAM_L2S * max(chip.l2_mib, 8) * 2**20, _TILE_BYTES)
    for kernel, cores, count in (
        ("load", "1 vector core", 1),
        ("load", "all cores", 3 * chip.groups),
        ("store", "all vector cores", 2 * chip.groups),
    ):
        tiles = round_up(ceil_div(total, count), 4)
        schedule = f"{cores}; 4 in flight; {tiles} tiles each; {tiles} times"
        yield _Kernel(kernel, _TILE, "fp16", schedule)


def _scalar(_: Chip) -> Iterator[_Kernel]:
    """Divisions keep the scalar unit busy, so that the time to issue an instruction adds to it."""
    yield _Kernel("TROWEXPAND", "64x8", "fp32", "{} times")
    for divisions in (64, 128, 256):
        yield _Kernel("TCOLEXPAND", "1x64", "fp32", f"{{}} times; then {divisions} divisions")
    for divisions in (28, 30, 32, 34, 40, 48, 64):
        yield _Kernel("TCOLEXPAND", "48x64", "fp32", f"{{}} times; then {divisions} divisions")
    # The divisions start when the last of the burst enters the queue, so they hide a queue's worth.
    for burst, divisions in ((24, 96), (40, 160), (64, 256), (160, 512)):
        schedule = f"{{}} times; bursts of {burst}; then {divisions} divisions"
        yield _Kernel("TEXP", "1x2048", "fp32", schedule)


def _vector(_: Chip) -> Iterator[_Kernel]:
    """A long instruction gives the cycles of a repeat, and a short one the latency.

    Nothing shows a select's latency, or tells a block reduction's cycles from its latency.
    """
    plain = (
        "TADD TMUL TMAX TDIV TADDS TMULS TEXP TLOG TSQRT TABS TCVT TCMPS TEXPANDS TMOV TAND TSHLS"
    )
    shapes = {name: ["1x8192", "1x768"] for name in plain.split()}
    shapes["TSEL"] = ["1x8192"]
    shapes["TCOLEXPAND"] = ["64x64"]  # short machine instructions, one after another
    shapes["TCOLMAX"] = ["64x64"]  # each waits for the one before
    shapes["TADD"] += ["1x736"]  # its last repeat is masked
    shapes["TMOV"] += ["1x736"]
    shapes["TROWSUM"] = shapes["TROWMAX"] = ["128x64", "2x64"]
    shapes["TROWEXPANDADD"] = ["248x8", "240x8", "64x8", "16x8"]
    shapes["TTRANS"] = ["1024x8", "128x8"]
    for name, sizes in shapes.items():
        for shape in sizes:
            yield _Kernel(name, shape, "fp32", "{} times")


def _permutation(_: Chip) -> Iterator[_Kernel]:
    shapes = {
        "TGATHER": ["1x4096", "1x64"],
        "TGATHER_PATTERN": ["1x4096", "1x64"],
        "TSORT32": ["1x2048", "1x32"],
        "TMRGSORT": ["1x4096", "1x512", "1x256"],
    }
    for name, sizes in shapes.items():
        for shape in sizes:
            yield _Kernel(name, shape, "fp32", "{} times")


SETS: dict[str, Callable[[Chip], Iterator[_Kernel]]] = {
    "launch": _launch,
    "cube": _cube,
    "l2": _l2,
    "hbm": _hbm,
    "scalar": _scalar,
    "vector": _vector,
    "permutation": _permutation,
}


def rows_of_set(name: str, chip: Chip) -> list[Row]:
    """Returns the rows of one of SETS, sized for a chip, with no times."""
    rows = []
    for number, x in enumerate(SETS[name](chip), 1):
        schedule = f"{PROBES}; {x.schedule}"
        row = Row(f"{name}_{number}", x.kernel, chip.base, x.shape, x.dtype, schedule)
        rows.append(_lengthened(row, chip) if "{}" in schedule else row)
    return rows


def _lengthened(row: Row, chip: Chip) -> Row:
    """Fills in the count that makes a row last about DURATION_US."""

    def time_us(times: int) -> float:
        trial = predict(replace(row, schedule=row.schedule.format(times)), chip=chip)
        if trial.time_us is None:
            raise AscendError(f"The {chip.name} cannot run the kernel {row.id}: {trial.reason}")
        return trial.time_us

    batch_us = time_us(2 * _BATCH) - time_us(_BATCH)
    batches = ceil(DURATION_US / batch_us)
    return replace(row, schedule=row.schedule.format(batches * _BATCH))
