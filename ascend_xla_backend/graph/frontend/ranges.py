"""Bounds integer values, and drops the work that those bounds make needless.

`jax.numpy` wraps each negative index, clamps or masks each that is too large, and mends the sign of
each quotient. Most indices come from an iota, a sort or a count, and need none of that.
"""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.graph.ir.builder import NodeBuilder
from ascend_xla_backend.graph.ir.nodes import (
    ArrangeNode,
    ConcatenateNode,
    ConstantNode,
    GatherNode,
    IotaNode,
    LookupNode,
    MapNode,
    Node,
    ReduceNode,
    ReshapeNode,
    SliceNode,
)
from ascend_xla_backend.kernel.frontend.ranges import Range

_MOVES = ArrangeNode | ReshapeNode | SliceNode | GatherNode | LookupNode


class Ranges:
    """The least and the greatest value of each node of integers or booleans."""

    def __init__(self) -> None:
        self._known: dict[Node, Range] = {}
        self._permutations: set[Node] = set()

    def declare_reordering(self, node: Node, source: Node) -> None:
        """Records that a node has the elements of `source`, as the result of a sort has."""
        if _is_whole(node):
            self._known[node] = self.of(source)
            self._permutations.update([node] if self.is_permutation(source) else ())

    def is_permutation(self, node: Node) -> bool:
        """Whether a node is an iota, perhaps reshaped or sorted, so no two elements are equal."""
        if isinstance(node, ArrangeNode | ReshapeNode) and node not in self._permutations:
            return node.operands[0].size == node.size and self.is_permutation(node.operands[0])
        is_iota = isinstance(node, IotaNode) and node.size == node.shape[node.axis]
        return is_iota or node in self._permutations

    def declare_positions(self, node: Node, size: int) -> None:
        """Records that a node's values are positions along an axis of that size."""
        self._known[node] = Range(0, size - 1)

    def of(self, node: Node) -> Range:
        if node not in self._known:
            whole = _of_type(node.dtype)
            found = self._derive(node) or whole
            self._known[node] = found if _is_within(found, whole) else whole
        return self._known[node]

    def simplified(self, builder: NodeBuilder, node: Node) -> Node:
        """Returns a node that equals a new one, and that takes less work if it can."""
        if not isinstance(node, MapNode):
            return self._noted(node)
        if _is_whole(node) and (found := self.of(node)).least == found.most:
            return builder.constant(found.least, node.dtype, node.shape)
        same = self._equal_operand(node)
        return same if same and (same.shape, same.dtype) == (node.shape, node.dtype) else node

    def _noted(self, node: Node) -> Node:
        if _is_whole(node):
            self.of(node)  # now, so that no later search goes deep
        return node

    def _equal_operand(self, node: MapNode) -> Node | None:
        name = node.function.name
        if name == "select_n" and isinstance(which := node.operands[0], ConstantNode):
            return node.operands[1 + int(which.value)]
        if not all(map(_is_whole, node.operands)):
            return None
        ranges = list(map(self.of, node.operands))
        if name == "clamp":
            low, x, high = ranges
            return node.operands[1] if _is_within(x, Range(low.most, high.least)) else None
        if node.dtype == np.bool_:
            name = {"and": "min", "or": "max"}.get(name, name)
        if len(ranges) != 2:
            return None
        for number in range(2):
            own, other = ranges[number], ranges[1 - number]
            is_same = {
                "max": own.least >= other.most,
                "min": own.most <= other.least,
                "add": other == (0, 0),
                "mul": other == (1, 1),
            }
            if is_same.get(name):
                return node.operands[number]
        return None

    def _derive(self, node: Node) -> Range | None:
        if isinstance(node, ConstantNode):
            return Range(int(node.value), int(node.value))
        if isinstance(node, IotaNode):
            return Range(0, node.shape[node.axis] - 1)
        if isinstance(node, _MOVES):
            return self.of(node.operands[0])
        if not all(map(_is_whole, node.operands)):
            return None
        ranges = list(map(self.of, node.operands))
        match node:
            case ConcatenateNode():
                return _hull(ranges)
            case ReduceNode() if node.reducer != "prod":
                count = prod(node.operands[0].shape[axis] for axis in node.axes)
                scale = count if node.reducer == "sum" else 1
                is_bitwise = node.reducer in ("and", "or") and node.dtype != np.bool_
                return None if is_bitwise else Range(*(end * scale for end in ranges[0]))
            case MapNode() if self._mends_a_positive_quotient(node):
                return Range(0, 0)
            case MapNode():
                return _of_map(node.function.name, ranges, node.dtype == np.bool_)
        return None

    def _mends_a_positive_quotient(self, node: MapNode) -> bool:
        """Whether it is the test in `x // n` for a negative `x`, where that cannot be."""
        if not (_is_map(node, "and") and all(_is_map(x, "ne") for x in node.operands)):
            return False
        (sign, one), (remainder, zero) = (x.operands for x in node.operands)
        if not (_is_map(sign, "sign") and _is_map(remainder, "rem") and _is_whole(sign)):
            return False
        [x] = sign.operands
        is_that_test = x is remainder.operands[0] and self.of(one) == (1, 1)
        return is_that_test and self.of(zero) == (0, 0) and self.of(x).least >= 0


def _is_map(node: Node, name: str) -> bool:
    return isinstance(node, MapNode) and node.function.name == name


def _is_whole(node: Node) -> bool:
    return node.dtype == np.bool_ or bool(jnp.issubdtype(node.dtype, jnp.integer))


def _of_type(dtype: np.dtype) -> Range:
    return Range(0, 1) if dtype == np.bool_ else Range(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _is_within(inner: Range, outer: Range) -> bool:
    return outer.least <= inner.least and inner.most <= outer.most


def _hull(ranges: Sequence[Range]) -> Range:
    return Range(min(x.least for x in ranges), max(x.most for x in ranges))


def _of_map(name: str, ranges: Sequence[Range], is_boolean: bool) -> Range | None:
    if is_boolean:
        name = {"and": "min", "or": "max"}.get(name, name)
    match name, ranges:
        case "convert" | "copy", [a] if not is_boolean:
            return a
        case "not", [a] if is_boolean:
            return Range(1 - a.most, 1 - a.least)
        case "neg", [a]:
            return Range(-a.most, -a.least)
        case "select_n", [_, *cases]:
            return _hull(cases)
        case "clamp", [low, a, high]:
            return Range(*(min(max(x, y), z) for x, y, z in zip(a, low, high, strict=True)))
        case "max" | "min", [a, b]:
            return Range(*map(max if name == "max" else min, a, b))
        case "add", [a, b]:
            return Range(a.least + b.least, a.most + b.most)
        case "sub", [a, b]:
            return Range(a.least - b.most, a.most - b.least)
        case "mul", [a, b]:
            return _hull([Range(x * y, x * y) for x in a for y in b])
        case "div", [a, b] if a.least >= 0 and b.least > 0:
            return Range(a.least // b.most, a.most // b.least)
        case "rem", [a, b] if b.least > 0:
            return Range(0 if a.least >= 0 else 1 - b.most, b.most - 1)
        case "and", [a, b] if max(a.least, b.least) >= 0:
            return Range(0, min(x.most for x in ranges if x.least >= 0))
        case ("lt", [a, b]) | ("gt", [b, a]):
            return Range(a.most < b.least, a.least < b.most)
        case ("le", [a, b]) | ("ge", [b, a]):
            return Range(a.most <= b.least, a.least <= b.most)
        case "eq" | "ne", [a, b]:
            must = a.least == a.most == b.least == b.most
            may = a.least <= b.most and b.least <= a.most
            return Range(must, may) if name == "eq" else Range(not may, not must)
    return None
