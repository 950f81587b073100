"""Makes the pallas_call for a loop nest and its block sizes."""

from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import ArrayLike

from ascend_xla_backend.graph.codegen.body import BodyEmitter
from ascend_xla_backend.graph.codegen.grid import Grid
from ascend_xla_backend.graph.ir.builder import compute_dtype
from ascend_xla_backend.graph.ir.nodes import Node
from ascend_xla_backend.graph.ir.terms import LoadTerm, Update
from ascend_xla_backend.kernel.frontend.pallas import PIN_SCRATCH


def viewed(array: ArrayLike, shape: Sequence[int], dtype: np.dtype) -> Array:
    """Returns the same bytes in another shape, and as another type of the same width."""
    array = jnp.reshape(array, shape)
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)


def launch(
    grid: Grid, buffers: int, arrays: Mapping[Node, ArrayLike], name: str
) -> dict[Node, Array]:
    """Runs one kernel on the stored `arrays`, and gives those that it adds."""
    nest = grid.loops.nest
    recurrence = nest.recurrence
    inputs = list(dict.fromkeys(grid.view(x.access, False) for x in nest.terms_of(LoadTerm)))
    outputs = [grid.view(store.access, True) for store in nest.stores]
    carries = [grid.view(x.access, True) for x in recurrence.initial] if recurrence else []
    in_memory = pl.BlockSpec(memory_space=pl.ANY)
    updated = {n: x.target for n, x in enumerate(nest.stores) if isinstance(x, Update)}
    operands = [viewed(arrays[x], outputs[n].shape, outputs[n].dtype) for n, x in updated.items()]
    operands += [viewed(arrays[x.node], x.shape, x.dtype) for x in inputs]

    def kernel(*refs: jax.Ref) -> None:
        refs = refs[len(updated) :]
        with jax.disable_jit(False):  # which would unroll the loops
            BodyEmitter(grid, dict(zip([*inputs, *outputs, *carries], refs, strict=True))).step()

    semantics: list[Literal["parallel"]] = ["parallel"] * len(grid.extents)
    results = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.node.dtype) for x in outputs],
        grid=grid.extents,
        in_specs=[in_memory] * len(updated) + [grid.block_spec(x, buffers) for x in inputs],
        out_specs=[
            in_memory if n in updated else grid.block_spec(x, buffers)
            for n, x in enumerate(outputs)
        ],
        input_output_aliases=dict(enumerate(updated)),
        scratch_shapes=[
            pltpu.VMEM(grid.block_shape(x), compute_dtype(x.node.dtype)) for x in carries
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=tuple(semantics)),
        metadata=PIN_SCRATCH,
        name=name,
    )(*operands)
    return {x.node: array for x, array in zip(outputs, results, strict=True)}
