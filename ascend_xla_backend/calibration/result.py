"""A calibration: the fitted chip, its errors on the rows, and both as text."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascend_xla_backend.calibration.fit import Estimate, fit, with_figures
from ascend_xla_backend.calibration.suite import PROBES
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.validation.clauses import chip_of
from ascend_xla_backend.validation.families import family_of
from ascend_xla_backend.validation.predict import predict_all
from ascend_xla_backend.validation.rows import Row

MAX_PROBES = 1000
MISFIT = 0.1  # a row that is still off by more than this is named
_WIDTH = 100


@dataclass(frozen=True)
class RowErrors:
    """How far the model is from a row, as a share of its time, before the fit and after it."""

    row: Row
    before: float
    after: float

    @property
    def is_fitted(self) -> bool:
        return family_of(self.row) == PROBES


@dataclass(frozen=True)
class Calibration:
    """The result of a fit. `unused` has the reason for each row that could not be compared."""

    chip: Chip
    estimates: Sequence[Estimate]
    errors: Sequence[RowErrors]
    unused: Sequence[tuple[Row, str]]

    @property
    def undetermined(self) -> list[str]:
        return [x.name for x in self.estimates if x.value is None]

    @property
    def changed(self) -> list[Estimate]:
        return [x for x in self.estimates if x.after != x.before]


def calibrate(rows: Sequence[Row], start: Chip | None = None) -> Calibration:
    """Fits a chip to the probes among some rows. The other rows are only predicted.

    The fit starts from `start`, or else from the chip that the probes name.
    """
    probes = [row for row in rows if family_of(row) == PROBES and row.time_us]
    if not 0 < len(probes) <= MAX_PROBES:
        raise AscendError(
            f"A fit takes 1 to {MAX_PROBES:,} timed {PROBES} rows, not {len(probes):,}.",
            fix="Give the rows that `calibrate` wrote on a card.",
        )
    if len(names := {chip_of(row.device).name for row in probes}) > 1:
        problem = f"The rows are from several chips: {', '.join(sorted(names))}."
        raise AscendError(problem, fix="Fit each chip's rows apart.")
    start = start or chip_of(probes[0].device)
    predictions = list(predict_all(rows, start))
    usable = [x for x in predictions if x.error is not None]
    unused = [(x.row, x.reason or "it has no time.") for x in predictions if x.error is None]
    probes = [x.row for x in usable if family_of(x.row) == PROBES]
    if not probes:
        row, reason = next(x for x in unused if family_of(x[0]) == PROBES and x[0].time_us)
        raise AscendError(f"No row can be fitted. Of {row.id}: {reason}")

    estimates = fit(probes, start)
    chip = with_figures(start, {x.name: x.after for x in estimates}, f"{start.base}-calibrated")
    errors = [
        RowErrors(before.row, before.error, after.error)
        for before, after in zip(usable, predict_all([x.row for x in usable], chip), strict=True)
        if before.error is not None and after.error is not None
    ]
    return Calibration(chip, estimates, errors, unused)


def format_chip_file(calibration: Calibration) -> str:
    """Returns a chip file. What the starting chip changed, and the fit did not, is kept."""
    chip = calibration.chip
    fitted = {x.name: x for x in calibration.changed}
    count = sum(x.is_fitted for x in calibration.errors)
    lines = [
        f"# Fitted to {count} measured kernels by `python -m ascend_xla_backend calibrate`.",
        "format = 1",
        f'name = "{chip.name}"',
        f'extends = "{chip.base}"',
        *(f"{key} = {value}" for key, value in chip.changes().items() if key not in fitted),
        "",
        "[fitted]",
        *(
            f"{x.name} = {x.after} # +/- {x.standard_error:.2g}; it was {x.before:g}"
            for x in fitted.values()
        ),
    ]
    if calibration.undetermined:
        text = f"Not determined, and left as they were: {', '.join(calibration.undetermined)}."
        lines += ["", *textwrap.wrap(text, _WIDTH, initial_indent="# ", subsequent_indent="# ")]
    return "\n".join([*lines, ""])


def format_calibration(calibration: Calibration) -> str:
    """Returns the report that the command prints."""
    sections = (_changes(calibration), _error_table(calibration), _remarks(calibration))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _changes(calibration: Calibration) -> Iterator[str]:
    if calibration.changed:
        yield f"{'Constant':36}{'before':>10}{'fitted':>10}  standard error"
    for x in calibration.changed:
        yield f"{x.name:36}{x.before:10g}{x.after:10g}  {x.standard_error:.2g}"
    agreeing = len(calibration.estimates) - len(calibration.changed) - len(calibration.undetermined)
    yield f"{len(calibration.changed)} constants changed, and the rows confirm {agreeing} others."


def _error_table(calibration: Calibration) -> Iterator[str]:
    groups: dict[str, list[RowErrors]] = defaultdict(list)
    for x in calibration.errors:
        groups["fitted" if x.is_fitted else "not fitted"].append(x)
    yield f"{'The model is off by':24}{'before':>18}{'after':>18}"
    yield f"{'':24}" + f"{'median':>10}{'worst':>8}" * 2
    for name, errors in groups.items():
        sides = [abs(x.before) for x in errors], [abs(x.after) for x in errors]
        figures = "".join(f"{statistics.median(side):10.1%}{max(side):8.1%}" for side in sides)
        yield f"{f'{len(errors)} rows, {name}':24}{figures}"


def _remarks(calibration: Calibration) -> Iterator[str]:
    if misfits := [x for x in calibration.errors if abs(x.after) > MISFIT]:
        listed = ", ".join(f"{x.row.id} ({x.row.kernel}, {x.after:+.0%})" for x in misfits)
        yield textwrap.fill(f"The fitted chip does not explain {listed}.", _WIDTH)
    if names := ", ".join(calibration.undetermined):
        yield textwrap.fill(
            f"The rows do not determine these, which are unchanged: {names}.", _WIDTH
        )
    for row, reason in calibration.unused:
        yield f"{row.id} was not used: {reason}"


def calibration_data(calibration: Calibration) -> dict[str, Json]:
    """Returns a calibration as `--json` gives it."""
    return {
        "chip": calibration.chip.name,
        "constants": {
            x.name: {"before": x.before, "after": x.after, "standard_error": x.standard_error}
            for x in calibration.estimates
            if x.value is not None
        },
        "undetermined": calibration.undetermined,
        "rows": [
            {
                "id": x.row.id,
                "fitted": x.is_fitted,
                "error_before": x.before,
                "error_after": x.after,
            }
            for x in calibration.errors
        ],
        "unused": [{"id": row.id, "reason": reason} for row, reason in calibration.unused],
    }
