"""The experts as two grouped matmuls: gate and up with the activation fused, then down.

Each expert's tokens are padded to whole tiles, so a tile has one expert and one set of weights.
The grid's length is the number of tiles in use, so an expert with no token costs nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ling_jax.kernels.activation import Activation
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dense.operands import Operand, as_operand, shares_operand
from ling_jax.kernels.dense.pallas import Blocking
from ling_jax.kernels.dense.schedule import MatmulSchedule
from ling_jax.kernels.experts.routing import Routing, route, route_all_tokens, route_by_counting
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.weight import Weight

SMALLEST_TILE = 16
MAX_UNSORTED_TOKENS = 64
MIN_DOWN_COLUMNS = 128  # on Ascend. Its matrix is shallow, so narrower blocks leave a cube idle


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Sequence[Weight],
    activation: Activation,
    dtype: DTypeLike,
    schedule: MatmulSchedule,
    backend: Backend,
    interpret: bool,
) -> Array:
    """Computes what `xla.mix_experts` does."""
    gate, up, down = matrices
    routing = _route(chosen, gate.shape[0], schedule, backend)
    grouped = partial(_grouped_matmul, routing, backend, interpret)

    def for_experts(tiles: Array, stack: Weight) -> Operand:
        return as_operand(tiles, stack, dtype, routing.tile_expert)

    def dispatched(stack: Weight) -> Operand:
        if stack.inputs.scale is not None:  # each expert has a static scale of its own
            shape = len(routing.tile_expert), routing.size, x.shape[1]
            return for_experts(jnp.broadcast_to(routing.dispatch(x), shape), stack)
        tiles: Operand = jax.tree.map(routing.dispatch, as_operand(x, stack, dtype))
        return tiles

    inputs = [dispatched(gate)] if shares_operand(gate, up) else [dispatched(gate), dispatched(up)]
    hidden = grouped(schedule, inputs, [gate, up], activation, dtype)
    if backend == "ascend" and down.is_plain:
        schedule = replace(schedule, columns=max(schedule.columns, MIN_DOWN_COLUMNS))
    result = dtype if backend == "ascend" else jnp.float32  # its cube rounds as it stores
    outputs = grouped(schedule, [for_experts(hidden, down)], [down], None, result)
    return routing.combine(outputs, weights)


def _route(chosen: Array, experts: int, schedule: MatmulSchedule, backend: Backend) -> Routing:
    if len(chosen) <= MAX_UNSORTED_TOKENS:
        return route_all_tokens(chosen, experts)
    usual = pl.cdiv(2 * chosen.size, experts * SMALLEST_TILE) * SMALLEST_TILE
    way = route_by_counting if backend == "ascend" else route
    return way(chosen, experts, min(schedule.rows, usual))


def _down(
    expert_ref: Ref,
    inputs: Sequence[Operand],
    stacks: Sequence[Weight],
    y_ref: Ref,
    total: Ref,
    *,
    blocking: Blocking,
) -> None:
    step = pl.program_id(2)
    blocking.accumulate(total, inputs[0], stacks[0], pl.program_id(1), step)

    @pl.when(step == blocking.steps - 1)
    def store() -> None:
        y_ref[...] = total[...].astype(y_ref.dtype)


def _gate_and_up(
    expert_ref: Ref,
    inputs: Sequence[Operand],
    stacks: Sequence[Weight],
    y_ref: Ref,
    gate_total: Ref,
    up_total: Ref,
    *,
    blocking: Blocking,
    activation: Activation,
) -> None:
    column = pl.program_id(1)
    step = pl.program_id(2)
    blocking.accumulate(gate_total, inputs[0], stacks[0], column, step)
    blocking.accumulate(up_total, inputs[-1], stacks[1], column, step)

    @pl.when(step == blocking.steps - 1)
    def activate() -> None:
        y_ref[...] = activation(gate_total[...], up_total[...]).astype(y_ref.dtype)


def _grouped_matmul(
    routing: Routing,
    backend: Backend,
    interpret: bool,
    schedule: MatmulSchedule,
    inputs: Sequence[Operand],
    stacks: Sequence[Weight],
    activation: Activation | None,
    dtype: DTypeLike,
) -> Array:
    """Multiplies tiles [tiles, rows, in] by a stack [experts, out, in], or by two as gate and up.

    The two may share one operand. An operand of one tile serves for every tile.
    """
    tiles = len(routing.tile_expert)
    rows = routing.size
    outputs = stacks[0].shape[1]
    blocking = Blocking.of(rows, stacks, replace(schedule, rows=rows), backend)
    columns = blocking.columns

    def input_specs(x: Operand) -> Operand:
        is_shared = len(jax.tree.leaves(x)[0]) == 1
        return blocking.input_specs(x, lambda t, column, step, _: (0 if is_shared else t, 0, step))

    stacks = [blocking.arranged(stack) for stack in stacks]
    stack_specs = [
        blocking.weight_specs(stack, lambda t, column, step, e: (e[t], column, step))
        for stack in stacks
    ]
    return pl.pallas_call(
        partial(_gate_and_up, blocking=blocking, activation=activation)
        if activation
        else partial(_down, blocking=blocking),
        out_shape=jax.ShapeDtypeStruct((tiles, rows, outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(routing.count, pl.cdiv(outputs, columns), blocking.steps),
            in_specs=[list(map(input_specs, inputs)), stack_specs],
            out_specs=pl.BlockSpec(
                (None, rows, columns), lambda t, column, step, _: (t, 0, column)
            ),
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)] * len(stacks),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="experts_gate_up" if activation else "experts_down",
    )(routing.tile_expert, inputs, stacks)
