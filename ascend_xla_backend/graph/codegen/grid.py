"""A kernel's grid, and the block of each array that one step is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.experimental import pallas as pl

from ascend_xla_backend.graph.ir.affine import Affine, Axis
from ascend_xla_backend.graph.ir.nodes import Node
from ascend_xla_backend.graph.ir.terms import Access
from ascend_xla_backend.graph.tiling.loops import Loops


@dataclass(frozen=True)
class View:
    """One of a kernel's refs. `moves` has the index of each dimension that the grid cuts."""

    node: Node
    shape: tuple[int, ...]
    moves: tuple[Affine | None, ...]


@dataclass(frozen=True)
class Grid:
    loops: Loops
    sizes: Mapping[Axis, int]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        parallel = self.loops.ordered(self.loops.nest.parallel)
        return tuple(axis for axis in parallel if self.sizes[axis] < axis.size)

    def view(self, access: Access, is_store: bool) -> View:
        """Along an axis that is not regular, a step has all of an input, and finds its own part."""
        is_own = is_store or access.node.kind == "state"
        cut = [axis for axis in self.axes if is_own or axis in self.loops.regular]
        moves = (x if x.strides and x.strides[0][0] in cut else None for x in access.index)
        return View(access.node, access.shape, tuple(moves))

    def block_shape(self, view: View) -> tuple[int, ...]:
        pairs = zip(view.moves, view.shape, strict=True)
        return tuple(self.sizes[x.strides[0][0]] if x else whole for x, whole in pairs)

    def block_spec(self, view: View, buffers: int) -> pl.BlockSpec:
        """A block that starts at no multiple of its size is placed by elements."""
        pairs = list(zip(view.moves, self.block_shape(view), strict=True))

        def index_map(*steps: Any) -> tuple[Any, ...]:
            def place(x: Affine, size: int) -> Any:
                step = steps[self.axes.index(x.strides[0][0])]
                return step * size + x.offset if x.offset % size else step + x.offset // size

            return tuple(place(x, size) if x else 0 for x, size in pairs)

        shape = [pl.Element(size) if x and x.offset % size else size for x, size in pairs]
        return pl.BlockSpec(shape, index_map, pipeline_mode=pl.Buffered(buffers))
