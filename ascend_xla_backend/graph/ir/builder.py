"""Makes the graph's nodes, and joins the dimensions that each lines up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.graph.ir.affine import reshape_groups
from ascend_xla_backend.graph.ir.nodes import Dimension, Kind, Node
from ascend_xla_backend.jaxprs import Operation

FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
NARROW = (BFLOAT16, np.dtype(np.float16))


@dataclass(frozen=True)
class Elementwise:
    """A function of blocks, which later stages know by its name."""

    name: str
    function: Callable[..., Any]


COPY = Elementwise("copy", lambda x: x)


def conversion(dtype: np.dtype) -> Elementwise:
    return Elementwise("convert", lambda x: x.astype(dtype))


def working(dtype: np.dtype) -> np.dtype:
    """The chip has no bfloat16 arithmetic, and rounding after each step would only cost time."""
    return FLOAT32 if dtype == BFLOAT16 else dtype


def fresh(shape: Sequence[int]) -> list[Dimension]:
    return [Dimension(int(size)) for size in shape]


@dataclass(frozen=True)
class Maker:
    """Makes the nodes of one operation."""

    operation: Operation

    def node(
        self,
        kind: Kind,
        operands: Sequence[Node],
        dimensions: Sequence[Dimension],
        dtype: Any,
        attribute: Any = None,
    ) -> Node:
        scan = next((x.scan for x in operands if x.scan), None)
        fields = tuple(operands), tuple(dimensions), np.dtype(dtype), attribute
        return Node(kind, *fields, self.operation, scan)

    def constant(self, value: Any, dtype: Any, shape: Sequence[int] = ()) -> Node:
        return self.node("constant", [], fresh(shape), dtype, np.asarray(value).astype(dtype))

    def map(self, function: Elementwise, operands: Sequence[Node], dtype: Any) -> Node:
        dimensions = fresh(np.broadcast_shapes(*(x.shape for x in operands)))
        for x in operands:
            for own, theirs in zip(dimensions, x.dimensions, strict=False):
                theirs.join(own)
        return self.node("map", operands, dimensions, dtype, function)

    def convert(self, x: Node, dtype: Any) -> Node:
        if x.dtype == dtype:
            return x
        if x.kind == "constant":
            return self.constant(x.attribute, dtype, x.shape)
        return self.map(conversion(dtype), [x], dtype)

    def arrange(self, x: Node, shape: Sequence[int], places: Sequence[int]) -> Node:
        if x.kind == "constant":
            return self.constant(x.attribute, x.dtype, shape)
        dimensions = fresh(shape)
        for theirs, place in zip(x.dimensions, places, strict=True):
            theirs.join(dimensions[place])
        return self.node("arrange", [x], dimensions, x.dtype, tuple(map(int, places)))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        if x.kind == "constant":
            return self.constant(x.attribute, x.dtype, shape)
        x, dimensions = x.operands[0] if x.kind == "reshape" else x, fresh(shape)
        for old, new in reshape_groups(x.shape, shape):
            x.dimensions[old[0]].join(dimensions[new[0]])
        return self.node("reshape", [x], dimensions, x.dtype)

    def slice(
        self, x: Node, shape: Sequence[int], starts: Sequence[int], strides: Sequence[int] | None
    ) -> Node:
        dimensions = fresh(shape)
        for theirs, own in zip(x.dimensions, dimensions, strict=True):
            theirs.join(own)
        steps = tuple(zip(map(int, starts), map(int, strides or [1] * len(shape)), strict=True))
        return self.node("slice", [x], dimensions, x.dtype, steps)

    def concatenate(self, parts: Sequence[Node], dimension: int) -> Node:
        if len(parts := [x for x in parts if x.size]) == 1:
            return parts[0]
        dimensions = list(parts[0].dimensions)
        dimensions[dimension] = Dimension(sum(x.shape[dimension] for x in parts))
        for x in parts:
            for own, theirs in zip(dimensions, x.dimensions, strict=True):
                own.join(theirs)
        return self.node("concatenate", parts, dimensions, parts[0].dtype, int(dimension))

    def reduce(self, name: str, x: Node, axes: Sequence[int]) -> Node:
        """16-bit values are reduced in float32, and stay so if the result has to be stored."""
        if prod(x.shape[axis] for axis in axes) == 1:
            return self.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])
        kept = [each for axis, each in enumerate(x.dimensions) if axis not in axes]
        dtype = FLOAT32 if x.dtype in NARROW else x.dtype
        return self.node("reduce", [x], kept, dtype, (name, tuple(map(int, axes))))

    def dot(self, a: Node, b: Node, numbers: Any, dtype: Any) -> Node:
        (a_summed, b_summed), (a_batch, b_batch) = numbers
        for left, right in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
            a.dimensions[left].join(b.dimensions[right])
        dimensions = [a.dimensions[d] for d in a_batch]
        for x, used in ((a, (*a_summed, *a_batch)), (b, (*b_summed, *b_batch))):
            dimensions += (each for d, each in enumerate(x.dimensions) if d not in used)
        return self.node("dot", [a, b], dimensions, dtype, numbers)

    def along(self, function: Callable[..., Any], x: Node, axis: int, aval: Any) -> Node:
        dimensions = fresh(aval.shape)
        for theirs, own in zip(x.dimensions, dimensions, strict=True):
            theirs.join(own)
        dtype = x.dtype if aval.dtype in NARROW else aval.dtype
        return self.node("along", [x], dimensions, dtype, (function, axis % len(dimensions)))
