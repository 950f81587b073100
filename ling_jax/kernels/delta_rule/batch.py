"""The public functions of linear attention. They check a [batch, time] input, and flatten it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend, resolve_backend
from ling_jax.kernels.delta_rule.api import recur
from ling_jax.kernels.delta_rule.inputs import Inputs, Rule
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.rows import Rows


def kda(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    lower_bound: float | None = -5.0,
    backend: str = "auto",
    *,
    schedule: KdaSchedule | None = None,
) -> tuple[Array, Array]:
    """Computes Kimi Delta Attention over a batch of sequences.

    Args:
        q, k: [batch, time, heads, key], already normalised. 1/sqrt(key) is applied here.
            If q is bfloat16, so are the matmul operands; otherwise they are float32.
        v: [batch, time, heads, value].
        g: [batch, time, heads, key], the log decay, from `lower_bound` to 0.
        beta: [batch, time, heads].
        initial_state: [batch, heads, key, value]; zeros if omitted.
        lengths: [batch] real tokens in each row. The rest leave the state alone and give zeros.
        lower_bound: The least value of g, or None for no bound. A g outside its range is refused.
            Under `jax.jit`, where it cannot be read, one too low for the kernel gives NaN.
        backend: `cpu`, `xla`, `pallas`, `ascend` or `auto`. Only `xla` is differentiable.
        schedule: The Pallas kernel's tiling. By default the tuned one, on ascend.

    Returns:
        The output [batch, time, heads, value] in v's type, and the final float32 state.
    """
    inputs = Inputs(*(jnp.asarray(x) for x in (q, k, v, g, beta)))
    return _checked("kda", inputs, initial_state, lengths, lower_bound, backend, schedule)


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    backend: str = "auto",
    *,
    schedule: KdaSchedule | None = None,
) -> tuple[Array, Array]:
    """Computes the gated delta rule. It is `kda`, but for these arguments.

    Args:
        q, k: [batch, time, key heads, key]. Consecutive heads of v share a key head.
        g: [batch, time, heads], the log decay, from -inf to 0.
    """
    inputs = Inputs(*(jnp.asarray(x) for x in (q, k, v, g, beta)))
    return _checked("gdn", inputs, initial_state, lengths, None, backend, schedule)


def lightning_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    backend: str = "auto",
    *,
    schedule: KdaSchedule | None = None,
) -> tuple[Array, Array]:
    """Computes lightning attention. It is `gated_delta_rule`, but each token just adds k v^T.

    Args:
        g: [heads], each head's fixed log decay, from -inf to 0.
    """
    inputs = Inputs(jnp.asarray(q), jnp.asarray(k), jnp.asarray(v), jnp.asarray(g), beta=None)
    return _checked("lightning", inputs, initial_state, lengths, None, backend, schedule)


def _checked(
    rule: Rule,
    inputs: Inputs,
    initial_state: ArrayLike | None,
    lengths: ArrayLike | None,
    lower_bound: float | None,
    backend: str,
    schedule: KdaSchedule | None,
) -> tuple[Array, Array]:
    state = None if initial_state is None else jnp.asarray(initial_state, jnp.float32)
    row_lengths = None if lengths is None else jnp.asarray(lengths, jnp.int32)
    _check_shapes(rule, inputs, state, row_lengths)
    if rule != "kda":
        inputs = inputs._replace(g=jnp.broadcast_to(inputs.g, inputs.v.shape[:3])[..., None])
    _check_values(inputs.g, row_lengths, lower_bound)
    result: tuple[Array, Array] = recur_batch(
        inputs, state, row_lengths, lower_bound, resolve_backend(backend), schedule
    )
    return result


@partial(jax.jit, static_argnums=(3, 4, 5))
def recur_batch(
    inputs: Inputs,
    state: Array | None,
    lengths: Array | None,
    lower_bound: float | None,
    backend: Backend,
    schedule: KdaSchedule | None,
) -> tuple[Array, Array]:
    """Computes what `kda` does, for any rule and without checking its arguments."""
    flat = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), inputs)
    batch, time, heads, value_width = inputs.v.shape
    if state is None:
        state = jnp.zeros((batch, heads, inputs.k.shape[3], value_width), jnp.float32)
    if batch * time == 0:
        return inputs.v, state
    index = jnp.arange(batch, dtype=jnp.int32)
    lengths = jnp.full_like(index, time) if lengths is None else jnp.clip(lengths, 0, time)
    # No row is at position 0, so each continues from the state that it is given.
    rows = Rows(index * time, lengths, positions=jnp.ones_like(index), slots=index, stride=time)
    output, state = recur(flat, state, rows, lower_bound, backend, schedule)
    return output.reshape(inputs.v.shape), state


def _check_shapes(rule: Rule, inputs: Inputs, state: Array | None, lengths: Array | None) -> None:
    q, k, v, g, beta = inputs
    if q.ndim != 4 or v.ndim != 4:
        raise LingError(f"q is {q.shape} and v is {v.shape}; both must be [batch, time, heads, d].")
    batch, time, key_heads, key_width = q.shape
    heads = key_heads if rule == "kda" else v.shape[2]
    if heads != key_heads and (not key_heads or heads % key_heads):
        raise LingError(f"q has {key_heads} heads, which must divide the {heads} of v.")
    gates = {"kda": q.shape, "gdn": (batch, time, heads), "lightning": (heads,)}
    for name, x, shape in (
        ("k", k, q.shape),
        ("v", v, (batch, time, heads, v.shape[3])),
        ("g", g, gates[rule]),
        ("beta", beta, (batch, time, heads)),
        ("initial_state", state, (batch, heads, key_width, v.shape[3])),
        ("lengths", lengths, (batch,)),
    ):
        if x is not None and x.shape != shape:
            raise LingError(f"{name} has shape {x.shape}, but q {q.shape} calls for {shape}.")
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in inputs.arrays()):
        raise LingError("q, k, v, g and beta must be floating-point arrays.")


def _check_values(g: Array, lengths: Array | None, lower_bound: float | None) -> None:
    """Checks what can be read: under a JAX transformation, arrays have no values yet."""
    if lower_bound is not None and not lower_bound < 0:
        raise LingError(f"lower_bound is {lower_bound}; it must be negative, or None.")
    if isinstance(lengths, jax.core.Tracer):
        return
    time = g.shape[1]
    counts = np.full(g.shape[0], time) if lengths is None else np.asarray(lengths)
    if ((counts < 0) | (counts > time)).any():
        raise LingError(f"lengths are {counts.tolist()}; each must be from 0 to {time}.")
    if isinstance(g, jax.core.Tracer):
        return
    gates = [row[:count] for row, count in zip(np.asarray(g), counts, strict=True) if count]
    lowest = min((row.min() for row in gates), default=0)
    highest = max((row.max() for row in gates), default=0)
    if highest > 0:
        raise LingError(f"g reaches {float(highest):g}, but a log decay cannot be above 0.")
    if lower_bound is not None and lowest < np.asarray(lower_bound, g.dtype):
        raise LingError(
            f"g reaches {float(lowest):g}, below lower_bound={lower_bound:g}. "
            "Pass the gate's true bound, or lower_bound=None if it has none."
        )
