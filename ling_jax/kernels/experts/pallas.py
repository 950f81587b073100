"""The experts as two grouped matmuls: gate and up with SwiGLU fused, then down.

Each expert's tokens are padded to whole tiles, so a tile has one expert and one set of weights.
The grid's length is the number of tiles in use, so an expert with no token costs nothing.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ling_jax.kernels.dense.pallas import accumulate
from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.experts.reference import swiglu
from ling_jax.kernels.experts.routing import route
from ling_jax.kernels.pallas import Ref

SMALLEST_TILE = 16


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Sequence[Array],
    limit: float | None,
    schedule: MatmulSchedule,
    interpret: bool,
) -> Array:
    """Computes what `xla.mix_experts` does, with operands of x's type."""
    experts = matrices[0].shape[0]
    usual = pl.cdiv(2 * chosen.size, experts * SMALLEST_TILE) * SMALLEST_TILE
    routing = route(chosen, experts, min(schedule.rows, usual))
    grouped = partial(_grouped_matmul, routing.count, routing.tile_expert, schedule, interpret)
    hidden = grouped(x[routing.tile_tokens], matrices[:2], limit, x.dtype)
    return routing.combine(grouped(hidden, matrices[2:], None, jnp.float32), weights)


def _down(expert_ref: Ref, x_ref: Ref, down_ref: Ref, y_ref: Ref, *, steps: int) -> None:
    accumulate(y_ref, x_ref, down_ref, pl.program_id(2), steps)


def _gate_and_up(
    expert_ref: Ref,
    x_ref: Ref,
    gate_ref: Ref,
    up_ref: Ref,
    y_ref: Ref,
    gate_total: Ref,
    up_total: Ref,
    *,
    steps: int,
    limit: float | None,
) -> None:
    step = pl.program_id(2)
    accumulate(gate_total, x_ref, gate_ref, step, steps)
    accumulate(up_total, x_ref, up_ref, step, steps)

    @pl.when(step == steps - 1)
    def activate() -> None:
        y_ref[...] = swiglu(gate_total[...], up_total[...], limit).astype(y_ref.dtype)


def _grouped_matmul(
    count: Array,
    tile_expert: Array,
    schedule: MatmulSchedule,
    interpret: bool,
    x: Array,
    stacks: Sequence[Array],
    limit: float | None,
    dtype: DTypeLike,
) -> Array:
    """Multiplies x [tiles, rows, in] by a stack [experts, out, in], or by two as gate and up."""
    (tiles, rows, channels), outputs = x.shape, stacks[0].shape[1]
    columns, depth = min(schedule.columns, outputs), schedule.step_depth(channels)
    steps, is_gated = channels // depth, len(stacks) == 2
    weight = pl.BlockSpec((None, columns, depth), lambda t, column, step, e: (e[t], column, step))
    return pl.pallas_call(
        partial(_gate_and_up, steps=steps, limit=limit)
        if is_gated
        else partial(_down, steps=steps),
        out_shape=jax.ShapeDtypeStruct((tiles, rows, outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(count, pl.cdiv(outputs, columns), steps),
            in_specs=[
                pl.BlockSpec((None, rows, depth), lambda t, column, step, _: (t, 0, step)),
                *[weight] * len(stacks),
            ],
            out_specs=pl.BlockSpec(
                (None, rows, columns), lambda t, column, step, _: (t, 0, column)
            ),
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)] * (2 * is_gated),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="experts_gate_up" if is_gated else "experts_down",
    )(tile_expert, x, *stacks)
