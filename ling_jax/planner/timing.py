"""Adds up the modelled time of steps, and attributes it to the model's parts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import ascend_xla_backend as ascend
from ascend_xla_backend.program.steps import Collective, Launch
from ling_jax.engine.modelled import balanced, padded_bytes, profile_step
from ling_jax.modules.base import Module, modules_in
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import Pass, arguments_of, compile_pass, deployed_model
from sharding.cost import Kind

# Format 1 of a plan's JSON always has these parts. A model's other scopes come after them.
_FORMAT_1_SCOPES = ("kda", "mla", "moe")
_OUTSIDE_LAYERS = ("embedding", "head")  # named scopes whose launches count as glue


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


def profile_pass(deployment: Deployment, run: Pass) -> ascend.ExecutableProfile:
    """Compiles and profiles a pass. Recent profiles are kept."""
    return _profile(deployment, run, compile_pass(deployment, run))


@lru_cache(maxsize=8)
def _profile(
    deployment: Deployment, run: Pass, executable: ascend.Executable
) -> ascend.ExecutableProfile:
    return profile_step(executable, arguments_of(deployment, run), deployment.layout)


def time_passes(deployment: Deployment, counts: Mapping[Pass, int], overlap: bool) -> Timing:
    """Times passes that run one after another, each so many times."""
    scopes = _layer_scopes(deployment)
    parts = dict.fromkeys((*_FORMAT_1_SCOPES, *scopes, "glue", "communication"), 0.0)
    unused = set(scopes).difference(_FORMAT_1_SCOPES)
    hidden = 0.0
    uses = Counter[CollectiveUse]()
    for run, count in counts.items():
        profile = profile_pass(deployment, run)
        for timed in profile.steps:
            place = _place(timed.step, (*scopes, *_OUTSIDE_LAYERS))
            unused.discard(place)
            if isinstance(timed.step, Collective):
                parts["communication"] += count * timed.time_us
                uses[_use(place, timed.step, timed.time_us)] += count
            else:
                parts[place if place in scopes else "glue"] += count * timed.time_us
        if overlap:
            in_turn = profile.time_us + profile.communication_us
            hidden += count * max(0, in_turn - profile.overlapped_us)
    parts["communication"] -= hidden
    return Timing(
        sum(parts.values()) / 1000,
        {part: time / 1000 for part, time in parts.items() if part not in unused},
        hidden / 1000,
        [replace(use, count=count) for use, count in uses.items()],
    )


def _use(place: str, collective: Collective, time_us: float) -> CollectiveUse:
    sent = balanced(collective)
    sizes = padded_bytes(collective), sent.size
    return CollectiveUse(place, sent.kind, sent.ranks, *sizes, time_us, count=0)


def _layer_scopes(deployment: Deployment) -> list[str]:
    """Returns the names under which the model's modules ask for their time to be reported."""
    scopes = {module.scope for module in modules_in(deployed_model(deployment))}
    return sorted(scopes - {Module.scope})


def _place(step: Launch | Collective, scopes: Sequence[str]) -> str:
    """Returns the outermost of `scopes` that a step was traced in."""
    return next((name for name in step.scope.split("/") if name in scopes), "other")
