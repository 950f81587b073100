"""Moves rows between tokens and the experts' tiles on Ascend, touching only those that are used.

Under expert parallelism most of a token's choices fall on other ranks. A gather would move a row
for each of them too, where a core's scalar unit can skip it.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref

_PARALLEL = pltpu.CompilerParams(dimension_semantics=("parallel",))
_IN_MEMORY = pl.BlockSpec(memory_space=pl.ANY)


def dispatch(x: Array, places: Array, rows: int) -> Array:
    """Copies each row of x [tokens, n] to its `places` [tokens, k] among `rows`. -1 is no place.

    The other rows are left unwritten.
    """
    tokens, k = places.shape

    def kernel(places_ref: Ref, x_ref: Ref, tiles_ref: Ref) -> None:
        token = pl.program_id(0)
        for choice in range(k):
            place = places_ref[token, choice]

            @pl.when(place >= 0)
            def copy(place: Array = place) -> None:
                tiles_ref[pl.ds(place, 1)] = x_ref[pl.ds(token, 1)]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (tokens,), [_IN_MEMORY], _IN_MEMORY),
        compiler_params=_PARALLEL,
        name="experts_dispatch",
    )(places, x)


def combine(outputs: Array, places: Array, weights: Array) -> Array:
    """Returns each token's weighted sum of the rows of `outputs` at its `places`, in float32."""
    tokens, k = places.shape
    width = outputs.shape[1]

    def kernel(
        places_ref: Ref, weights_ref: Ref, outputs_ref: Ref, y_ref: Ref, total_ref: Ref
    ) -> None:
        token = pl.program_id(0)
        total_ref[...] = jnp.zeros_like(total_ref)

        @pl.loop(0, k)
        def add_choice(choice: Array) -> None:
            place = places_ref[token, choice]

            @pl.when(place >= 0)
            def add() -> None:
                row = outputs_ref[pl.ds(place, 1)].astype(jnp.float32)
                total_ref[...] += row * weights_ref[token, choice]

        y_ref[...] = total_ref[...]

    own_row = pl.BlockSpec((1, width), lambda token, *_: (token, 0))
    scratch = [pltpu.VMEM((1, width), jnp.float32)]
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(2, (tokens,), [_IN_MEMORY], own_row, scratch),
        compiler_params=_PARALLEL,
        metadata={"ascend_scratch": "UB"},
        name="experts_combine",
    )(places, weights, outputs)
