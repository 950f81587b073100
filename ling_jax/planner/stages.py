"""Shares a step's cost out among pipeline stages, and times micro-batches through them.

The whole model is compiled as one stage. A stage then takes the launches and collectives of its
own layers, and the transfer of its results to the next.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ling_jax.engine import programs
from ling_jax.planner.costs import PassCost
from ling_jax.planner.footprint import footprint
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import Pass
from sharding.cost import Collective


@dataclass(frozen=True)
class StageCost:
    """One rank's work in one stage, and each of its collectives with their count."""

    kernels_us: float
    launches: int
    collectives: list[tuple[Collective, int]]
    hidden_us: float = 0.0


def stage_costs(
    deployment: Deployment,
    counts: Mapping[Pass, int],
    costs: Mapping[Pass, PassCost],
    routing_factor: float = 1.0,
) -> list[StageCost]:
    """Returns each stage's part of some passes, with routed work scaled by `routing_factor`."""
    layout = deployment.layout
    ranges = layout.stage_layers(len(next(iter(costs.values())).layers))
    stages = []
    for number, layers in enumerate(ranges):
        kernels_us = 0.0
        hidden_us = 0.0
        launches = 0
        sent = Counter[Collective]()
        for run, count in counts.items():
            cost = costs[run]
            own = cost.layers[layers.start : layers.stop]
            kernels_us += count * sum(x.time_us + (routing_factor - 1) * x.routed_us for x in own)
            hidden_us += count * cost.hidden_us * len(own) / len(cost.layers)
            launches += count * sum(x.launches for x in own)
            for equal in cost.collectives:
                moved = _on_stage(equal.balanced, number * layout.stage_devices)
                sent[moved] += count * sum(layer in layers for layer in equal.layers)
            if transfer := stage_transfer(deployment, run, number, ranges):
                sent[transfer] += count
        stages.append(StageCost(kernels_us, launches, list((+sent).items()), hidden_us))
    return stages


def stage_transfer(
    deployment: Deployment, run: Pass, stage: int, ranges: Sequence[range]
) -> Collective | None:
    """Returns the transfer in which each rank of a stage hands its stream to the next stage's."""
    if stage == len(ranges) - 1 or run.program is programs.propose:
        return None
    layout = deployment.layout
    each = layout.stage_devices
    pairs = tuple((rank, rank + each) for rank in range(stage * each, (stage + 1) * each))
    tokens = run.batch.tokens if run.batch.is_decode else -(-run.batch.tokens // layout.sp)
    return Collective(
        "permute", pairs, tokens * footprint(deployment).stream_bytes[ranges[stage][-1]]
    )


def through_pipeline(micro_batches: Iterable[Sequence[float]]) -> float:
    """Returns when the last micro-batch ends, given each one's time in each stage.

    A stage starts on a micro-batch when it has finished the one before, and the stage before it
    has finished this one. The waits are the pipeline's bubbles.
    """
    free_at: dict[int, float] = {}
    end = 0.0
    for times in micro_batches:
        end = 0.0
        for stage, time in enumerate(times):
            end = max(end, free_at.get(stage, 0.0)) + time
            free_at[stage] = end
    return end


def _on_stage(collective: Collective, first_device: int) -> Collective:
    groups = tuple(tuple(first_device + rank for rank in group) for group in collective.groups)
    return replace(collective, groups=groups)
