"""Stage 3. Gate: the function can be tiled, and its arrays and blocks are within their budgets."""

from math import prod
from pathlib import Path

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.graph.describe import describe_plan
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Job, Needs
from ascend_xla_backend.operators.state import as_json

FAILURE = "unsupported"


def needs(job: Job) -> Needs:
    return job.maths.fingerprint, job.specification.name, job.chip, job.widenings[-1]


def run(job: Job, folder: Path) -> str:
    plan = job.plan
    chip = job.chip
    if not plan.kernels:
        message = "the function only reshapes its inputs, which needs no kernel."
        raise GateError("no_work", message, "Give one that computes something.")
    stored = (store.access.node for x in plan.kernels for store in x.loops.nest.stores)
    arrays: list[Shaped] = [*job.types, *stored]
    memory = sum(prod(x.shape) * x.dtype.itemsize for x in arrays)
    if memory > chip.hbm_gib * 2**30:
        message = (
            f"its arrays take {memory / 2**30:.1f} GiB, and the {chip.name} has {chip.hbm_gib}."
        )
        raise GateError("budget", message, "Use smaller shapes.", bytes=memory)
    try:
        kernels: Json = [
            {"name": x.name, "schedule": choice, "largest_block_bytes": x.largest_block(choice)}
            for x, choice in zip(plan.kernels, plan.default, strict=True)
        ]
    except AscendError as error:
        raise GateError.of(error, "budget") from None
    budget = {"hbm_bytes": memory, "ub_bytes": chip.capacity("UB")}
    text = describe_plan(plan, plan.default)
    (folder / "design.json").write_text(
        as_json({"wide": job.widenings[-1], **budget, "kernels": kernels})
    )
    (folder / "design.txt").write_text(text + "\n")
    return text
