"""Runs the stages in order. Only this changes a stage's status."""

from dataclasses import replace
from pathlib import Path
from types import ModuleType

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import new_folder
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Options, Retry
from ascend_xla_backend.operators.request import Request
from ascend_xla_backend.operators.stages import (
    construct,
    design,
    package,
    reference,
    specify,
    tune,
    verify,
)
from ascend_xla_backend.operators.state import STAGES, Record, State, digest, hashes, open_state

_MODULES = specify, reference, design, construct, verify, tune, package


def build(request: Request, folder: Path, options: Options) -> State:
    """Runs or resumes the build in `folder`. If a gate stops it, the state has an `error`."""
    with open_state(folder) as state:
        refusals = 0
        while True:
            job = Job(request, options, state)
            for name, record in state.stages.items():
                if record.status != "running":  # that marks what a killed run left as ours
                    state.stages[name] = replace(record, status="pending")
            try:
                for name, stage in zip(STAGES, _MODULES, strict=True):
                    _advance(job, name, stage)
                return state
            except Retry:
                goes_on = True
            except AscendError as fault:
                error = GateError.of(fault, stage.FAILURE)
                job.note(name, f"Failed: {error}")
                goes_on = specify.refuse_reply(job, name, error) and refusals < options.rounds
                refusals += 1
                state.error = None if goes_on else error.as_data(name)
            record = state.stages[name]
            state.stages[name] = replace(record, status="failed", retries=record.retries + goes_on)
            state.save()
            if not goes_on:
                return state


def _advance(job: Job, name: str, stage: ModuleType) -> None:
    state = job.state
    folder = job.state.folder / name
    record = state.stages[name]
    inputs = digest(stage.needs(job))
    if record.inputs == inputs and hashes(folder) == record.artefacts:
        job.options.say(f"{name:10} Unchanged.")
    else:
        if kept := state.clear(name):
            job.note(name, f"Its files had been changed, and are now in {kept.name}.")
        state.stages[name] = Record("running", record.retries)
        state.save()
        with new_folder(folder) as staged:
            job.note(name, stage.run(job, staged))
        record = Record("passed", record.retries, inputs, hashes(folder))
    state.stages[name] = replace(record, status="passed")
    state.save()
