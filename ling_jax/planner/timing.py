"""Adds up the modelled time of kernels and collectives, and attributes it to the model's parts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ling_jax.planner.costs import PassCost, Sent, layer_scopes, pass_costs
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.stages import stage_transfer
from ling_jax.planner.steps import Pass
from sharding.cost import Kind, collective_us

# Format 1 of a plan's JSON always has these parts. A model's other scopes come after them.
_FORMAT_1_SCOPES = ("kda", "mla", "moe")


@dataclass(frozen=True)
class CollectiveUse:
    """A group of equal collectives in one part of a model.

    The sizes are those of one rank's larger buffer, in one of the collectives.
    """

    place: str
    kind: Kind
    ranks: int
    padded_bytes: int
    balanced_bytes: int
    time_us: float  # of one, at its balanced bytes
    count: int


@dataclass(frozen=True)
class Timing:
    """The modelled time of some passes, in total and by part."""

    total_ms: float
    parts_ms: dict[str, float]  # they add up; communication is the part that work does not hide
    hidden_ms: float  # the rest of the communication
    collectives: list[CollectiveUse]


def time_passes(deployment: Deployment, counts: Mapping[Pass, int], overlap: bool) -> Timing:
    """Times passes that run one after another, each so many times and through every stage."""
    scopes = layer_scopes(deployment)
    parts = dict.fromkeys((*_FORMAT_1_SCOPES, *scopes, "glue", "communication"), 0.0)
    uses = Counter[CollectiveUse]()
    hidden = 0.0
    for run, cost in pass_costs(deployment, counts, overlap).items():
        for place, time_us in cost.places_us.items():
            parts[place if place in scopes else "glue"] += counts[run] * time_us
        for sent in (*cost.collectives, *_between_stages(deployment, run, cost)):
            uses[_use(deployment, sent)] += counts[run] * len(sent.layers)
        hidden += counts[run] * cost.hidden_us
    parts["communication"] = sum(count * use.time_us for use, count in uses.items()) - hidden
    unused = {scope for scope in scopes if not parts[scope]} - {*_FORMAT_1_SCOPES}
    return Timing(
        sum(parts.values()) / 1000,
        {part: time / 1000 for part, time in parts.items() if part not in unused},
        hidden / 1000,
        [replace(use, count=count) for use, count in uses.items()],
    )


def _between_stages(deployment: Deployment, run: Pass, cost: PassCost) -> Iterator[Sent]:
    ranges = deployment.layout.stage_layers(len(cost.layers))
    for stage, layers in enumerate(ranges):
        if transfer := stage_transfer(deployment, run, stage, ranges):
            yield Sent("pipeline", transfer, transfer.size, (layers[-1],))


def _use(deployment: Deployment, sent: Sent) -> CollectiveUse:
    balanced = sent.balanced
    time_us = collective_us(balanced, deployment.layout.topology, deployment.mode)
    sizes = sent.padded_bytes, balanced.size
    return CollectiveUse(sent.place, balanced.kind, balanced.ranks, *sizes, time_us, count=0)
