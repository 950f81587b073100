"""The whole search: sweep, verify the winner, and store it."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.typing import ArrayLike

from ascend_xla_backend.chip import ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.runtime.selection import find_runtime, find_target
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.space import Schedule, Space, describe, plain, schedules_in
from ascend_xla_backend.tuning.store import (
    MEASURED,
    MODELLED,
    Entry,
    PathLike,
    Shape,
    chip_key,
    read_store,
    save,
    user_store,
)
from ascend_xla_backend.tuning.sweep import Problem, Trial, ranked, sweep
from ascend_xla_backend.tuning.verify import (
    default_tolerance,
    picks_among_ties,
    verify,
    with_values,
)
from ascend_xla_backend.tuning.winner import first_verified


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`: the winning `schedule`, its time and its error.

    `trials` has every schedule that was tried, fastest first. `timing` says whether the times are
    "modelled", or "measured" on a card.
    """

    name: str
    shape: Schedule
    schedule: Schedule
    time_us: float
    error: float
    trials: tuple[Trial, ...]
    timing: str = MODELLED


def tune(
    function: Function,
    *arguments: PyTree,
    space: Space,
    reference: Function,
    target: ChipLike | None = None,
    name: str | None = None,
    shape: Shape | None = None,
    scalars: Mapping[str, ArrayLike] | None = None,
    tolerance: float | None = None,
    store: PathLike | None = None,
    progress: bool = True,
    device: str = "emulator",
) -> Tuning:
    """Finds the fastest right schedule for `function(*arguments, **schedule)`, and stores it.

    If it is interrupted, the same call goes on from where it stopped.

    Args:
        arguments: Arrays, or pytrees of them. A `jax.ShapeDtypeStruct` gets random values.
        space: The options for each keyword, or a list of schedules. One that the function or the
            compiler refuses is skipped, with the reason.
        reference: Gives the right results for `arguments`.
        target: As `emulate`'s chip.
        name, shape: What `tuned` will find it by. By default the function's name, and
            `{"arguments": "float32[64,128] ..."}`.
        scalars: Operands that control a kernel's addresses or branches, by name, if they do not
            follow from integer arguments.
        tolerance: For the largest difference in a result, over its largest value. By default
            2e-2 if an argument or a result has 16 bits, and otherwise 1e-4. For integers it is
            the share that may be off by 1, or by more if the reference ranks floats.
        store: A JSON file. By default the user's own.
        progress: Whether to print each trial to standard error.
        device: With "npu", the schedules are timed on a card, and the winner is verified there.
            The target is then by default the card's own chip.
    """

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    schedules = schedules_in(space)
    chip = find_target(find_runtime(device), target or None)
    timing = MEASURED if device == "npu" else MODELLED
    path = Path(store or user_store())
    name = name or getattr(getattr(function, "func", function), "__name__", "kernel")
    shape = plain(default_shape(arguments) if shape is None else shape)
    if tolerance is not None and not tolerance >= 0:
        raise AscendError(f"The tolerance is {tolerance}.", fix="Give a number from 0.")
    read_store(path)  # a fault in the store or in the reference should come before the long part
    problem = Problem(function, with_values(arguments), chip, scalars or {}, device)
    expected = reference(*problem.arguments)

    digest = hashlib.sha256(repr((name, shape, chip_key(chip), timing)).encode()).hexdigest()
    journal = Journal(path.with_name(f".{path.name}.{digest[:16]}.unfinished"))
    resumed = f", going on after {len(journal)} that were timed" if journal else ""
    say(f"Tuning {name} ({describe(shape)}) on the {chip.name}{resumed}. Times are {timing}.")
    trials = []
    for trial in sweep(problem, schedules, journal):
        trials.append(trial)
        say(f"{len(trials):4}/{len(schedules)} {trial}")

    limit = default_tolerance(problem.arguments, expected) if tolerance is None else tolerance
    trials = ranked(trials)

    def reject(trial: Trial, fault: AscendError) -> None:
        rejected = Trial(trial.schedule, None, str(fault))
        trials[trials.index(trial)] = rejected
        say(f"{'':6} {rejected}")

    timed = [trial for trial in trials if trial.time_us is not None]
    has_ties = picks_among_ties(reference, problem.arguments)
    winner = first_verified(
        timed, lambda x: verify(problem, x.schedule, expected, limit, has_ties), reject
    )
    if winner is None:
        journal.discard()
        reasons = "".join(f"\n  {describe(x.schedule)}: {x.reason}" for x in trials[:3])
        raise AscendError(f"No schedule of {name} works. Mend it, or widen the space.{reasons}")
    best, error = winner
    assert best.time_us is not None
    save(Entry(name, shape, chip_key(chip), best.schedule, round(best.time_us, 2), timing), path)
    journal.discard()
    say(f"Best: {str(best).strip()}, with an error of {error:.1e}. Stored in {path}")
    return Tuning(name, shape, best.schedule, best.time_us, error, tuple(ranked(trials)), timing)


def default_shape(arguments: Sequence[PyTree]) -> dict[str, str]:
    """Returns the shape under which a schedule is stored if none is given: the arguments' types."""
    arrays = jax.tree.leaves(jax.eval_shape(lambda x: x, arguments))
    return {"arguments": " ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in arrays)}
