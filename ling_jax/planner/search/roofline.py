"""Estimates a pass's cost from the sizes of the model's arrays, without compiling it.

It only ranks the candidates of a search. No plan rests on it.
"""

from ling_jax.engine import programs
from ling_jax.engine.limits import page_size
from ling_jax.planner.costs import LayerCost, PassCost, Sent
from ling_jax.planner.footprint import Footprint, Held, footprint
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.steps import Batch, Pass
from sharding.collectives import Group
from sharding.cost import Collective, Kind
from sharding.exchange import expert_ranks

_CUBE_PRODUCTS = 16**3  # in one cycle of one core, in bfloat16
_CUBE_EFFICIENCY = 0.7
_LAUNCHES = 11  # in a layer's decode, and twice as many in its prefill
_STREAM_PASSES = 8  # over a layer's float32 tokens, by its vector kernels
_WIRE_BYTES = 2


def estimated_cost(deployment: Deployment, run: Pass, factor: float) -> PassCost:
    """`factor` corrects the kernels' time, by what timed candidates have shown."""
    model = footprint(deployment)
    head = Held(weights=max(model.head.weights, model.embedding.weights))
    if run.program is programs.propose:
        layers = [Held()] * (len(model.layers) - 1) + [model.mtp + head]
        repeats = run.drafts if run.batch.is_decode else 1
    else:
        layers = [*model.layers[:-1], model.layers[-1] + head]
        repeats = 1
    distinct = {
        x.weights: _layer_cost(deployment, model, x, run.batch, repeats * factor) for x in layers
    }
    sent = [
        Sent("", collective, collective.size, tuple(numbers) * count)
        for collective, count, is_routed in _collectives(deployment, model, run.batch)
        if (numbers := [n for n, x in enumerate(layers) if (x.routed if is_routed else x.weights)])
    ]
    return PassCost({}, [distinct[layer.weights] for layer in layers], sent, hidden_us=0)


def _layer_cost(
    deployment: Deployment, model: Footprint, held: Held, batch: Batch, factor: float
) -> LayerCost:
    if not held.weights:
        return LayerCost(0, 0, 0)
    chip = deployment.chip
    layout = deployment.layout.of_one_stage
    hidden = deployment.config.hidden_size
    bytes_per_us = 1000 * chip.speeds.hbm_gb_per_s * chip.speeds.hbm_efficiency
    products_per_us = chip.groups * _CUBE_PRODUCTS * chip.clock_mhz * _CUBE_EFFICIENCY
    matmul_rate = products_per_us * (2 if deployment.weights == "w8a8" else 1)

    chosen = model.experts_per_token / max(1, model.experts)
    routed_tokens = batch.tokens * expert_ranks(layout, "dp").size
    touched = 1 - (1 - chosen) ** routed_tokens
    routed_us = max(
        held.routed * touched / bytes_per_us,
        held.routed_values * routed_tokens * chosen / matmul_rate,
    )
    dense_us = max(
        (held.weights - held.routed) / bytes_per_us, held.multiplied * batch.tokens / matmul_rate
    )

    keys = batch.position + batch.length / 2
    key_bytes = held.caches["keys", "per_page"] / page_size(layout)
    state_bytes = 2 * held.caches["state", "per_sequence"]
    attention_us = max(
        batch.rows * (keys * key_bytes + state_bytes) / bytes_per_us,
        2 * batch.tokens * keys * hidden / layout.tp / products_per_us if key_bytes else 0,
    )
    stream_us = _STREAM_PASSES * batch.tokens * hidden * 4 / bytes_per_us
    launches = _LAUNCHES * (1 if batch.is_decode else 2)
    launch_us = launches * chip.speeds.time_to_launch(chip.groups)
    time_us = routed_us + dense_us + attention_us + stream_us + launch_us
    return LayerCost(factor * time_us, factor * routed_us, launches)


def _collectives(
    deployment: Deployment, model: Footprint, batch: Batch
) -> list[tuple[Collective, int, bool]]:
    """Returns each collective of a layer, its count, and whether only routed layers have it."""
    layout = deployment.layout.of_one_stage
    size = batch.tokens * deployment.config.hidden_size * _WIRE_BYTES

    def among(group: Group, kind: Kind, size: int) -> Collective:
        return Collective(kind, tuple(map(tuple, group.members.tolist())), size)

    found = [(among(Group(layout, layout.degree_axes("tp")), "all-reduce", size), 2, False)]
    if layout.exchange == "all_to_all":
        choices = size * model.experts_per_token // layout.tp
        found.append((among(expert_ranks(layout), "all-to-all", choices), 2, True))
    else:
        replicas = expert_ranks(layout, "dp")
        found.append((among(replicas, "all-gather", 0), 1, True))  # the routing
        found.append((among(replicas, "all-gather", size * replicas.size), 2, True))
    return [each for each in found if each[0].ranks > 1]
