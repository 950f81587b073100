"""Compiles and times a function under each of its schedules."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.calls import TracedCall, tally, trace_launches
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError, BuildError, DeviceError, DeviceLost
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.timing.api import profile
from ascend_xla_backend.timing.measurement import measure
from ascend_xla_backend.timing.profile import Profile
from ascend_xla_backend.tuning.journal import Journal, Outcome
from ascend_xla_backend.tuning.space import Keywords, Schedule, describe
from ascend_xla_backend.version import backend_version


@dataclass(frozen=True)
class Trial:
    """One schedule, with the time of all its launches or the reason that it has none."""

    schedule: Schedule
    time_us: float | None
    reason: str = ""

    def __str__(self) -> str:
        if self.time_us is None:
            return f"{'skipped':>13}  {describe(self.schedule)}: {self.reason.splitlines()[0]}"
        return f"{self.time_us:10,.1f} us  {describe(self.schedule)}"


@dataclass(frozen=True)
class Problem:
    """What is tuned: `function(*arguments, **schedule)` on a chip.

    `scalars` gives, by name, operands that control any launch's addresses or branches.
    `device` times it and verifies it. The emulator's times are modelled.
    """

    function: Function
    arguments: Sequence[PyTree]
    chip: Chip
    scalars: Mapping[str, ArrayLike]
    device: str = "emulator"

    def trace(self, schedule: Keywords) -> list[TracedCall]:
        """Returns a call for each launch.

        Integer arrays are taken as constants, since they may control addresses or branches.
        """
        leaves, tree = jax.tree.flatten(self.arguments)
        unknown = [None if _is_integer_array(x) else x for x in leaves]

        def call(traced: list[Array | None]) -> PyTree:
            merged = (x if y is None else y for x, y in zip(leaves, traced, strict=True))
            return self.function(*jax.tree.unflatten(tree, merged), **schedule)

        calls = trace_launches(call, [unknown], {}, self.chip)
        if not calls:
            raise AscendError("the function makes no pallas_call.", fix="Give one that does.")
        return calls

    def scalars_of(self, program: Program) -> dict[str, ArrayLike]:
        """Returns those of `scalars` that are operands of this Program."""
        return {x.name: self.scalars[x.name] for x in program.operands if x.name in self.scalars}

    def profiles(self, calls: Iterable[TracedCall]) -> list[Profile]:
        """Returns a profile for each call. A launch that is repeated is timed once."""
        calls = list(calls)
        timed = {}
        for call, _ in tally(calls):
            program = compile_call(*call)
            timed[id(call)] = profile(program, self.scalars_of(program))
        return [timed[id(call)] for call in calls]

    def time_us(self, calls: Sequence[TracedCall]) -> float:
        """Returns the sum of the launches' times, each taken alone."""
        if self.device == "emulator":
            return sum(x.time_us for x in self.profiles(calls))
        programs = [(compile_call(*call), count) for call, count in tally(calls)]
        return sum(count * measure(x, self.scalars_of(x)).time_us for x, count in programs)


def sweep(problem: Problem, schedules: Iterable[Schedule], journal: Journal) -> Iterator[Trial]:
    """Yields a trial for each schedule. Those that trace to the same kernels are timed once."""
    for schedule in schedules:
        outcome = _outcome(problem, schedule, journal)
        if isinstance(outcome, str):
            yield Trial(schedule, None, outcome)
        else:
            yield Trial(schedule, outcome)


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Sorts trials, the fastest first and the skipped last. Ties keep their order."""
    return sorted(trials, key=lambda trial: np.inf if trial.time_us is None else trial.time_us)


def _outcome(problem: Problem, schedule: Schedule, journal: Journal) -> Outcome:
    try:
        calls = problem.trace(schedule)
    except Exception as error:  # the function's own way to refuse a schedule, whatever it is
        return str(error).strip() or type(error).__name__
    fingerprint = _fingerprint(calls, problem.scalars)
    if (outcome := journal.get(fingerprint)) is None:
        try:
            outcome = problem.time_us(calls)
        except BuildError as error:  # it is not recorded, since CANN may be mended
            return str(error)
        except DeviceLost as error:
            journal.add(fingerprint, error.problem)
            fix = f"{error.fix} Run the same search again to go on without this schedule."
            raise type(error)(f"At {describe(schedule)}: {error.problem}", fix=fix) from None
        except DeviceError:  # no schedule is to blame
            raise
        except AscendError as error:
            outcome = str(error)
        journal.add(fingerprint, outcome)
    return outcome


def _fingerprint(calls: Sequence[TracedCall], scalars: Mapping[str, ArrayLike]) -> str:
    """Hashes all that a time depends on: the kernels, their scalars, the chip and the backend."""
    digest = hashlib.sha256(backend_version().encode())
    for name, values in scalars.items():
        digest.update(name.encode() + b"\0" + np.asarray(values).tobytes())
    for call, count in tally(calls):
        mappings = call.params["grid_mapping"].block_mappings
        blocks = [(x.index_map_jaxpr, x.pipeline_mode) for x in mappings]
        for part in (*call.operands, call.params, blocks, call.chip, count):
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
            digest.update(b"\0")
    return digest.hexdigest()


def _is_integer_array(x: ArrayLike | jax.ShapeDtypeStruct) -> bool:
    return not isinstance(x, jax.ShapeDtypeStruct) and jax.typeof(x).dtype in ("int32", "bool")
