"""Stage 1. Gate: the request is whole, and its function traces at its shapes, within limits."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ascend_xla_backend.chip import Chip, find_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job
from ascend_xla_backend.operators.maths import trace
from ascend_xla_backend.operators.specification import Specification, read_specification
from ascend_xla_backend.operators.state import as_json, digest
from ascend_xla_backend.operators.words import conversation, read_reply
from ascend_xla_backend.tuning.verify import default_tolerance

FAILURE = "request"
# The reference holds whole arrays in float64.
MAX_ELEMENTS = 2**28
MAX_WORK = 2**36
MAX_REMINDERS = 6  # of refused replies, in a conversation
_MODEL_CAN_MEND = ("specify", "reference", "design")


def needs(job: Job) -> Any:
    """The function may have been edited, so the gate is held on every run."""
    return _specify(job).as_data()


def run(job: Job, folder: Path) -> str:
    specification = job.specification
    (folder / "specification.json").write_text(as_json(specification.as_data()))
    inputs = (f"{name} {x.dtype}{list(x.shape)}" for name, x in specification.inputs.items())
    target = f", in {specification.target_us:,g} us" if specification.target_us else ""
    return (
        f"{specification.name}({', '.join(inputs)}) on the {job.chip.name}, "
        f"to within {job.tolerance:g}{target}."
    )


def refuse_reply(job: Job, stage: str, error: GateError) -> bool:
    """If the error is the model's to mend, notes it for the next question."""
    replies = job.state.remembered(_topic(job))
    is_models = stage in _MODEL_CAN_MEND and error.kind not in ("endpoint", "words")
    if not (is_models and replies and "error" not in replies[-1]):
        return False
    job.note("specify", "The reply is refused.", _topic(job), replies[-1] | {"error": str(error)})
    return True


def _topic(job: Job) -> str:
    """The model is not asked again for a change that cannot affect the maths."""
    table = job.request.table
    return digest("words", job.request.is_in_words, table.get("words"), table.get("inputs"))


def _reply(job: Job) -> str:
    """The last one, unless that was refused."""
    replies = job.state.remembered(_topic(job))
    if replies and "error" not in replies[-1]:
        return str(replies[-1]["reply"])
    if not job.options.endpoint:
        fix = "Name one with --endpoint URL, or give a TOML request that names a function."
        raise GateError("endpoint", "a request in words needs a language model.", fix)
    refused = [(x["reply"], x["error"]) for x in replies if "error" in x][-MAX_REMINDERS:]
    reply = job.options.endpoint.ask(conversation(job.request.table, refused))
    job.note("specify", f"The model replied: {reply[:2000]!a}", _topic(job), {"reply": reply})
    job.state.save()
    return reply


def _specify(job: Job) -> Specification:
    table = job.request.table
    if job.request.is_in_words:
        _check_users_part(job)
        table = read_reply(_reply(job)) | table
    specification = read_specification(table)
    job.chip = _chip(specification, job.request.folder)
    elements = sum(prod(x.shape) for x in specification.inputs.values())
    _limit(elements, MAX_ELEMENTS, "its inputs have")
    job.maths = maths = trace(specification, job.request.folder)
    _limit(maths.largest, MAX_ELEMENTS, "its largest array has")
    _limit(maths.work, MAX_WORK, "it computes")
    types = [np.zeros((), x.dtype) for x in (*maths.closed.in_avals, *maths.closed.out_avals)]
    name, tolerance = maths.function.__name__, specification.tolerance or default_tolerance(types)
    name = name if name.isidentifier() and name.isascii() else "operator"
    job.specification = replace(specification, name=name, tolerance=tolerance)
    return job.specification


def _check_users_part(job: Job) -> None:
    """So that a model is not asked to mend what it did not write."""
    stand_in = {"formula": "", "inputs": {"x": {"shape": []}}}
    try:
        _chip(read_specification(stand_in | job.request.table), job.request.folder)
    except AscendError as error:
        raise GateError.of(error, "words") from None


def _chip(specification: Specification, folder: Path) -> Chip:
    name = specification.chip
    return find_chip(folder / name if name.lower().endswith(".toml") else name)


def _limit(elements: int, most: int, what: str) -> None:
    if elements > most:
        message = f"the function is too large to verify: {what} over {most:,} elements."
        raise GateError("limit", message, "Use smaller shapes.")
