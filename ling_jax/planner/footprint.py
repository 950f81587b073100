"""Counts what one rank of each pipeline stage holds, from the model's own arrays."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate

import jax

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.engine.limits import page_size
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.base import modules_in
from ling_jax.modules.cache import CacheSize, CacheSpecs
from ling_jax.planner.formats import FORMATS, packed_bytes
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import deployed_model

# One rank's bytes for one slot or one page, by what the arrays hold and how they are held.
UnitBytes = Counter[tuple[str, str]]


@dataclass
class Held:
    """One rank's part of some of a model.

    Attributes:
        weights: Their bytes, with the routed experts'.
        routed: The bytes of the routed experts alone.
        multiplied: The values in the matrices that multiply every token.
        routed_values: The values in the routed experts.
        caches: The bytes of a slot and of a page, without drafts.
    """

    weights: int = 0
    routed: int = 0
    multiplied: int = 0
    routed_values: int = 0
    caches: UnitBytes = field(default_factory=UnitBytes)

    def __add__(self, other: "Held") -> "Held":
        return Held(**{name: own + getattr(other, name) for name, own in vars(self).items()})


@dataclass(frozen=True)
class Footprint:
    """One rank's part of a whole model, in the pieces that pipeline stages share out."""

    embedding: Held
    vision: Held
    layers: list[Held]
    head: Held
    mtp: Held
    experts: int
    experts_per_token: int
    stream_bytes: list[int]  # of one token, after each layer


@dataclass(frozen=True)
class Stage:
    """What a rank of one pipeline stage holds. Only the last has the MTP layer."""

    layers: range
    stack: Held
    mtp: Held


def stages_of(deployment: Deployment, drafts: int) -> list[Stage]:
    """The last stage holds the embedding again, if the head or the MTP layer reads it."""
    whole = footprint(deployment)
    ranges = deployment.layout.stage_layers(len(whole.layers))
    stages = []
    for layers in ranges:
        held = sum(whole.layers[layers.start : layers.stop], Held())
        is_first = layers is ranges[0]
        is_last = layers is ranges[-1]
        if is_first:
            held += whole.embedding + whole.vision
        if is_last:
            held += whole.head
        if is_last and not is_first and (drafts or deployment.config.tie_word_embeddings):
            held += whole.embedding
        stages.append(Stage(layers, held, whole.mtp if is_last else Held()))
    return stages


def footprint(deployment: Deployment) -> Footprint:
    return _footprint(_as_held(deployment))


def replay_bytes(deployment: Deployment, layers: Iterable[int], drafts: int) -> int:
    """Returns what the engine adds to a slot in some layers, to replay the accepted drafts."""
    each = _replay_bytes(_as_held(deployment), drafts)
    return sum(each[layer] for layer in layers)


def _as_held(deployment: Deployment) -> Deployment:
    """Leaves out what moves no array, so that deployments which differ in it are counted once."""
    compiled = deployment.as_compiled
    layout = compiled.layout
    return replace(compiled, layout=replace(layout, exchange=layout.topology.exchange))


@lru_cache(maxsize=256)
def _footprint(deployment: Deployment) -> Footprint:
    model = deployed_model(deployment)
    count = len(model.layers)
    caches = [_unit_bytes(model, specs) for specs in model.cache_spec()]
    layers = [Held(caches=own) for own in caches[:count]]
    others = {name: Held() for name in ("embed_tokens", "vision", "head")}
    others["mtp"] = Held(caches=sum(caches[count:], UnitBytes()))
    for parameter in parameters(model):
        owner = str(parameter.path[0])
        if owner == "layers":
            held = layers[int(parameter.path[1])]
        else:
            held = others.get(owner, others["head"])
        _add(held, parameter, packed_bytes(parameter, model, FORMATS[deployment.weights]))
    saved = accumulate(layer.saved_arrays for layer in model.layers)
    experts = (x.count for x in model.partitioning.extents if x.axis == "experts")
    return Footprint(
        others["embed_tokens"],
        others["vision"],
        layers,
        others["head"],
        others["mtp"],
        experts=max(experts, default=0),
        experts_per_token=max(module.experts_per_token for module in modules_in(model)),
        stream_bytes=[model.config.hidden_size * (4 + model.dtype.itemsize * n) for n in saved],
    )


def _add(held: Held, parameter: Parameter, size: int) -> None:
    held.weights += size
    values = math.prod(parameter.array.sharding.shard_shape(parameter.shape))
    if parameter.is_stack:
        held.routed += size
        held.routed_values += values
    elif parameter.usage:
        held.multiplied += values


@lru_cache(maxsize=256)
def _replay_bytes(deployment: Deployment, drafts: int) -> list[int]:
    model = deployed_model(deployment)
    pairs = zip(model.cache_spec(drafts), model.cache_spec(), strict=True)
    return [
        _unit_bytes(model, drafting).total() - _unit_bytes(model, plain).total()
        for drafting, plain in pairs
    ]


def _unit_bytes(model: CausalLM, specs: CacheSpecs) -> UnitBytes:
    """Returns the bytes that one slot and one page of these caches take on a rank."""
    size = CacheSize(slots=1, pages=1, page_size=page_size(model.partitioning.layout))
    totals = UnitBytes()
    for spec in jax.tree.leaves(specs):
        totals[spec.content, spec.held] += rank_bytes(spec.whole(size, model.partitioning))
    return totals
