"""The modelled time of each row, and the errors against those that were measured."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.timing.engine import Simulation
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.validation.families import family_of, rebuild
from ascend_xla_backend.validation.rows import Row


@dataclass(frozen=True)
class Prediction:
    row: Row
    time_us: float | None
    reason: str = ""  # why there is no time

    @property
    def error(self) -> float | None:
        """As a share of the measured time. It is negative where the model is too fast."""
        return self.time_us / self.row.time_us - 1 if self.time_us and self.row.time_us else None


def predict(row: Row) -> Prediction:
    try:
        rebuilt = rebuild(row)
        require_legal(rebuilt.program)
        profile = Profile(Simulation(rebuilt.program, {}, rebuilt.bypass_l2))
    except AscendError as error:
        return Prediction(row, None, str(error))
    return Prediction(row, profile.time_us * (profile.busy["vector.V"] if rebuilt.on_core else 1))


def predict_all(rows: Iterable[Row]) -> Iterator[Prediction]:
    """In order. The native model releases the interpreter's lock, so threads run side by side."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield from pool.map(predict, rows)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def errors_by_group(predictions: Iterable[Prediction]) -> dict[str, list[float]]:
    """The sizes of the errors of the grade A rows, and of each family."""
    groups: dict[str, list[float]] = defaultdict(list)
    for prediction in predictions:
        if prediction.error is not None:
            for name in ["grade A"] * (prediction.row.grade == "A") + [family_of(prediction.row)]:
                groups[name].append(abs(prediction.error))
    return dict(sorted(groups.items(), key=lambda item: (item[0] != "grade A", item[0])))
