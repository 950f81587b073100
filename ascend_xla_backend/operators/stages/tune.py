"""Stage 6. Gate: the fastest schedule that passes stages 4 and 5 again meets the time target."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.ir.terms import LoadTerm
from ascend_xla_backend.graph.plan import FusedKernel
from ascend_xla_backend.operators.accuracy import measure, programs_of, require_safe
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job
from ascend_xla_backend.operators.state import as_json, digest
from ascend_xla_backend.timing.profile import profile
from ascend_xla_backend.tuning.journal import Journal
from ascend_xla_backend.tuning.sweep import Problem, Trial, ranked, sweep

FAILURE = "tuning"
JOURNAL = "timings.jsonl"
MAX_TRIALS = 120  # over all the kernels
MAX_WINNERS = 3  # after so many have failed, the schedule that was verified before stands


def needs(job: Job) -> Any:
    return _topic(job), job.specification.target_us


def run(job: Job, folder: Path) -> str:
    kernels, journal = job.plan.kernels, Journal(job.state.folder / JOURNAL)
    trials = [time_choices(x, max(4, MAX_TRIALS // len(kernels)), journal) for x in kernels]
    schedule, errors = _winner(job, trials)
    profiles = [profile(x) for x in programs_of(job.plan, schedule, job.types)]
    time_us, target = sum(x.time_us for x in profiles), job.specification.target_us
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
    result = {
        "schedule": schedule,
        "time_us": time_us,
        "roofline_us": roofline_us,
        "errors": errors,
    }
    (folder / "tuning.json").write_text(as_json(result | {"trials": tried}))
    return (
        f"Of {sum(map(len, trials))} tilings, the best is modelled at {time_us:,.1f} us, against a "
        f"roofline of {roofline_us:,.1f}: {schedule}. Its error is {max(errors.values()):.2g}."
    )


def time_choices(kernel: FusedKernel, most: int, journal: Journal) -> list[Trial]:
    """The fastest first. A launch's time does not depend on the others, so each is tuned alone."""
    nodes = list(dict.fromkeys(x.node for x in kernel.loops.nest.terms_of(LoadTerm)))

    def launch(*arrays: Any, choice: tuple[int, ...]) -> Any:
        return list(kernel.run(dict(zip(nodes, arrays, strict=True)), choice).values())

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in nodes]
    choices = [{"choice": choice} for choice in kernel.choices[:most]]
    return ranked(sweep(Problem(launch, types, kernel.chip, {}), choices, journal))


def _topic(job: Job) -> str:
    return digest(job.made_by("reference", "design", "construct"), job.tolerance)


def _winner(job: Job, trials: list[list[Trial]]) -> tuple[Any, dict[str, float]]:
    """A schedule, and its errors. The log spares one that has been verified, or has failed."""
    timed = [[list(x.schedule["choice"]) for x in each if x.time_us] for each in trials]
    default = [list(choice) for choice in job.plan.default]
    for place in range(MAX_WINNERS):
        schedule = [
            each[place] if place < len(each) else x for each, x in zip(timed, default, strict=True)
        ]
        if schedule == default:
            break
        known = [x for x in job.state.remembered(_topic(job)) if x["schedule"] == schedule]
        if errors := known[0]["errors"] if known else _verify(job, schedule):
            return schedule, errors
    return default, job.artefact("verify", "errors.json")


def _verify(job: Job, schedule: Any) -> dict[str, float] | None:
    errors: dict[str, float] | None
    try:
        for program in programs_of(job.plan, schedule, job.types):
            require_safe(program)
        errors, verdict = measure(job.plan, schedule, job.cases()), "passes again."
        if (worst := max(errors.values())) > job.tolerance:
            raise AscendError(f"its error is {worst:.2g}.")
    except AscendError as error:
        errors, verdict = None, f"is rejected: {error}"
    job.note("tune", f"{schedule} {verdict}", _topic(job), {"schedule": schedule, "errors": errors})
    job.state.save()
    return errors
