"""Stage 6. Gate: the fastest schedule that passes stages 4 and 5 again meets the time target."""

from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path

import jax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.plan import FusedKernel
from ascend_xla_backend.operators.accuracy import measure, programs_of, require_safe
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs, TuningResult
from ascend_xla_backend.operators.state import as_json, digest
from ascend_xla_backend.timing.api import profile
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.sweep import Problem, Trial, ranked, sweep
from ascend_xla_backend.tuning.winner import first_verified

FAILURE = "tuning"
JOURNAL = "timings.jsonl"
MAX_TRIALS = 120  # over all the kernels
MAX_WINNERS = 3  # after so many have failed, the schedule that was verified before stands

_Schedule = list[list[int]]  # a choice for each kernel, as JSON holds it


@dataclass(frozen=True)
class _Verdict:
    """A schedule in the log, with its error on each case, or None if it was rejected."""

    schedule: _Schedule
    errors: dict[str, float] | None


def needs(job: Job) -> Needs:
    return _topic(job), job.specification.target_us


def run(job: Job, folder: Path) -> str:
    kernels = job.plan.kernels
    journal = Journal(job.state.folder / JOURNAL)
    trials = [time_choices(x, max(4, MAX_TRIALS // len(kernels)), journal) for x in kernels]
    schedule, errors = _winner(job, trials)
    profiles = [profile(x) for x in programs_of(job.plan, schedule, job.types)]
    time_us = sum(x.time_us for x in profiles)
    target = job.specification.target_us
    roofline_us = sum(x.roofline_us for x in profiles)
    if target and time_us > target:
        raise GateError(
            "too_slow",
            f"the best schedule is modelled at {time_us:,.1f} us, and the target is {target:,g}. "
            + max(profiles, key=lambda x: x.time_us).limit,
            "Raise `target_us`, or change the function or its types.",
            time_us=time_us, target_us=target, roofline_us=roofline_us, schedule=schedule,
        )  # fmt: skip
    tried = {x.name: list(map(asdict, each)) for x, each in zip(kernels, trials, strict=True)}
    result = asdict(TuningResult(schedule, time_us, roofline_us, errors))
    (folder / "tuning.json").write_text(as_json(result | {"trials": tried}))
    return (
        f"Of {sum(map(len, trials))} tilings, the best is modelled at {time_us:,.1f} us, against a "
        f"roofline of {roofline_us:,.1f}: {schedule}. Its error is {max(errors.values()):.2g}."
    )


def time_choices(kernel: FusedKernel, most: int, journal: Journal) -> list[Trial]:
    """Times a kernel's tilings, fastest first. Each launch's time is independent of the others."""
    nodes = kernel.loops.nest.sources

    def launch(*arrays: jax.Array, choice: tuple[int, ...]) -> list[jax.Array]:
        return list(kernel.run(dict(zip(nodes, arrays, strict=True)), choice).values())

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in nodes]
    choices = [{"choice": choice} for choice in kernel.choices[:most]]
    return ranked(sweep(Problem(launch, types, kernel.chip, {}), choices, journal))


def _topic(job: Job) -> str:
    return digest(job.made_by("reference", "design", "construct"), job.tolerance)


def _winner(job: Job, trials: list[list[Trial]]) -> tuple[_Schedule, dict[str, float]]:
    """Returns the fastest schedule that passes, or else the default, with its errors."""
    default = [list(choice) for choice in job.plan.default]
    timed = [[list(x.schedule["choice"]) for x in each if x.time_us] for each in trials]
    by_rank = (
        [each[rank] if rank < len(each) else x for each, x in zip(timed, default, strict=True)]
        for rank in range(MAX_WINNERS)
    )
    # The log spares a schedule that an earlier run has verified or rejected.
    verdicts = job.state.remembered(_topic(job), _Verdict)
    rejected = [x.schedule for x in verdicts if not x.errors]
    candidates = (x for x in takewhile(lambda x: x != default, by_rank) if x not in rejected)

    def note(schedule: _Schedule, outcome: str, errors: dict[str, float] | None) -> None:
        job.note("tune", f"{schedule} {outcome}", _topic(job), asdict(_Verdict(schedule, errors)))
        job.state.save()

    def verify(schedule: _Schedule) -> dict[str, float]:
        errors = next((x.errors for x in verdicts if x.schedule == schedule), None)
        if not errors:
            errors = _verify(job, schedule)
            note(schedule, "passes again.", errors)
        return errors

    def reject(schedule: _Schedule, error: AscendError) -> None:
        note(schedule, f"is rejected: {error}", None)

    winner = first_verified(candidates, verify, reject)
    return winner or (default, job.artefact("verify", "errors.json", dict[str, float]))


def _verify(job: Job, schedule: _Schedule) -> dict[str, float]:
    """Holds the gates of stages 4 and 5 again, and returns the error on each case."""
    for program in programs_of(job.plan, schedule, job.types):
        require_safe(program)
    errors = measure(job.plan, schedule, job.cases(), job.has_ties)
    if (worst := max(errors.values())) > job.tolerance:
        raise AscendError(f"its error is {worst:.2g}.")
    return errors
