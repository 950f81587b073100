"""A kernel's grid, and the block of each array that one step is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis
from ascend_xla_backend.graph.ir.nodes import CarryNode, Node
from ascend_xla_backend.graph.ir.terms import DotTerm, TensorAccess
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
    chip: Chip

    @cached_property
    def axes(self) -> tuple[LoopAxis, ...]:
        """The axes of the Pallas grid: the parallel ones that have more than one block."""
        parallel = self.loops.ordered(self.loops.nest.parallel)
        return tuple(axis for axis in parallel if self.sizes[axis] < axis.size)

    @cached_property
    def _counts(self) -> dict[LoopAxis, int]:
        return {axis: pl.cdiv(axis.size, self.sizes[axis]) for axis in self.axes}

    @cached_property
    def paired(self) -> LoopAxis | None:
        """The axis whose blocks go in pairs that skip alike, so that two can share a cube.

        That is needed if a mask makes steps uneven along it, and no other axis can pair them.
        """
        axis = self.loops.uneven[0] if self.loops.uneven else None
        even = [x for x, count in self._counts.items() if count % 2 == 0]
        is_busy = prod(self._counts.values()) > self.chip.groups
        is_needed = is_busy and even == [axis] and self.loops.nest.terms_of(DotTerm)
        return axis if is_needed and axis in self.loops.regular else None

    @property
    def extents(self) -> tuple[int, ...]:
        """The Pallas grid. If an axis is paired, a last one of 2 tells a pair's blocks apart."""
        extents = [count // 2 if x == self.paired else count for x, count in self._counts.items()]
        return (*extents, 2) if self.paired else tuple(extents)

    def position(self, axis: LoopAxis, step: Sequence[Array]) -> Array:
        """Returns the number of the block of an axis that a step of the Pallas grid takes."""
        own = step[self.axes.index(axis)]
        return self.pair(step) * 2 + step[-1] if axis == self.paired else own

    def pair(self, step: Sequence[Array]) -> Array:
        """Returns a step's pair. They are dealt from the last, to and fro, to even out the work."""
        assert self.paired
        own = step[self.axes.index(self.paired)]
        count = self._counts[self.paired] // 2
        groups = self.chip.groups
        first = own - lax.rem(own, groups)
        mirrored = first + lax.min(first + groups, count) - 1 - own
        return count - 1 - lax.select(lax.rem(first, 2 * groups) == 0, own, mirrored)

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
                step = self.position(x.strides[0][0], steps)
                return step * size + x.offset if x.offset % size else step + x.offset // size

            return tuple(place(x, size) if x else 0 for x, size in pairs)

        shape = [pl.Element(size) if x and x.offset % size else size for x, size in pairs]
        return pl.BlockSpec(shape, index_map, pipeline_mode=pl.Buffered(buffers))
