"""Stage 1. Gate: the request is whole, and its function traces at its shapes, within limits."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from ascend_xla_backend.chip import Chip, find_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs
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


@dataclass(frozen=True)
class _Reply:
    """A model's reply in the log, with the error for which it was refused, if it was."""

    reply: str
    error: str | None = None


def needs(job: Job) -> Needs:
    """Holds the gate on every run, since the function may have been edited."""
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
    """Notes an error for the next question, if the model can correct it. Says whether it can."""
    replies = job.state.remembered(_topic(job), _Reply)
    is_models = stage in _MODEL_CAN_MEND and error.kind not in ("endpoint", "words")
    if not (is_models and replies and replies[-1].error is None):
        return False
    refused = {"reply": replies[-1].reply, "error": str(error)}
    job.note("specify", "The reply is refused.", _topic(job), refused)
    return True


def _topic(job: Job) -> str:
    """Returns the log's topic for replies. It leaves out what cannot affect the maths."""
    table = job.request.table
    return digest("words", job.request.is_in_words, table.get("words"), table.get("inputs"))


def _reply(job: Job) -> str:
    """Returns the model's last reply, or asks again if that was refused."""
    replies = job.state.remembered(_topic(job), _Reply)
    if replies and replies[-1].error is None:
        return replies[-1].reply
    if not job.options.endpoint:
        fix = "Name one with --endpoint URL, or give a TOML request that names a function."
        raise GateError("endpoint", "a request in words needs a language model.", fix)
    refused = [(x.reply, x.error) for x in replies if x.error is not None][-MAX_REMINDERS:]
    reply = job.options.endpoint.ask(conversation(job.request.table, refused))
    job.note("specify", f"The model replied: {reply[:2000]!a}", _topic(job), {"reply": reply})
    job.state.save()
    return reply


def _specify(job: Job) -> Specification:
    table = job.request.table
    if job.request.is_in_words:
        _check_users_part(job)
        table = {**read_reply(_reply(job)), **table}
    specification = read_specification(table)
    job.chip = _chip(specification, job.request.folder)
    elements = sum(prod(x.shape) for x in specification.inputs.values())
    _limit(elements, MAX_ELEMENTS, "its inputs have")
    job.maths = maths = trace(specification, job.request.folder)
    _limit(maths.largest, MAX_ELEMENTS, "its largest array has")
    _limit(maths.work, MAX_WORK, "it computes")
    types = [np.zeros((), x.dtype) for x in (*maths.closed.in_avals, *maths.closed.out_avals)]
    name = maths.function.__name__
    tolerance = specification.tolerance or default_tolerance(types)
    name = name if name.isidentifier() and name.isascii() else "operator"
    job.specification = replace(specification, name=name, tolerance=tolerance)
    return job.specification


def _check_users_part(job: Job) -> None:
    """Validates the user's own keys first, so that a model is not blamed for them."""
    stand_in: dict[str, Json] = {"formula": "", "inputs": {"x": {"shape": []}}}
    try:
        _chip(read_specification({**stand_in, **job.request.table}), job.request.folder)
    except AscendError as error:
        raise GateError.of(error, "words") from None


def _chip(specification: Specification, folder: Path) -> Chip:
    name = specification.chip
    return find_chip(folder / name if name.lower().endswith(".toml") else name)


def _limit(elements: int, most: int, what: str) -> None:
    if elements > most:
        message = f"the function is too large to verify: {what} over {most:,} elements."
        raise GateError("limit", message, "Use smaller shapes.")
