"""Defines the workloads of the linear attentions, each checked against its token recurrence."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from ling_jax.errors import LingError
from ling_jax.kernels.delta_rule.batch import recur_batch
from ling_jax.kernels.delta_rule.gates import log_decay
from ling_jax.kernels.delta_rule.inputs import Inputs, Rule
from ling_jax.kernels.delta_rule.reference import recurrence
from ling_jax.kernels.delta_rule.schedule import KdaSchedule, tuning_key
from ling_jax.tuning.workload import Workload, equal_rows

LOWER_BOUND = -5.0


def _workload(
    rule: Rule,
    lower_bound: float | None,
    is_decode: bool,
    tokens: int,
    heads: int = 4,
    key: int = 128,
    value: int = 128,
    group: int = 1,
    dtype: str = "bfloat16",
) -> Workload:
    """`group` consecutive heads share a query and a key."""
    if heads % group:
        raise LingError(f"group is {group}, which does not divide heads={heads}.")
    batch, time = (tokens, 1) if is_decode else (1, tokens)

    def shapes(*leading: int) -> Inputs:
        keys = Shaped((*leading, heads // group, key), dtype)
        values = Shaped((*leading, heads, value), dtype)
        gates = Shaped((*leading, heads, key if rule == "kda" else 1), "f4")
        betas = None if rule == "lightning" else Shaped((*leading, heads), "f4")
        return Inputs._make((keys, keys, values, gates, betas))

    def in_range(inputs: Inputs) -> Inputs:
        q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (inputs.q, inputs.k))
        g = log_decay(3 * inputs.g - 3, jnp.float32(1), lower_bound)
        return Inputs(q, k, inputs.v, g, jax.tree.map(jax.nn.sigmoid, inputs.beta))

    def function(inputs: Inputs, state: Array, **schedule: object) -> tuple[Array, Array]:
        chosen = KdaSchedule(**schedule)  # type: ignore[arg-type]
        result: tuple[Array, Array] = recur_batch(
            in_range(inputs), state, None, lower_bound, "ascend", chosen
        )
        return result

    def reference(inputs: Inputs, state: Array) -> tuple[Array, Array]:
        return recurrence(*in_range(inputs), state, jnp.full(batch, time))

    space: dict[str, tuple[str | int, ...]] = {"form": ("recurrent",)}
    if not is_decode:
        space = {"form": ("chunked", "staged"), "chunk": (32, 64, 128)}
        space |= {"band": (1,)} if lower_bound is None else {}
    return Workload(
        *tuning_key(shapes(tokens), equal_rows(batch, time, 1), lower_bound),
        function,
        reference,
        (shapes(batch, time), Shaped((batch, heads, key, value), "f4")),
        {**space, "value_split": (1, 2, 4), "buffers": (1, 2)},
    )


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "kda": partial(_workload, "kda", LOWER_BOUND, False, tokens=4096),
    "kda_unbounded": partial(_workload, "kda", None, False, tokens=4096),
    "kda_decode": partial(_workload, "kda", LOWER_BOUND, True, tokens=32),
    "gdn": partial(_workload, "gdn", None, False, tokens=4096, group=2),
    "gdn_decode": partial(_workload, "gdn", None, True, tokens=32, group=2),
    "lightning": partial(_workload, "lightning", None, False, tokens=4096),
    "lightning_decode": partial(_workload, "lightning", None, True, tokens=32),
}
