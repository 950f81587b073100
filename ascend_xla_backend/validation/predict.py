"""The modelled time of each row, and the errors against those that were measured."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.timing.engine import MAX_EVENTS, Simulation
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.validation.families import Rebuilt, family_of, rebuild
from ascend_xla_backend.validation.rows import Row
from ascend_xla_backend.validation.work import events_in

WHOLE_EVENTS = 25_000_000  # a longer row is extrapolated if it can be. None in measured.csv is


@dataclass(frozen=True)
class Prediction:
    """A row with its modelled time."""

    row: Row
    time_us: float | None
    reason: str = ""  # why there is no time
    is_extrapolated: bool = False

    @property
    def error(self) -> float | None:
        """The error as a share of the measured time. It is negative if the model is too fast."""
        return self.time_us / self.row.time_us - 1 if self.time_us and self.row.time_us else None


def predict(
    row: Row, speeds: Mapping[str, float] | None = None, chip: Chip | None = None
) -> Prediction:
    """Rebuilds a row's kernel and times it, on its own chip or on a `chip` that extends that.

    `speeds` replace those of the chip, by name.
    """

    def time_of(program: Program) -> float:
        changed = replace(program.chip, speeds=replace(program.chip.speeds, **speeds or {}))
        return _time(rebuilt, replace(program, chip=changed))

    try:
        rebuilt = rebuild(row, chip)
        require_legal(rebuilt.program)
        if not (rebuilt.length and (short := _shorter_length(rebuilt))):
            return Prediction(row, time_of(rebuilt.program))
        second, first = (time_of(rebuilt.length.build(n * short)) for n in (2, 1))
    except AscendError as error:
        return Prediction(row, None, str(error))
    time = first + (second - first) * (rebuilt.length.value / short - 1)
    return Prediction(row, time, is_extrapolated=True)


def _shorter_length(rebuilt: Rebuilt) -> int | None:
    """Returns a length to simulate, along with its double, if the whole is too long."""
    work = _work(rebuilt.program)
    length = rebuilt.length
    if not length or work <= WHOLE_EVENTS:
        return None
    short = length.step * max(1, length.value * WHOLE_EVENTS // (6 * work * length.step))
    return short if 3 * short < length.value else None


def _work(program: Program) -> int:
    """Counts events. The first group has the most, which can show that a Program is small."""
    most = events_in(program, 0) * program.groups
    groups = range(program.groups)
    return most if most <= WHOLE_EVENTS else sum(events_in(program, group) for group in groups)


def _time(rebuilt: Rebuilt, program: Program) -> float:
    if (work := _work(program)) > MAX_EVENTS:
        raise AscendError(
            f"it is too large to simulate: about {work // 10**6:,} million events, against a limit "
            f"of {MAX_EVENTS // 10**6} million.",
            fix="Use a smaller shape.",
        )
    profile = Profile(Simulation(program, {}, rebuilt.bypass_l2))
    return profile.time_us * (profile.busy["vector.V"] if rebuilt.on_core else 1)


def predict_all(rows: Iterable[Row], chip: Chip | None = None) -> Iterator[Prediction]:
    """Yields each row's prediction in order, from several threads.

    The native model releases the interpreter's lock. Unlike an executor's, this pool's threads do
    not hold up the exit after Ctrl-C.
    """
    with ThreadPool() as pool:
        yield from pool.imap(partial(predict, chip=chip), rows)


def errors_by_group(predictions: Iterable[Prediction]) -> dict[str, list[float]]:
    """Returns the absolute errors of the grade A rows, and of each family."""
    groups: dict[str, list[float]] = defaultdict(list)
    for prediction in predictions:
        if prediction.error is not None:
            groups[family_of(prediction.row)].append(abs(prediction.error))
            if prediction.row.grade == "A":
                groups["grade A"].append(abs(prediction.error))
    return dict(sorted(groups.items(), key=lambda item: (item[0] != "grade A", item[0])))
