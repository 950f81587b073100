"""The rungs that come from the compilers: Pallas kernels, and then whole functions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, PartitionSpec

from ascend_xla_backend.calls import compile
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.whole.jitted import jit
from ascend_xla_backend.jax_types import Function
from ascend_xla_backend.selftest.cases import Case, Values, distinct, uniform, whole

RANKS = 2  # of the rung that has collectives
_BLOCK_ROWS = 32


def _kernel_case(function: Function, chip: Chip, operands: Sequence[Values]) -> Case:
    [program] = compile(function, *(x.type for x in operands), target=chip)
    return Case(program, operands)


def _function_case(function: Function, chip: Chip, operands: Sequence[Values]) -> Case:
    executable = jit(function, target=chip, device="emulator").compile(*(x.type for x in operands))
    return Case(executable, operands, tolerance=1e-4)


def pipeline(chip: Chip) -> Case:
    """One group works through blocks with two buffers. The last block hangs over the edge."""

    def increment(x: Array) -> Array:
        def pipeline(x_ref: jax.Ref, y_ref: jax.Ref) -> None:
            y_ref[...] = x_ref[...] + 1

        block = pl.BlockSpec((16, 100), lambda i: (i, 0))
        return pl.pallas_call(
            pipeline,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(9,),
            in_specs=[block],
            out_specs=block,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        )(x)

    return _kernel_case(increment, chip, [uniform("f32", 135, 100)])


def scalars(chip: Chip) -> Case:
    """Addresses come from a table in global memory, and from a value that a tile holds."""

    def lookup(table: Array, x: Array) -> Array:
        def scalars(table_ref: jax.Ref, x_ref: jax.Ref, y_ref: jax.Ref) -> None:
            row = x_ref[pl.ds(table_ref[3], 1), :]
            chosen = row[0, 5].astype(jnp.int32)
            y_ref[...] = row + x_ref[pl.ds(chosen, 1), :]

        grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(1,))
        result = jax.ShapeDtypeStruct((1, 64), x.dtype)
        return pl.pallas_call(scalars, result, grid_spec=grid)(table, x)

    operands = [distinct("i32", 32), whole("f32", 32, 64, low=0, high=31)]
    return _kernel_case(lookup, chip, operands)


def _two_products(x: Array, w: Array) -> Array:
    """Goes from the cube to the vector cores, back again, and once more to the vector cores."""

    def two_products(x_ref: jax.Ref, w_ref: jax.Ref, y_ref: jax.Ref) -> None:
        first = jnp.dot(x_ref[...], w_ref[...], preferred_element_type=jnp.float32)
        hidden = (abs(first) + 1).astype(jnp.float16)
        y_ref[...] = abs(jnp.dot(hidden, w_ref[...], preferred_element_type=jnp.float32))

    block = pl.BlockSpec((_BLOCK_ROWS, 64), lambda i: (i, 0))
    return pl.pallas_call(
        two_products,
        jax.ShapeDtypeStruct(x.shape, jnp.float32),
        grid=(len(x) // _BLOCK_ROWS,),
        in_specs=[block, pl.BlockSpec()],
        out_specs=block,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )(x, w)


def flags(chip: Chip) -> Case:
    operands = [whole("f16", _BLOCK_ROWS, 64), whole("f16", 64, 64)]
    return _kernel_case(_two_products, chip, operands)


def groups(chip: Chip) -> Case:
    """Every core group has several blocks, and a workspace of its own."""
    operands = [whole("f16", _BLOCK_ROWS * (6 * chip.groups + 1), 64), whole("f16", 64, 64)]
    return _kernel_case(_two_products, chip, operands)


def function(chip: Chip) -> Case:
    """Each launch reads what all the groups of the one before wrote."""

    def layers(x: Array, w: Array) -> Array:
        for _ in range(2):
            x = lax.optimization_barrier(jax.nn.softmax(x @ w))
            x = lax.optimization_barrier(x - x.mean(0) + x[::-1])
        return x

    return _function_case(layers, chip, [uniform("f32", 1024, 64), uniform("f32", 64, 64)])


def conditions(chip: Chip) -> Case:
    """The host reads a loop's condition from the card, between launches."""

    def doubling(x: Array) -> Array:
        return lax.while_loop(lambda y: y.max() < 50, lambda y: 2 * y, x)

    return _function_case(doubling, chip, [whole("f32", 8, 64)])


def collectives(chip: Chip) -> Case:
    def exchange(x: Array) -> tuple[Array, ...]:
        x = x + 1
        ring = [(rank, (rank + 1) % RANKS) for rank in range(RANKS)]
        return (
            lax.psum(x, "ranks"),
            lax.all_gather(x, "ranks", tiled=True),
            lax.psum_scatter(x, "ranks", tiled=True),
            lax.all_to_all(x, "ranks", 0, 0, tiled=True),
            lax.ppermute(x, "ranks", ring),
        )

    split = PartitionSpec("ranks")
    mesh = AbstractMesh((RANKS,), ("ranks",))
    mapped = jax.shard_map(exchange, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    case = _function_case(mapped, chip, [whole("f32", 8 * RANKS, 64)])
    return Case(case.code, [whole("f32", 8, 64)])
