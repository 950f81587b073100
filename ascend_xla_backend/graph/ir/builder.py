"""Builds the graph's nodes, and joins the dimensions that each one lines up."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ascend_xla_backend.graph.ir.affine import reshape_groups
from ascend_xla_backend.graph.ir.nodes import (
    Addressing,
    AlongNode,
    ArrangeNode,
    AxisFunction,
    BitcastNode,
    ConcatenateNode,
    ConstantNode,
    Dimension,
    DotNode,
    DotNumbers,
    Elementwise,
    GatherNode,
    IotaNode,
    LookupNode,
    MapNode,
    Node,
    ReduceNode,
    ReshapeNode,
    Scan,
    ScatterNode,
    SliceNode,
)
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.jaxprs import Operation

FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(jnp.bfloat16)
NARROW = (BFLOAT16, np.dtype(np.float16))

COPY = Elementwise("copy", lambda x: x)

_NodeFields = tuple[tuple[Node, ...], tuple[Dimension, ...], np.dtype, Operation, Scan | None]


def conversion(dtype: np.dtype) -> Elementwise:
    return Elementwise("convert", lambda x: x.astype(dtype))


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type in which values of `dtype` are computed.

    The chip has no bfloat16 arithmetic, and rounding after each step would only cost time.
    """
    return FLOAT32 if dtype == BFLOAT16 else dtype


def new_dimensions(shape: Sequence[int]) -> list[Dimension]:
    return [Dimension(int(size)) for size in shape]


@dataclass(frozen=True)
class NodeBuilder:
    """Builds the nodes of one operation, folding what it can."""

    operation: Operation

    def fields(
        self, operands: Sequence[Node], dimensions: Sequence[Dimension], dtype: np.dtype
    ) -> _NodeFields:
        """Returns the fields that every kind of node starts with."""
        scan = next((x.scan for x in operands if x.scan), None)
        return tuple(operands), tuple(dimensions), np.dtype(dtype), self.operation, scan

    def constant(self, value: ArrayLike, dtype: np.dtype, shape: Sequence[int] = ()) -> Node:
        scalar = np.asarray(value).astype(dtype)
        return ConstantNode(*self.fields([], new_dimensions(shape), dtype), scalar)

    def iota(self, shape: Sequence[int], dtype: np.dtype, axis: int) -> Node:
        return IotaNode(*self.fields([], new_dimensions(shape), dtype), axis)

    def map(self, function: Elementwise, operands: Sequence[Node], dtype: np.dtype) -> Node:
        dimensions = new_dimensions(np.broadcast_shapes(*(x.shape for x in operands)))
        for x in operands:
            for own, theirs in zip(dimensions, x.dimensions, strict=False):
                theirs.join(own)
        return MapNode(*self.fields(operands, dimensions, dtype), function)

    def convert(self, x: Node, dtype: np.dtype) -> Node:
        if x.dtype == dtype:
            return x
        if isinstance(x, ConstantNode):
            return self.constant(x.value, dtype, x.shape)
        return self.map(conversion(dtype), [x], dtype)

    def bitcast(self, x: Node, dtype: np.dtype) -> Node:
        source = x.dtype
        if source == dtype:
            return x
        if isinstance(x, ConstantNode):
            return self.constant(x.value.view(dtype), dtype, x.shape)
        if isinstance(x, BitcastNode):
            return self.bitcast(x.operands[0], dtype)
        function = Elementwise(
            "bitcast", lambda x: lax.bitcast_convert_type(x.astype(source), dtype)
        )
        return BitcastNode(*self.fields([x], x.dimensions, dtype), function)

    def arrange(self, x: Node, shape: Sequence[int], places: Sequence[int]) -> Node:
        if isinstance(x, ConstantNode):
            return self.constant(x.value, x.dtype, shape)
        dimensions = new_dimensions(shape)
        for theirs, place in zip(x.dimensions, places, strict=True):
            theirs.join(dimensions[place])
        return ArrangeNode(*self.fields([x], dimensions, x.dtype), tuple(map(int, places)))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        if isinstance(x, ConstantNode):
            return self.constant(x.value, x.dtype, shape)
        if isinstance(x, ReshapeNode):
            [x] = x.operands
        dimensions = new_dimensions(shape)
        for old, new in reshape_groups(x.shape, shape):
            x.dimensions[old[0]].join(dimensions[new[0]])
        return ReshapeNode(*self.fields([x], dimensions, x.dtype))

    def slice(
        self, x: Node, shape: Sequence[int], starts: Sequence[int], strides: Sequence[int] | None
    ) -> Node:
        dimensions = _dimensions_like(x, shape)
        steps = tuple(zip(map(int, starts), map(int, strides or [1] * len(shape)), strict=True))
        return SliceNode(*self.fields([x], dimensions, x.dtype), steps)

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [x for x in parts if x.size]
        if len(parts) == 1:
            return parts[0]
        dimensions = list(parts[0].dimensions)
        dimensions[axis] = Dimension(sum(x.shape[axis] for x in parts))
        for x in parts:
            for own, theirs in zip(dimensions, x.dimensions, strict=True):
                own.join(theirs)
        return ConcatenateNode(*self.fields(parts, dimensions, parts[0].dtype), int(axis))

    def reduce(self, reducer: str, x: Node, axes: Sequence[int]) -> Node:
        """Reduces 16-bit values in float32, which they stay if the result has to be stored."""
        if prod(x.shape[axis] for axis in axes) == 1:
            return self.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])
        kept = [dimension for axis, dimension in enumerate(x.dimensions) if axis not in axes]
        dtype = FLOAT32 if x.dtype in NARROW else x.dtype
        return ReduceNode(*self.fields([x], kept, dtype), reducer, tuple(map(int, axes)))

    def dot(self, a: Node, b: Node, numbers: DotNumbers, dtype: np.dtype) -> Node:
        (a_summed, b_summed), (a_batch, b_batch) = numbers
        a_paired = (*a_summed, *a_batch)
        b_paired = (*b_summed, *b_batch)
        for left, right in zip(a_paired, b_paired, strict=True):
            a.dimensions[left].join(b.dimensions[right])
        dimensions = [a.dimensions[axis] for axis in a_batch]
        for x, paired in ((a, a_paired), (b, b_paired)):
            dimensions += (each for axis, each in enumerate(x.dimensions) if axis not in paired)
        return DotNode(*self.fields([a, b], dimensions, dtype), numbers)

    def along(
        self, function: AxisFunction, operands: Sequence[Node], axis: int, result: Shaped
    ) -> Node:
        _line_up(operands)
        dimensions = _dimensions_like(operands[0], result.shape)
        fields = self.fields(operands, dimensions, result.dtype)
        return AlongNode(*fields, function, axis % len(dimensions))

    def gather(self, x: Node, starts: Sequence[Node], addressing: Addressing) -> Node:
        _line_up(starts)
        dimensions = starts[0].dimensions
        for theirs, place in zip(x.dimensions, addressing.followed, strict=True):
            if place is not None:
                theirs.join(dimensions[place])
        return GatherNode(*self.fields([x, *starts], dimensions, x.dtype), addressing)

    def look_up(self, table: Node, position: Node, places: Sequence[int]) -> Node:
        for theirs, place in zip(table.dimensions, places, strict=False):
            theirs.join(position.dimensions[place])
        fields = self.fields([table, position], position.dimensions, table.dtype)
        return LookupNode(*fields, tuple(places))

    def scatter(
        self, operands: Sequence[Node], addressing: Addressing, reducer: str | None, is_unique: bool
    ) -> Node:
        x, *others = operands
        _line_up(others)
        fields = self.fields(operands, x.dimensions, x.dtype)
        return ScatterNode(*fields, addressing, reducer, is_unique)


def _line_up(nodes: Sequence[Node]) -> None:
    """Joins the dimensions of nodes of one shape."""
    for x in nodes[1:]:
        for own, theirs in zip(nodes[0].dimensions, x.dimensions, strict=True):
            own.join(theirs)


def _dimensions_like(x: Node, shape: Sequence[int]) -> list[Dimension]:
    """Returns dimensions of `shape`, each joined to that of `x` if it has the same size."""
    dimensions = new_dimensions(shape)
    for theirs, own in zip(x.dimensions, dimensions, strict=True):
        theirs.join(own)
    return dimensions
