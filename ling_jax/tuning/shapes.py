"""Finds the kernels and shapes that a deployment launches, by tracing its model."""

from collections.abc import Iterator, Sequence

import jax

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.engine.limits import pages_for
from ling_jax.kernels.tuned import wanted_schedules
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import Batch, Pass, deployed_model, shapes_of
from ling_jax.tuning.workload import Workload
from ling_jax.tuning.workloads import WORKLOADS


def workloads_of(
    deployment: Deployment, sequences: Sequence[int], prompts: Sequence[int], context: int = 1
) -> Iterator[Workload]:
    """Yields a workload for each kernel and shape that the steps launch.

    Args:
        sequences: The number of sequences in each decode step.
        prompts: The number of tokens in each prefill step.
        context: The longest context. Only the shape of sparse attention's top-k depends on it.
    """
    pages = pages_for(max([context, *prompts]), deployment.layout)
    batches = [Batch(count, 1, 0, pages, is_decode=True) for count in sequences]
    batches += (Batch(1, n, 0, pages, is_decode=False) for n in prompts)
    with wanted_schedules() as keys, ascend.emulate(deployment.chip):
        for batch in batches:
            forward = programs.on_each_rank(deployed_model(deployment), programs.forward)
            jax.make_jaxpr(forward)(*shapes_of(deployment, Pass(programs.forward, batch)))
    for kernel, shape in keys:
        more = {"ranks": deployment.layout.ep} if kernel == "experts" else {}
        yield WORKLOADS[kernel](**shape, **more)
