"""Stage 5. Gate: every case is within the tolerance, in program order and in a random one."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from ascend_xla_backend.files import Json
from ascend_xla_backend.operators.accuracy import measure
from ascend_xla_backend.operators.diagnosis import first_divergence, next_remedy
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs, Retry, Widening
from ascend_xla_backend.operators.state import as_json
from ascend_xla_backend.tuning.verify import error_of

FAILURE = "emulator"


def needs(job: Job) -> Needs:
    return job.made_by("reference", "design", "construct"), job.tolerance


def run(job: Job, folder: Path) -> str:
    errors = measure(job.plan, job.plan.default, job.cases(), job.has_ties)
    name, error = max(errors.items(), key=lambda pair: pair[1])
    if error > job.tolerance:
        _send_back(job, name, error)
    (folder / "errors.json").write_text(as_json(errors))
    return f"The worst error is {error:.2g}, on the {name} inputs, in either order of the pipes."


def _send_back(job: Job, name: str, error: float) -> NoReturn:
    """Sends the build back to design with a remedy, or stops it if none is left."""
    closed = job.maths.closed
    case = job.case(name)
    tried = job.widenings
    finding = f"the error on the {name} inputs is {error:.2g}, and the tolerance {job.tolerance:g}."
    details: dict[str, Json] = {"case": name, "error": error if math.isfinite(error) else None}
    rounded = [x.astype(y.dtype) for x, y in zip(case.expected, closed.out_avals, strict=True)]
    if (least := error_of(rounded, case.expected)) > job.tolerance:
        finding += f" Rounding the exact results to their types already gives {least:.2g}."
        fix = "Return a wider type, or raise `tolerance`."
        raise GateError("accuracy", finding, fix, None, **details)

    divergence = first_divergence(closed, job.plan, tried[-1], case, job.tolerance)
    operation = divergence.operation
    rank = "first operation to diverge" if divergence.error > job.tolerance else "worst operation"
    finding += f" The {rank} is {operation}, by {divergence.error:.2g}."
    remedy = next_remedy(closed, job.plan, divergence, tried)
    if remedy and len(tried) <= job.options.rounds:
        text = f"Failed: {finding}\nBack to design, to {remedy.description}."
        job.note("verify", text, job.precision_topic, asdict(Widening(list(remedy.wide))))
        raise Retry
    fix = "Wider types do not mend it: write it in a stabler form, narrow the inputs' ranges"
    if remedy:
        fix = f"Raise --rounds to {remedy.description}"
    details |= {"operation": operation.name, "path": operation.path, "tried": tried}
    raise GateError(
        "accuracy", finding, f"{fix}, or raise `tolerance`.", operation.source, **details
    )
