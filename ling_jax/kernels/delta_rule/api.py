"""Linear attention on any backend: the flat form that modules call."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.errors import LingError
from ling_jax.kernels.backend import PALLAS_BACKENDS, Backend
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
    if inputs.beta is None:  # it knows only the delta rules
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
    if inputs.rule != "kda":  # a scalar gate has no bands
        schedule = replace(schedule, band=1)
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
