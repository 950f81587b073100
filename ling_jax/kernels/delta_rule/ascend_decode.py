"""All of a KDA layer between its projections, for one new token of each sequence, in one kernel.

A grid step takes one head of one row through the convolutions, the gates, the delta rule and the
output norm. `modules/kda.py` states the same mathematics for any step.
"""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.rows import Rows

L2_EPSILON = 1e-6

Leaf = TypeVar("Leaf")  # an array, its BlockSpec or its ref


class TokenInputs(NamedTuple, Generic[Leaf]):
    """A step's projections, before any convolution or activation. Each is [rows, channels]."""

    qkv: tuple[Leaf, ...]
    forget: Leaf
    gate: Leaf
    beta: Leaf  # [rows, heads]


class LayerParameters(NamedTuple, Generic[Leaf]):
    """The layer's parameters, apart from its matrices."""

    taps: tuple[Leaf, ...]  # of q, k and v, each [width, channels]
    decay_bias: Leaf  # [channels]
    a_log: Leaf  # [heads]
    norm_weight: Leaf  # [head width]


class Pools(NamedTuple, Generic[Leaf]):
    """What the layer keeps for each slot."""

    states: Leaf  # [slots, heads, key, value]
    histories: tuple[Leaf, ...]  # of q, k and v, each [slots, width - 1, channels]


def has_fused_decode(backend: Backend, rows: Rows) -> bool:
    """Whether `decode_layer` serves a step. On Ascend a launch costs as much as this work does."""
    return backend == "ascend" and rows.stride == 1


@partial(jax.jit, static_argnames=("lower_bound", "epsilon", "dtype"))
def decode_layer(
    inputs: TokenInputs[Array],
    parameters: LayerParameters[Array],
    pools: Pools[Array],
    rows: Rows,
    *,
    lower_bound: float,
    epsilon: float,
    dtype: jnp.dtype,
) -> tuple[Array, Pools[Array]]:
    """Returns the gated, normalised output [rows, channels] in `dtype`, and the updated pools."""
    _, heads, width, _ = pools.states.shape
    reach = pools.histories[0].shape[1]

    def of_head(height: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, width), lambda row, head, *_: (0, head))

    token = pl.BlockSpec((1, width), lambda row, head, *_: (row, head))
    state = pl.BlockSpec(
        (None, None, width, width), lambda row, head, slot, *_: (slot[row], head, 0, 0)
    )
    history = pl.BlockSpec((None, reach, width), lambda row, head, slot, *_: (slot[row], 0, head))
    scalar = pl.BlockSpec(memory_space=pltpu.SMEM)
    pool_specs = Pools(state, (history,) * 3)
    specs = (
        TokenInputs((token,) * 3, token, token, scalar),
        LayerParameters((of_head(reach + 1),) * 3, of_head(1), scalar, pl.BlockSpec()),
        pool_specs,
    )
    parameters = parameters._replace(
        decay_bias=parameters.decay_bias[None], norm_weight=parameters.norm_weight[None]
    )
    scalars = rows.slots, rows.lengths, rows.positions
    first_pool = len(jax.tree.leaves((scalars, inputs, parameters)))
    output = jax.ShapeDtypeStruct(inputs.gate.shape, dtype)
    with ascend.on_device():
        result: tuple[Array, Pools[Array]] = pl.pallas_call(
            partial(_kernel, lower_bound=lower_bound, epsilon=epsilon),
            (output, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), pools)),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(scalars), (rows.count, heads), list(specs), (token, pool_specs)
            ),
            input_output_aliases={first_pool + n: 1 + n for n in range(4)},
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
            name="kda_recurrent",
        )(*scalars, inputs, parameters, pools)
    return result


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
    lower_bound: float,
    epsilon: float,
) -> None:
    row = pl.program_id(0)
    head = pl.program_id(1)
    width = y_ref.shape[1]

    def rounded(x: Array) -> Array:
        """Rounds as the other KDA kernels' operands are, so that drafts change no reply."""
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

        a = inputs.forget[...] + parameters.decay_bias[...]
        rate = jnp.exp(jnp.full_like(a, parameters.a_log[head]))
        g = lower_bound * jax.nn.sigmoid(rate * a)
        beta = jax.nn.sigmoid(jnp.full_like(a, inputs.beta[row, head]))

        q, k = (x.T for x in jnp.split(rounded(qk), 2))
        state = read(before.states) * jnp.exp(g).T
        recalled = (k * state).sum(0, keepdims=True)
        state += k * (beta * (rounded(qkv[2:]) - recalled))
        after.states[...] = state
        o = rounded((q * state).sum(0, keepdims=True) * width**-0.5)

        o *= lax.rsqrt((o * o).mean(1, keepdims=True) + epsilon) * parameters.norm_weight[...]
        y_ref[...] = (o * jax.nn.sigmoid(inputs.gate[...])).astype(y_ref.dtype)

    is_real = length_ref[row] > 0
    is_first = position_ref[row] == 0
    pl.when(is_real & ~is_first)(partial(advance, False))
    pl.when(is_real & is_first)(partial(advance, True))

    @pl.when(~is_real)
    def leave_padding() -> None:
        y_ref[...] = jnp.zeros_like(y_ref)
