"""Compiles and times a function under each of its schedules."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ascend_xla_backend.calls import TracedCall, tally, trace_launches
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.timing.profile import Profile, profile
from ascend_xla_backend.tuning.journal import Journal, Outcome
from ascend_xla_backend.tuning.space import Schedule, describe


@dataclass(frozen=True)
class Trial:
    """One schedule, with the modelled time of all its launches or the reason that it has none."""

    schedule: Schedule
    time_us: float | None
    reason: str = ""

    def __str__(self) -> str:
        if self.time_us is None:
            return f"{'skipped':>13}  {describe(self.schedule)}: {self.reason.splitlines()[0]}"
        return f"{self.time_us:10,.1f} us  {describe(self.schedule)}"


@dataclass(frozen=True)
class Problem:
    """`function(*arguments, **schedule)` on a chip. `scalars` are by name, for any launch."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    chip: Chip
    scalars: Mapping[str, Any]

    def trace(self, schedule: Schedule) -> list[TracedCall]:
        """A call for each launch. Integer arrays are taken as constants, since they may steer."""
        leaves, tree = jax.tree.flatten(self.arguments)
        unknown = [None if _may_steer(x) else x for x in leaves]

        def call(traced: list[Any]) -> Any:
            merged = (x if y is None else y for x, y in zip(leaves, traced, strict=True))
            return self.function(*jax.tree.unflatten(tree, merged), **schedule)

        if not (calls := trace_launches(call, [unknown], {}, self.chip)):
            raise AscendError("the function makes no pallas_call. Give one that does.")
        return calls

    def scalars_of(self, program: Program) -> dict[str, Any]:
        return {x.name: self.scalars[x.name] for x in program.operands if x.name in self.scalars}

    def profiles(self, calls: Iterable[TracedCall]) -> list[Profile]:
        """One for each. A launch that is repeated is timed once."""
        calls = list(calls)
        programs = ((call, compile_call(*call)) for call, _ in tally(calls))
        timed = {id(call): profile(x, self.scalars_of(x)) for call, x in programs}
        return [timed[id(call)] for call in calls]


def sweep(problem: Problem, schedules: Iterable[Schedule], journal: Journal) -> Iterator[Trial]:
    """Schedules that trace to the same kernels are timed once."""
    for schedule in schedules:
        outcome = _outcome(problem, schedule, journal)
        yield (
            Trial(schedule, None, outcome) if isinstance(outcome, str) else Trial(schedule, outcome)
        )


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The fastest first and the skipped last. Ties keep their order."""
    return sorted(trials, key=lambda trial: np.inf if trial.time_us is None else trial.time_us)


def _outcome(problem: Problem, schedule: Schedule, journal: Journal) -> Outcome:
    try:
        calls = problem.trace(schedule)
    except Exception as error:  # the function's own way to refuse a schedule, whatever it is
        return str(error).strip() or type(error).__name__
    fingerprint = _fingerprint(calls, problem.scalars)
    if (outcome := journal.get(fingerprint)) is None:
        try:
            outcome = sum(x.time_us for x in problem.profiles(calls))
        except AscendError as error:
            outcome = str(error)
        journal.add(fingerprint, outcome)
    return outcome


def _fingerprint(calls: Sequence[TracedCall], scalars: Mapping[str, Any]) -> str:
    """Of all that the time depends on, so that a kernel that has been edited is timed again."""
    parts: list[Any] = [*scalars, *map(np.asarray, scalars.values())]
    for (operands, params, chip), count in tally(calls):
        mapping = params["grid_mapping"]
        blocks = [(x.index_map_jaxpr, x.pipeline_mode) for x in mapping.block_mappings]
        parts += *operands, params, blocks, chip, count
    texts = (x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in parts)
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def _may_steer(x: Any) -> bool:
    return not isinstance(x, jax.ShapeDtypeStruct) and jax.typeof(x).dtype in ("int32", "bool")
