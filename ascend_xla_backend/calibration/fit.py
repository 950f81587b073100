"""Fits a chip's constants to the measured times of probes, and says how well each is known.

The unknowns are slownesses: a delay over its shipped figure, or a shipped rate over the rate. A
modelled time is piecewise linear in those, so Gauss-Newton needs only a few steps. The residuals
are relative errors in units of each row's uncertainty, under Huber's loss. A weak prior holds a
constant that no row responds to at its starting value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle

import numpy as np

from ascend_xla_backend.calibration.constants import (
    CLOCK,
    CONSTANTS,
    LAUNCH,
    WHOLE_NUMBERS,
    constants_in,
    is_rate,
    range_of,
)
from ascend_xla_backend.chip import Chip, extend_chip, shipped_chip
from ascend_xla_backend.timing.engine import Simulation
from ascend_xla_backend.validation.families import rebuild
from ascend_xla_backend.validation.rows import Row

LEAST_NOISE = 0.005  # of a row's time, however well its repeats agree
DETERMINED = 0.05  # the largest standard error, as a share of the value, that is taken as known
REFUTED = 4  # or else, the standard errors by which the value must be off the starting one
NEGLIGIBLE = 0.02  # a smaller change is not made, if it is also within two standard errors
_PRIOR = 1.0  # the standard deviation of a slowness, before any data
_HUBER = 3.0  # uncertainties, beyond which a residual counts linearly
_STEP = 0.1  # for a derivative. An event simulation is not smooth at a much finer scale
_MAX_STEPS = 24
_LEAST_GAIN = 0.1  # in the loss, to which a row that is off by its uncertainty adds 1


@dataclass(frozen=True)
class Estimate:
    """What the rows say of one constant. `value` is None if they do not determine it."""

    name: str
    before: float
    value: float | None = None
    standard_error: float | None = None

    @property
    def after(self) -> float:
        """The figure for the fitted chip."""
        if self.value is None or self.standard_error is None:
            return self.before
        slack = min(NEGLIGIBLE * self.before, 2 * self.standard_error)
        return self.before if abs(self.value - self.before) <= slack else self.value


def fit(probes: Sequence[Row], start: Chip) -> list[Estimate]:
    """Returns an estimate for each of CONSTANTS, from rows of probes that have times."""
    model = _Model(probes, start)
    point = _minimise(model)
    errors = _standard_errors(model, point)
    figures = start.figures()
    estimates = {name: Estimate(name, figures[name]) for name in CONSTANTS}
    values = model.values(point)
    for number, name in enumerate(model.names):
        slowness = point[number]
        error = errors[number]
        if error <= DETERMINED * slowness or abs(slowness - model.start[number]) >= REFUTED * error:
            scale = values[name] / slowness if is_rate(name) else model.shipped[number]
            value = values[name] if name in WHOLE_NUMBERS else float(f"{values[name]:.4g}")
            estimates[name] = Estimate(name, figures[name], value, float(error * scale))
    return list(estimates.values())


def with_figures(chip: Chip, figures: Mapping[str, float], name: str = "fitted") -> Chip:
    """Returns a chip under another name, with some of its figures replaced."""
    return extend_chip(name, chip.base, {**chip.changes(), **figures})


class _Model:
    """The probes' residuals as a function of a point, which has a slowness for each of `names`."""

    def __init__(self, probes: Sequence[Row], start: Chip) -> None:
        self._chip = start
        self._programs = [rebuild(row, start).program for row in probes]
        self._cycles = cache(self._simulate)
        self._measured = np.array([row.time_us for row in probes], float)
        noise = np.array([row.uncertainty_us or 0 for row in probes], float)
        self._uncertainty = np.hypot(noise, LEAST_NOISE * self._measured)

        used = list(map(constants_in, self._programs))
        self.names = [name for name in CONSTANTS if any(name in each for each in used)]
        self._responds = np.array([[x in {*each, CLOCK} for x in self.names] for each in used])
        shipped = shipped_chip(start.base)
        self._is_rate = np.array(list(map(is_rate, self.names)))
        self.shipped = np.array([shipped.figures()[name] for name in self.names], float)
        ends = np.array([range_of(name, shipped) for name in self.names]).T
        self.lowest, self.highest = np.sort(self._slowness(ends), axis=0)
        given = np.array([start.figures()[name] for name in self.names], float)
        self.start = self._slowness(given).clip(self.lowest, self.highest)

    def values(self, point: np.ndarray) -> dict[str, float]:
        values = self.shipped * point ** np.where(self._is_rate, -1, 1)
        pairs = zip(self.names, values.tolist(), strict=True)
        return {name: round(x) if name in WHOLE_NUMBERS else x for name, x in pairs}

    def residuals(self, point: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Returns the error of each row, or of those numbered, in units of its uncertainty."""
        rows = np.arange(len(self._programs)) if rows is None else rows
        chip = with_figures(self._chip, self.values(point))
        unlaunched = replace(chip, speeds=replace(chip.speeds, **dict.fromkeys(LAUNCH, 0)))
        times = [
            chip.speeds.time_to_launch(self._programs[row].groups)
            + self._cycles(row, unlaunched) / chip.clock_mhz
            for row in rows.tolist()
        ]
        residuals: np.ndarray = (times - self._measured[rows]) / self._uncertainty[rows]
        return residuals

    def jacobian(self, point: np.ndarray, direction: int) -> np.ndarray:
        """Returns one-sided derivatives. At the end of a range they are taken from inside it."""
        jacobian = np.zeros(self._responds.shape)
        here = self.residuals(point)
        for number, responds in enumerate(self._responds.T):
            step = direction * _STEP * max(point[number], 0.5)
            if not self.lowest[number] <= point[number] + step <= self.highest[number]:
                step = -step
            moved = point.copy()
            moved[number] += step
            rows = np.flatnonzero(responds)
            jacobian[rows, number] = (self.residuals(moved, rows) - here[rows]) / step
        return jacobian

    def _slowness(self, values: np.ndarray) -> np.ndarray:
        slowness: np.ndarray = (values / self.shipped) ** np.where(self._is_rate, -1, 1)
        return slowness

    def _simulate(self, row: int, chip: Chip) -> float:
        return Simulation(replace(self._programs[row], chip=chip), {}).run().cycles


def _minimise(model: _Model) -> np.ndarray:
    """Takes steps while they help. A Jacobian is costly, so it is kept until they stop helping."""

    def loss(point: np.ndarray) -> float:
        sizes = abs(model.residuals(point))
        huber = np.where(sizes < _HUBER, sizes**2, 2 * _HUBER * sizes - _HUBER**2)
        return float(huber.sum() + (((point - model.start) / _PRIOR) ** 2).sum())

    point = model.start
    directions = cycle((1, -1))  # a constant that a maximum hides may show on its other side
    jacobian = model.jacobian(point, next(directions))
    taken_here = 1  # Jacobians
    for _ in range(_MAX_STEPS):
        step = _linear_minimum(model, point, jacobian) - point
        best = min((point + share * step for share in (1, 0.5, 0.2)), key=loss)
        gain = loss(point) - loss(best)
        if gain > max(_LEAST_GAIN, loss(point) / 100):
            point = best
            taken_here = 0
            if gain > loss(point) / 10:
                continue
        elif taken_here == 2:
            break
        jacobian = model.jacobian(point, next(directions))
        taken_here += 1
    return point


def _linear_minimum(model: _Model, point: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Minimises the loss of the linearised model, by reweighted least squares within the ranges."""
    residuals = model.residuals(point)
    step = np.zeros_like(point)
    for _ in range(10):
        weights = np.sqrt(_HUBER / np.maximum(abs(residuals + jacobian @ step), _HUBER))
        matrix = np.vstack([weights[:, None] * jacobian, np.eye(len(point)) / _PRIOR])
        target = np.concatenate([-weights * residuals, (model.start - point) / _PRIOR])
        # A slowness may at most fall to a third in a step, lest it end where it has no effect.
        lowest = np.maximum(model.lowest, point / 3 - 0.01)
        step = _bounded_least_squares(matrix, target, lowest - point, model.highest - point)
    minimum: np.ndarray = point + step
    return minimum.clip(model.lowest, model.highest)


def _bounded_least_squares(
    matrix: np.ndarray, target: np.ndarray, lowest: np.ndarray, highest: np.ndarray
) -> np.ndarray:
    """Solves least squares, and again with each unknown that left its range held at that end."""
    solution = np.zeros(matrix.shape[1])
    is_free = np.ones(len(solution), bool)
    while True:
        rest = target - matrix[:, ~is_free] @ solution[~is_free]
        solution[is_free] = np.linalg.lstsq(matrix[:, is_free], rest)[0]
        is_outside = (solution < lowest) | (solution > highest)
        if not is_outside.any():
            return solution
        solution = solution.clip(lowest, highest)
        is_free &= ~is_outside


def _standard_errors(model: _Model, point: np.ndarray) -> np.ndarray:
    """Returns each slowness's standard error, with all the others free to make up for it.

    It is the worse of the two directions, so a constant that is only bounded is not determined. A
    row that the model cannot match counts as that much less certain.
    """
    weights = 1 / np.maximum(1, abs(model.residuals(point)))

    def errors(direction: int) -> np.ndarray:
        jacobian = weights[:, None] * model.jacobian(point, direction)
        information = jacobian.T @ jacobian + np.eye(len(point)) / _PRIOR**2
        variances: np.ndarray = np.diag(np.linalg.inv(information))
        # Where most of what is known is the prior, the rows have determined nothing.
        return np.where(variances < (_PRIOR / 4) ** 2, np.sqrt(variances), np.inf)

    worst: np.ndarray = np.maximum(errors(1), errors(-1))
    return worst
