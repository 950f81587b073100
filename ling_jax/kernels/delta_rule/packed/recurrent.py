"""Recurrent KDA over a packed batch, for decode and for verifying drafts. It takes any gate."""

from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.delta_rule.packed.batch import (
    BATCH_SPECS,
    IN_MEMORY,
    SCALARS,
    Leaf,
    PackedBatch,
    normalised,
    token_range,
)
from ling_jax.kernels.pallas import Ref

# The pool is addressed in lines of 32 bytes, since vLLM pads each slot to the size of a page.
LINE = 8


class Slots(NamedTuple, Generic[Leaf]):
    """Where each sequence's states are in the pool. Slot 0 is null, as is any outside the pool."""

    layout: Leaf  # [3] the pool's slots, the lines from one to the next, and `indices`' columns
    indices: Leaf  # [sequences * columns] the slot for the state after each token
    accepted: Leaf  # [sequences] the column of the state to start from, counted from 1


def recurrent_kda(
    batch: PackedBatch[Array], slots: Slots[Array], pool: Array
) -> tuple[Array, Array]:
    """Returns the output, and updates `pool` [lines, LINE], whose slots are [heads, value, key].

    Tokens past the last column share its slot. A sequence that starts from the null slot is
    padding, and gives zeros.
    """
    heads = batch.beta.shape[1]
    width = batch.q.shape[1] // heads
    operands = batch, slots, pool
    output, pool = pl.pallas_call(
        _kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (batch.v, pool)],
        grid=(batch.sequences, heads),
        in_specs=[BATCH_SPECS._replace(beta=SCALARS), Slots(*[SCALARS] * 3), IN_MEMORY],
        out_specs=[IN_MEMORY, IN_MEMORY],
        scratch_shapes=[pltpu.VMEM((width, width), jnp.float32)],
        input_output_aliases={len(jax.tree.leaves(operands)) - 1: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 2),
        name="kda_recurrent",
    )(*operands)
    return output, pool


def _kernel(
    batch: PackedBatch[Ref], slots: Slots[Ref], _: Ref, o_ref: Ref, pool_ref: Ref, spare_ref: Ref
) -> None:
    sequence = pl.program_id(0)
    head = pl.program_id(1)
    width = spare_ref.shape[0]
    channels = pl.ds(head * width, width)
    start, length = token_range(batch, sequence)
    slot_count, slot_lines, columns = (slots.layout[n] for n in range(3))

    def slot_in(column: Array) -> Array:
        slot = slots.indices[sequence * columns + jnp.clip(column, 0, columns - 1)]
        return jnp.where((slot > 0) & (slot < slot_count), slot, 0)

    def state_in(slot: Array) -> Ref:
        lines = width * width // LINE
        return pool_ref.at[pl.ds(slot * slot_lines + head * lines, lines)].reshape(width, width)

    def step(token: Array, before_ref: Ref, after_ref: Ref) -> None:
        """Applies the delta rule to a state [value, key]."""
        row = pl.ds(token, 1), channels
        q = normalised(batch, batch.q[row], batch.settings[0])
        k = normalised(batch, batch.k[row])
        v = batch.v[row].astype(jnp.float32)
        state = before_ref[...] * jnp.exp(batch.g[row])
        recalled = (state * k).sum(1, keepdims=True)
        state += batch.beta[token, head] * (v.T - recalled) * k
        after_ref[...] = state
        o_ref[row] = (state * q).sum(1, keepdims=True).T.astype(o_ref.dtype)

    def advance(index: Array, source: Array) -> Array:
        """Takes one token from slot to slot. Scratch stands in for a null slot."""
        target = slot_in(index)
        is_direct = (source > 0) & (target > 0)
        pl.when(is_direct)(lambda: step(start + index, state_in(source), state_in(target)))

        @pl.when(~is_direct)
        def through_scratch() -> None:
            pl.when(source > 0)(lambda: _copy(state_in(source), spare_ref))
            step(start + index, spare_ref, spare_ref)
            pl.when(target > 0)(lambda: _copy(spare_ref, state_in(target)))

        return target

    def give_zeros(index: Array) -> None:
        o_ref[pl.ds(start + index, 1), channels] = jnp.zeros((1, width), o_ref.dtype)

    first_slot = slot_in(slots.accepted[sequence] - 1)
    is_padding = first_slot == 0
    lax.fori_loop(0, jnp.where(is_padding, 0, length), advance, first_slot)
    pl.loop(0, jnp.where(is_padding, length, 0))(give_zeros)


def _copy(source_ref: Ref, target_ref: Ref) -> None:
    target_ref[...] = source_ref[...]
