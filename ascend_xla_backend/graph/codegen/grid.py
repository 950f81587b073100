"""A kernel's grid, and the block of each array that one step is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis
from ascend_xla_backend.graph.ir.nodes import CarryNode, Node
from ascend_xla_backend.graph.ir.terms import TensorAccess
from ascend_xla_backend.graph.tiling.loops import Loops


@dataclass(frozen=True)
class RefView:
    """One of a kernel's refs. `moves` has the index of each dimension that the grid cuts."""

    node: Node
    shape: tuple[int, ...]
    dtype: np.dtype
    moves: tuple[AffineIndex | None, ...]


@dataclass(frozen=True)
class Grid:
    """A kernel's loops with a block size for each axis."""

    loops: Loops
    sizes: Mapping[LoopAxis, int]

    @cached_property
    def axes(self) -> tuple[LoopAxis, ...]:
        """The axes of the Pallas grid: the parallel ones that have more than one block."""
        parallel = self.loops.ordered(self.loops.nest.parallel)
        return tuple(axis for axis in parallel if self.sizes[axis] < axis.size)

    def view(self, access: TensorAccess, is_store: bool) -> RefView:
        """Returns the ref through which the kernel makes an access.

        Along an axis that is not regular, a step has all of an input, and finds its own part.
        """
        is_own = is_store or isinstance(access.node, CarryNode)
        cut = [axis for axis in self.axes if is_own or axis in self.loops.regular]
        if is_store and access.starts:
            cut = []
        moves = (x if x.strides and x.strides[0][0] in cut else None for x in access.index)
        return RefView(access.node, access.shape, access.dtype, tuple(moves))

    def block_shape(self, view: RefView) -> tuple[int, ...]:
        pairs = zip(view.moves, view.shape, strict=True)
        return tuple(self.sizes[x.strides[0][0]] if x else whole for x, whole in pairs)

    def block_spec(self, view: RefView, buffers: int) -> pl.BlockSpec:
        """Returns a ref's BlockSpec. A block at no multiple of its size is placed by elements."""
        pairs = list(zip(view.moves, self.block_shape(view), strict=True))

        def index_map(*steps: Array) -> tuple[Array | int, ...]:
            def place(x: AffineIndex, size: int) -> Array:
                step = steps[self.axes.index(x.strides[0][0])]
                return step * size + x.offset if x.offset % size else step + x.offset // size

            return tuple(place(x, size) if x else 0 for x, size in pairs)

        shape = [pl.Element(size) if x and x.offset % size else size for x, size in pairs]
        return pl.BlockSpec(shape, index_map, pipeline_mode=pl.Buffered(buffers))
