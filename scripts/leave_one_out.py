"""Measures the timing model's leave-one-out error on the grade A rows of measured.csv.

For each row, the fitted constants that name it in the chip's file are forgotten, and fitted again
to the other grade A rows by least squares on the logarithms of the times. The row is then predicted
with those. A constant that no other row responds to falls to the value at which it has no effect.
"""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ascend_xla_backend import chip
from ascend_xla_backend.validation.predict import predict
from ascend_xla_backend.validation.rows import Row, read_rows

CORE = Path(chip.__file__).with_name("chips") / "cores/dav-c220.toml"
# The range of each search: from the value with no effect, to one that is far too slow.
RANGES = {
    "hbm_efficiency": (1, 0.5),
    "hbm_core_rate": (64, 16),
    "hbm_write_cost": (1, 3),
    "l2_group_rate": (256, 32),
    "l2_read_rate": (256, 32),
    "l2_sharing_cost": (0, 1),
    "l2_sharing_cycles": (0, 200_000),
    "memory_latency_cycles": (0, 1000),
    "transfer_cycles": (0, 100),
    "issue_cycles": (0, 20),
}
PULL = 0.01  # towards no effect: the whole of a range weighs as much as a 1% error on one row
STEP = 0.02  # of a range, for a derivative. An event simulation is not smooth at a finer scale
MAX_STEPS = 12


class HeldOut(NamedTuple):
    """A row's error with the shipped constants, and with those that were fitted without it."""

    row: Row
    fitted_error: float
    error: float
    refitted: dict[str, float]


def constants_resting_on(row: Row) -> list[str]:
    """Returns the fitted constants that name a row in their comments."""
    fitted = CORE.read_text().partition("\n[fitted]")[2].partition("\n[assumed]")[0]
    lines = re.findall(r"(?m)^(\w+) = .*?#(.*)", fitted)
    return [constant for constant, comment in lines if row.id in comment]


def grade_a_rows() -> list[Row]:
    """Returns those that can be rebuilt, less the lone instruction, whose cost is its own time."""
    rows = (row for row in read_rows() if row.grade == "A" and "isolated" not in row.schedule)
    return [row for row in rows if predict(row).error is not None]


def error_of(row: Row, speeds: Mapping[str, float]) -> float:
    error = predict(row, speeds).error
    assert error is not None
    return error


def fit(constants: Sequence[str], rows: Sequence[Row]) -> dict[str, float]:
    """Fits constants to rows. The search starts at the slow end, where each has an effect."""
    absent, slowest = np.array([RANGES[name] for name in constants], float).T

    def speeds_at(point: np.ndarray) -> dict[str, float]:
        return dict(zip(constants, (absent + point * (slowest - absent)).tolist(), strict=True))

    start = np.ones(len(constants))
    ends = speeds_at(0 * start), speeds_at(start)
    responsive = [row for row in rows if error_of(row, ends[0]) != error_of(row, ends[1])]
    known: dict[bytes, np.ndarray] = {}

    def residuals(point: np.ndarray) -> np.ndarray:
        if point.tobytes() not in known:
            errors = [error_of(row, speeds_at(point)) for row in responsive]
            known[point.tobytes()] = np.concatenate([np.log1p(errors), PULL * point])
        return known[point.tobytes()]

    def jacobian(point: np.ndarray) -> np.ndarray:
        moved = [residuals(point + STEP * unit) for unit in np.eye(len(point))]
        return (np.array(moved) - residuals(point)).T / STEP

    found = least_squares(
        residuals, start, jacobian, (0, 1), "dogbox", ftol=1e-2, xtol=1e-2, max_nfev=MAX_STEPS
    )
    return {name: float(f"{value:.3g}") for name, value in speeds_at(found.x).items()}


def hold_out(row: Row, rows: Sequence[Row]) -> HeldOut:
    """Predicts one of `rows` without the constants that rest on it."""
    constants = constants_resting_on(row)
    refitted = fit(constants, [other for other in rows if other != row]) if constants else {}
    return HeldOut(row, error_of(row, {}), error_of(row, refitted), refitted)


def format_result(result: HeldOut) -> str:
    """Formats a line of the table in docs/timing.md."""
    refitted = ", ".join(f"`{name}` {value:g}" for name, value in result.refitted.items()) or "None"
    return f"| {result.row.id} | {refitted} | {result.fitted_error:+.0%} | {result.error:+.0%} |"


def main() -> None:
    rows = grade_a_rows()
    errors = []
    for row in rows:
        result = hold_out(row, rows)
        errors.append(abs(result.error))
        print(format_result(result), flush=True)
    print(f"{statistics.median(errors):.1%} at the median, and {max(errors):.1%} at worst")


if __name__ == "__main__":
    main()
