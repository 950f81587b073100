"""Stage 2. Gate: on every case, the float64 results are numbers that their types can hold."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ascend_xla_backend.operators.accuracy import Case
from ascend_xla_backend.operators.cases import draw
from ascend_xla_backend.operators.float64 import results_in_float64, steps_in_float64
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs

FAILURE = "unsupported"


def needs(job: Job) -> Needs:
    return job.maths.fingerprint, list(job.specification.inputs.values()), job.specification.cases


def run(job: Job, folder: Path) -> str:
    closed = job.maths.closed
    names = job.specification.cases
    for name in names:
        inputs = draw(name, job.specification.inputs)
        case = Case(name, inputs, results_in_float64(closed, inputs))
        _require_numbers(closed, case)
        case.save(folder / f"{name}.npz")
    return f"Computed float64 results on these inputs: {', '.join(names)}."


def _require_numbers(closed: ClosedJaxpr, case: Case) -> None:
    """Refuses NaN and overflow. An infinity is allowed, since masks make them on purpose."""
    for number, (x, aval) in enumerate(zip(case.expected, closed.out_avals, strict=True)):
        if x.dtype != np.float64:
            continue
        where = f"on the {case.name} inputs, result {number}"
        if np.isnan(x).any():
            steps = steps_in_float64(closed, case.inputs).items()
            first = next(op for op, results in steps if any(np.isnan(y).any() for y in results))
            message = f"{where} has NaN even in float64, first from `{first.name}`."
            fix = "Narrow the inputs' ranges, or guard that operation."
            raise GateError("not_a_number", message, fix, first.source, case=case.name)
        if (top := abs(x[np.isfinite(x)]).max(initial=0)) > float(jnp.finfo(aval.dtype).max):
            message = f"{where} reaches {top:.3g}, which {aval.dtype} cannot hold."
            fix = "Narrow the inputs' ranges, or return a wider type."
            raise GateError("overflow", message, fix, case=case.name)
