"""The whole search: sweep, verify the winner, and store it."""

import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ascend_xla_backend.chip import ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.space import Schedule, Space, describe, plain, schedules_in
from ascend_xla_backend.tuning.store import (
    Entry,
    PathLike,
    Shape,
    chip_key,
    read_store,
    save,
    target_chip,
    user_store,
)
from ascend_xla_backend.tuning.sweep import Problem, Trial, ranked, sweep
from ascend_xla_backend.tuning.verify import default_tolerance, verify, with_values


@dataclass(frozen=True)
class Tuning:
    """The winning `schedule`, its modelled time and its error. `trials` has all, fastest first."""

    name: str
    shape: dict[str, Any]
    schedule: Schedule
    time_us: float
    error: float
    trials: tuple[Trial, ...]


def tune(
    function: Callable[..., Any],
    *arguments: Any,
    space: Space,
    reference: Callable[..., Any],
    target: ChipLike | None = None,
    name: str | None = None,
    shape: Shape | None = None,
    scalars: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    store: PathLike | None = None,
    progress: bool = True,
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
        scalars: Values that steer a kernel and do not follow from integer arguments, by name.
        tolerance: For the largest difference in a result, over its largest value. By default
            2e-2 if an argument or a result has 16 bits, and otherwise 1e-4.
        store: A JSON file. By default the user's own.
        progress: Whether to print each trial to standard error.
    """

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    schedules, chip, path = schedules_in(space), target_chip(target), Path(store or user_store())
    name = name or getattr(getattr(function, "func", function), "__name__", "kernel")
    shape = plain(default_shape(arguments) if shape is None else shape)
    if tolerance is not None and not tolerance >= 0:
        raise AscendError(f"The tolerance is {tolerance}. Give a number from 0.")
    read_store(path)  # a fault in the store or in the reference should come before the long part
    problem = Problem(function, with_values(arguments), chip, scalars or {})
    expected = reference(*problem.arguments)

    digest = hashlib.sha256(repr((name, shape, chip_key(chip))).encode()).hexdigest()
    journal = Journal(path.with_name(f".{path.name}.{digest[:16]}.unfinished"))
    resumed = f", going on after {len(journal)} that were timed" * bool(journal)
    say(f"Tuning {name} ({describe(shape)}) on the {chip.name}{resumed}. Times are modelled.")
    trials = []
    for trial in sweep(problem, schedules, journal):
        trials.append(trial)
        say(f"{len(trials):4}/{len(schedules)} {trial}")

    limit = default_tolerance(problem.arguments, expected) if tolerance is None else tolerance
    trials = ranked(trials)
    for place, trial in enumerate(trials):
        if trial.time_us is None:
            break
        try:
            error = verify(problem, trial.schedule, expected, limit)
        except AscendError as fault:
            trials[place] = Trial(trial.schedule, None, str(fault))
            say(f"{'':6} {trials[place]}")
            continue
        save(Entry(name, shape, chip_key(chip), trial.schedule, round(trial.time_us, 2)), path)
        journal.discard()
        say(f"Best: {str(trial).strip()}, with an error of {error:.1e}. Stored in {path}")
        return Tuning(name, shape, trial.schedule, trial.time_us, error, tuple(ranked(trials)))
    journal.discard()
    reasons = "".join(f"\n  {describe(x.schedule)}: {x.reason}" for x in trials[:3])
    raise AscendError(f"No schedule of {name} works. Mend it, or widen the space.{reasons}")


def default_shape(arguments: Sequence[Any]) -> dict[str, str]:
    arrays = jax.tree.leaves(jax.eval_shape(lambda x: x, arguments))
    return {"arguments": " ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in arrays)}
