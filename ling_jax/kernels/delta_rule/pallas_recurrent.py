"""The recurrent kernel, for decode: one token of one head in each grid step, with no matmul."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.blocks import head_column, key_head
from ling_jax.kernels.delta_rule.decay import finite
from ling_jax.kernels.delta_rule.inputs import Inputs, Rule
from ling_jax.kernels.delta_rule.schedule import KdaSchedule
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows


def _kernel(
    slot_ref: Ref,
    length_ref: Ref,
    fresh_ref: Ref,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    g_ref: Ref,
    beta_ref: Ref | None,
    initial_ref: Ref,
    o_ref: Ref,
    state_ref: Ref,
    *,
    rule: Rule,
) -> None:
    row, head, token = pl.program_id(0), pl.program_id(1), pl.program_id(3)
    is_real = token < length_ref[row]

    def step(previous_ref: Ref) -> None:
        """Advances by one token. Padding neither decays the state nor writes to it."""
        q, v = (ref[...].astype(jnp.float32) for ref in (q_ref, v_ref))
        k, g = (jnp.where(is_real, ref[...].astype(jnp.float32), 0.0) for ref in (k_ref, g_ref))
        g = g if rule == "kda" else head_column(finite(g), head)
        state = previous_ref[...] * jnp.exp(g).T
        if beta_ref is not None:
            recalled = (k.T * state).sum(axis=0, keepdims=True)
            v = head_column(beta_ref[...], head) * (v - recalled)
        written = jnp.where(is_real, v, 0.0)
        state += k.T * written
        state_ref[...] = state
        output = (q.T * state).sum(axis=0, keepdims=True) * q.shape[1] ** -0.5
        o_ref[...] = jnp.where(is_real, output, 0.0).astype(o_ref.dtype)

    # In decode, the state is thus read once and written once.
    resumes = (token == 0) & (fresh_ref[row] == 0)
    pl.when(resumes)(partial(step, initial_ref))

    @pl.when((token == 0) & ~resumes)
    def begin_sequence() -> None:
        state_ref[...] = jnp.zeros_like(state_ref)

    pl.when(~resumes)(partial(step, state_ref))


def recur(
    inputs: Inputs, pool: Array, rows: Rows, schedule: KdaSchedule, interpret: bool
) -> tuple[Array, Array]:
    """Computes what `xla.recur` does, for rows with a stride."""
    v, split = inputs.v, schedule.value_split
    tokens, heads, _ = v.shape
    stride = tokens // rows.count
    key_width, value_width = pool.shape[2], pool.shape[3] // split

    def token_block(width: int, column: Any, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, 1, width),
            lambda row, head, part, token, *_: (row * stride + token, 0, column(head, part)),
            **options,
        )

    buffered = {"pipeline_mode": pl.Buffered(schedule.buffers)}
    keys = token_block(key_width, lambda head, part: key_head(head, inputs.group), **buffered)
    values = partial(token_block, value_width, lambda head, part: head * split + part)
    every_head = token_block(heads, lambda head, part: 0, **buffered)
    channels = token_block(key_width, lambda head, part: head, **buffered)
    gates = channels if inputs.rule == "kda" else every_head
    state = pl.BlockSpec(
        (None, None, key_width, value_width),
        lambda row, head, part, token, slot, *_: (slot[row], head, 0, part),
    )
    scalars = rows.slots, rows.lengths, rows.fresh.astype(jnp.int32)
    betas = None if inputs.beta is None else every_head
    flat = jax.tree.map(lambda x: x.reshape(tokens, 1, -1), inputs)
    output, pool = pl.pallas_call(
        partial(_kernel, rule=inputs.rule),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (flat.v, pool)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(rows.count, heads, split, stride),
            in_specs=[keys, keys, values(**buffered), gates, betas, state],
            out_specs=[values(), state],
        ),
        input_output_aliases={len(scalars) + len(flat.arrays()): 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name=f"{inputs.rule}_recurrent",
    )(*scalars, *flat, pool)
    return output.reshape(v.shape), pool
