"""A delta rule layer between its projections, for one new token of each sequence, in one kernel.

A grid step takes one head of one row through the convolutions, the gates, the delta rule and the
output norm. `modules/delta_rule.py` states the same mathematics for any step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.delta_rule.gates import ACTIVATIONS, L2_EPSILON, Activation, log_decay
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows

Leaf = TypeVar("Leaf")  # an array, its BlockSpec or its ref
Index = Callable[[Array, Array, Array], tuple[Array | int, ...]]  # a block, by row, slot and head


class TokenInputs(NamedTuple, Generic[Leaf]):
    """A step's projections, before any convolution or activation. Each is [rows, channels]."""

    qkv: tuple[Leaf, ...]
    forget: Leaf  # [rows, heads] if the gate is a scalar
    gate: Leaf
    beta: Leaf  # [rows, heads]


class LayerParameters(NamedTuple, Generic[Leaf]):
    """The layer's parameters, apart from its matrices."""

    taps: tuple[Leaf, ...]  # of q, k and v, each [width, channels]
    decay_bias: Leaf  # as wide as `forget`
    a_log: Leaf  # [heads]
    norm_weight: Leaf  # [head width]


class Pools(NamedTuple, Generic[Leaf]):
    """What the layer keeps for each slot."""

    states: Leaf  # [slots, heads, key, value]
    histories: tuple[Leaf, ...]  # of q, k and v, each [slots, width - 1, channels]


def has_fused_decode(backend: Backend, rows: Rows, states: Array) -> bool:
    """Whether `decode_layer` serves a step. On Ascend a launch costs as much as this work does."""
    return backend == "ascend" and rows.stride == 1 and states.shape[2] == states.shape[3]


@partial(jax.jit, static_argnames=("lower_bound", "activation", "epsilon", "dtype"))
def decode_layer(
    inputs: TokenInputs[Array],
    parameters: LayerParameters[Array],
    pools: Pools[Array],
    rows: Rows,
    *,
    lower_bound: float | None,
    activation: Activation,
    epsilon: float,
    dtype: jnp.dtype,
) -> tuple[Array, Pools[Array]]:
    """Returns the gated, normalised output [rows, channels] in `dtype`, and the updated pools."""
    _, heads, width, _ = pools.states.shape
    _, reach, key_channels = pools.histories[0].shape
    key_heads = key_channels // width
    group = heads // key_heads
    is_scalar = inputs.forget.shape[1] == heads

    # The heads that share q and k also share their histories, so they run in order, on one core.
    grid = (rows.count, heads) if group == 1 else (rows.count, key_heads, group)

    def spec(shape: tuple[int | None, ...], index: Index, of_keys: bool = False) -> pl.BlockSpec:
        def index_map(row: Array, *rest: Ref) -> tuple[Array | int, ...]:
            *place, slot_ref, _, _ = rest
            return index(row, slot_ref[row], place[0] if of_keys else _head(place, group))

        return pl.BlockSpec(shape, index_map)

    def of_qkv(make: Callable[..., pl.BlockSpec]) -> tuple[pl.BlockSpec, ...]:
        return make(of_keys=True), make(of_keys=True), make()

    token = partial(spec, (1, width), lambda row, slot, head: (row, head))
    taps = partial(spec, (reach + 1, width), lambda row, slot, head: (0, head))
    bias = spec((1, width), lambda row, slot, head: (0, head))
    state = spec((None, None, width, width), lambda row, slot, head: (slot, head, 0, 0))
    history = partial(spec, (None, reach, width), lambda row, slot, head: (slot, 0, head))
    scalar = pl.BlockSpec(memory_space=pltpu.SMEM)
    pool_specs = Pools(state, of_qkv(history))
    specs = (
        TokenInputs(of_qkv(token), scalar if is_scalar else token(), token(), scalar),
        LayerParameters(of_qkv(taps), scalar if is_scalar else bias, scalar, pl.BlockSpec()),
        pool_specs,
    )
    parameters = parameters._replace(
        decay_bias=parameters.decay_bias[None], norm_weight=parameters.norm_weight[None]
    )
    kernel = partial(_kernel, group=group, is_scalar=is_scalar, lower_bound=lower_bound)
    semantics = [pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY][: len(grid)]
    scalars = rows.slots, rows.lengths, rows.positions
    first_pool = len(jax.tree.leaves((scalars, inputs, parameters)))
    output = jax.ShapeDtypeStruct(inputs.gate.shape, dtype)
    with ascend.on_device():
        result: tuple[Array, Pools[Array]] = pl.pallas_call(
            partial(kernel, activation=activation, epsilon=epsilon),
            (output, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), pools)),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(scalars), grid, list(specs), (token(), pool_specs)
            ),
            input_output_aliases={first_pool + n: 1 + n for n in range(4)},
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            name="gdn_recurrent" if is_scalar else "kda_recurrent",
        )(*scalars, inputs, parameters, pools)
    return result


def _head(place: Sequence[Array], group: int) -> Array:
    """Returns the head of a grid step, given its place within its row."""
    return place[0] if group == 1 else place[0] * group + place[1]


def _kernel(
    slot_ref: Ref,
    length_ref: Ref,
    position_ref: Ref,
    inputs: TokenInputs[Ref],
    parameters: LayerParameters[Ref],
    before: Pools[Ref],
    y_ref: Ref,
    after: Pools[Ref],
    *,
    group: int,
    is_scalar: bool,
    lower_bound: float | None,
    activation: Activation,
    epsilon: float,
) -> None:
    row = pl.program_id(0)
    head = _head([pl.program_id(axis) for axis in range(1, 2 if group == 1 else 3)], group)
    width = y_ref.shape[1]

    def rounded(x: Array) -> Array:
        """Rounds as the other kernels' operands are, so that drafts change no reply."""
        return x.astype(y_ref.dtype).astype(jnp.float32)

    def advance(is_fresh: bool) -> None:
        def read(ref: Ref) -> Array:
            return jnp.zeros(ref.shape, ref.dtype) if is_fresh else ref[...]

        convolved = []
        refs = zip(inputs.qkv, parameters.taps, before.histories, after.histories, strict=True)
        for x_ref, taps_ref, old_ref, new_ref in refs:
            window = jnp.concatenate([read(old_ref), x_ref[...]])
            new_ref[...] = window[1:]
            convolved.append((window * taps_ref[...]).sum(0, keepdims=True))
        qkv = jax.nn.silu(jnp.concatenate(convolved))
        qk = qkv[:2] * lax.rsqrt((qkv[:2] * qkv[:2]).sum(1, keepdims=True) + L2_EPSILON)

        if is_scalar:
            a = jnp.full((1, width), inputs.forget[row, head]) + parameters.decay_bias[0, head]
        else:
            a = inputs.forget[...] + parameters.decay_bias[...]
        rate = jnp.exp(jnp.full_like(a, parameters.a_log[head]))
        g = log_decay(a, rate, lower_bound)
        beta = jax.nn.sigmoid(jnp.full_like(a, inputs.beta[row, head]))

        q, k = (x.T for x in jnp.split(rounded(qk), 2))
        state = read(before.states) * jnp.exp(g).T
        recalled = (k * state).sum(0, keepdims=True)
        state += k * (beta * (rounded(qkv[2:]) - recalled))
        after.states[...] = state
        o = rounded((q * state).sum(0, keepdims=True) * width**-0.5)

        o *= lax.rsqrt((o * o).mean(1, keepdims=True) + epsilon) * parameters.norm_weight[...]
        y_ref[...] = (o * ACTIVATIONS[activation](inputs.gate[...])).astype(y_ref.dtype)

    is_real = length_ref[row] > 0
    is_first = position_ref[row] == 0
    pl.when(is_real & ~is_first)(partial(advance, False))
    pl.when(is_real & is_first)(partial(advance, True))

    @pl.when(~is_real)
    def leave_padding() -> None:
        y_ref[...] = jnp.zeros_like(y_ref)
