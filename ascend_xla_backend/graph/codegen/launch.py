"""Makes the pallas_call for a loop nest and its block sizes."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import ArrayLike

from ascend_xla_backend.graph.codegen.body import BodyEmitter
from ascend_xla_backend.graph.codegen.grid import Grid
from ascend_xla_backend.graph.ir.builder import compute_dtype
from ascend_xla_backend.graph.ir.nodes import Node
from ascend_xla_backend.graph.ir.terms import LoadTerm
from ascend_xla_backend.kernel.frontend.pallas import PIN_SCRATCH


def launch(
    grid: Grid, buffers: int, arrays: Mapping[Node, ArrayLike], name: str
) -> dict[Node, Array]:
    """Runs one kernel on the stored `arrays`, and gives those that it adds."""
    nest = grid.loops.nest
    recurrence = nest.recurrence
    inputs = list(dict.fromkeys(grid.view(x.access, False) for x in nest.terms_of(LoadTerm)))
    outputs = [grid.view(store.access, True) for store in nest.stores]
    carries = [grid.view(x.access, True) for x in recurrence.initial] if recurrence else []

    def kernel(*refs: jax.Ref) -> None:
        with jax.disable_jit(False):  # which would unroll the loops
            BodyEmitter(grid, dict(zip([*inputs, *outputs, *carries], refs, strict=True))).step()

    semantics: list[Literal["parallel"]] = ["parallel"] * len(grid.axes)
    results = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.node.dtype) for x in outputs],
        grid=tuple(pl.cdiv(axis.size, grid.sizes[axis]) for axis in grid.axes),
        in_specs=[grid.block_spec(x, buffers) for x in inputs],
        out_specs=[grid.block_spec(x, buffers) for x in outputs],
        scratch_shapes=[
            pltpu.VMEM(grid.block_shape(x), compute_dtype(x.node.dtype)) for x in carries
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=tuple(semantics)),
        metadata=PIN_SCRATCH,
        name=name,
    )(*(jnp.reshape(arrays[x.node], x.shape) for x in inputs))
    return {x.node: array for x, array in zip(outputs, results, strict=True)}
