"""Linear attention on any backend: the public `kda`, and the flat form that modules call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ling_jax.errors import LingError
from ling_jax.kernels.backend import PALLAS_BACKENDS, Backend, resolve_backend
from ling_jax.kernels.delta_rule import cpu, pallas_chunked, pallas_recurrent, pallas_staged, xla
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.delta_rule.schedule import KdaSchedule, default_schedule, tuning_key
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.pallas import run_on
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import tuned_schedule

_FORMS = {
    "chunked": pallas_chunked.recur,
    "staged": pallas_staged.recur,
    "recurrent": pallas_recurrent.recur,
}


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
    state = None if initial_state is None else jnp.asarray(initial_state, jnp.float32)
    row_lengths = None if lengths is None else jnp.asarray(lengths, jnp.int32)
    _check_shapes(inputs, state, row_lengths)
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


@partial(jax.jit, static_argnames=("lower_bound", "backend", "schedule", "dtype"))
def recur(
    inputs: Inputs,
    pool: Array,
    rows: Rows,
    lower_bound: float | None,
    backend: Backend,
    schedule: KdaSchedule | None = None,
    dtype: jnp.dtype | None = None,
) -> tuple[Array, Array]:
    """Advances each row's slot of `pool` over flat inputs [tokens, heads, ...].

    `lower_bound` is the least value of a gate for each key channel, or None for any other gate.
    `dtype` is the type of the matmuls' operands. By default it is that of q, k and v.
    """
    if schedule is not None and backend not in PALLAS_BACKENDS:
        raise LingError("A KDA schedule tiles the Pallas kernels. Use pallas or ascend with it.")
    return _RECUR.on(backend, schedule)(inputs, pool, rows, lower_bound, dtype)


def _recur_with_xla(
    inputs: Inputs, pool: Array, rows: Rows, lower_bound: float | None, dtype: jnp.dtype | None
) -> tuple[Array, Array]:
    return xla.recur(inputs.as_operands(dtype), pool, rows, lower_bound)


def _recur_natively(inputs: Inputs, pool: Array, rows: Rows, *_: object) -> tuple[Array, Array]:
    """The native kernel takes any gate, and has no matmul to narrow its inputs for."""
    if inputs.beta is None:
        return xla.recur(inputs, pool, rows, None)
    return cpu.recur(inputs, pool, rows)


def _recur_with_pallas(
    inputs: Inputs,
    pool: Array,
    rows: Rows,
    lower_bound: float | None,
    dtype: jnp.dtype | None,
    *,
    backend: Backend,
    schedule: KdaSchedule | None,
) -> tuple[Array, Array]:
    inputs = inputs.as_operands(dtype)
    if schedule is None:
        tuned = tuned_schedule(KdaSchedule, *tuning_key(inputs, rows, lower_bound), backend)
        fallback = default_schedule(rows.stride, lower_bound)
        schedule = tuned if tuned and tuned.covers(lower_bound) else fallback
    if not schedule.covers(lower_bound):
        raise LingError(
            f"With chunk={schedule.chunk} and band={schedule.band}, KDA is exact only for log "
            f"decays down to {schedule.lowest_gate:.2f}, but lower_bound is {lower_bound}. "
            "Use a smaller band and chunk, or band=1, which takes any gate."
        )
    if pool.shape[3] % schedule.value_split:
        raise LingError(
            f"value_split={schedule.value_split} does not divide the value width, {pool.shape[3]}."
        )
    return run_on(backend, partial(_FORMS[schedule.form], schedule=schedule), inputs, pool, rows)


_RECUR = Implementations(xla=_recur_with_xla, cpu=_recur_natively, pallas=_recur_with_pallas)


def _check_shapes(inputs: Inputs, state: Array | None, lengths: Array | None) -> None:
    q, k, v, g, beta = inputs
    if q.ndim != 4 or v.ndim != 4:
        raise LingError(f"q is {q.shape} and v is {v.shape}; both must be [batch, time, heads, d].")
    batch, _, heads, key_width = q.shape
    for name, x, shape in (
        ("k", k, q.shape),
        ("v", v, (*q.shape[:3], v.shape[3])),
        ("g", g, q.shape),
        ("beta", beta, q.shape[:3]),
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
