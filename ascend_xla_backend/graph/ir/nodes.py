"""The graph: a function as a few kinds of operation on whole tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import ClassVar, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.jax_types import JaxprLike
from ascend_xla_backend.jaxprs import Operation

# As for `lax.dot_general`: both operands' contracted dimensions, then their batch dimensions.
DotNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


@dataclass(frozen=True)
class Elementwise:
    """An elementwise function of blocks. Later stages recognise it by its name."""

    name: str
    function: Callable[..., Array]


class AxisFunction(Protocol):
    """A function that needs the whole of one axis at once, as a cumulative sum does."""

    def __call__(self, *arrays: Array, axis: int) -> Array: ...


Body = Callable[
    [Sequence[Array]], list[Array]
]  # launches the kernels of a loop's or a branch's body


@dataclass(frozen=True)
class Addressing:
    """Where slices lie in an array. Along each dimension, that is a start plus a position."""

    picked: tuple[int, ...]  # the dimensions whose starts depend on data. The others start at 0
    followed: tuple[int | None, ...]  # for each, the slices' dimension that gives the position


@dataclass(eq=False)
class Dimension:
    """A dimension of a tensor, as a member of a union-find set.

    Dimensions that an operation lines up are joined, so that they get the same loop.
    """

    size: int
    _parent: "Dimension | None" = None

    @property
    def root(self) -> "Dimension":
        root = self
        while root._parent:
            root = root._parent
        return root

    def join(self, other: "Dimension") -> None:
        if self.size == other.size and self.root is not other.root:
            other.root._parent = self.root


@dataclass(eq=False)
class Scan:
    """A `lax.scan` that is kept as a loop. The three lists have an entry for each carry."""

    operation: Operation
    time: Dimension
    reverse: bool
    initial: list["Node"]
    carries: list["Node"] = field(default_factory=list)
    updates: list["Node"] = field(default_factory=list)


@dataclass(eq=False)
class Control:
    """A loop or a branch between kernels. Its operands and its results are stored."""

    operation: Operation
    operands: tuple["Node", ...]
    bodies: Sequence[JaxprLike]
    run: Callable[[Sequence[Body], Sequence[Array]], list[Array]]
    results: list["Node"] = field(default_factory=list)

    @property
    def sources(self) -> list["Node"]:
        return [without_views(x) for x in self.operands if x.size]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor, and the operation that makes it from its operands."""

    operands: tuple["Node", ...]
    dimensions: tuple[Dimension, ...]
    dtype: np.dtype
    operation: Operation  # of the user's function
    scan: Scan | None  # the one from whose iterations it takes a different value, if any

    is_costly: ClassVar[bool] = False  # whether fusion should avoid computing it twice

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(dimension.size for dimension in self.dimensions)

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class InputNode(Node):
    """An argument of the function, or an array that it closes over."""

    number: int


@dataclass(frozen=True, eq=False, repr=False)
class ControlNode(Node):
    """A result of a loop or a branch between kernels."""

    control: Control


@dataclass(frozen=True, eq=False, repr=False)
class ConstantNode(Node):
    """A tensor that is filled with one value."""

    value: np.ndarray  # of no dimensions


@dataclass(frozen=True, eq=False, repr=False)
class IotaNode(Node):
    """Each element's position along one axis."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class MapNode(Node):
    """An elementwise function of its operands."""

    function: Elementwise


@dataclass(frozen=True, eq=False, repr=False)
class ArrangeNode(Node):
    """A transpose, a broadcast, or both."""

    places: tuple[int, ...]  # where each of the operand's dimensions goes


class ReshapeNode(Node):
    """The operand's elements, in order, in another shape."""


class BitcastNode(MapNode):
    """The operand's bits as another type of the same width."""


@dataclass(frozen=True, eq=False, repr=False)
class SliceNode(Node):
    """A strided slice with constant bounds."""

    steps: tuple[tuple[int, int], ...]  # the start and the stride along each dimension


@dataclass(frozen=True, eq=False, repr=False)
class ConcatenateNode(Node):
    """Its operands, joined along one axis."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class ReduceNode(Node):
    """A reduction over some axes."""

    reducer: str  # a key of REDUCERS
    axes: tuple[int, ...]

    is_costly = True


@dataclass(frozen=True, eq=False, repr=False)
class DotNode(Node):
    """A `dot_general` that runs on the cube."""

    numbers: DotNumbers

    is_costly = True


@dataclass(frozen=True, eq=False, repr=False)
class AlongNode(Node):
    """A function that is applied along the whole of one axis."""

    function: AxisFunction
    axis: int

    is_costly = True


@dataclass(frozen=True, eq=False, repr=False)
class GatherNode(Node):
    """Slices of the first operand. The others are their starts, and have this node's shape."""

    addressing: Addressing


@dataclass(frozen=True, eq=False, repr=False)
class LookupNode(Node):
    """Elements of the first operand, at the positions along its last axis that the second gives."""

    places: tuple[int, ...]  # where each of the table's other dimensions goes


@dataclass(frozen=True, eq=False, repr=False)
class ScatterNode(Node):
    """The first operand, with slices changed in place.

    The others have one shape: the updates, whether each is kept, and their starts.
    """

    addressing: Addressing
    reducer: str | None  # a key of REDUCERS, or None to overwrite
    is_unique: bool  # whether no element is updated twice


class PrefixNode(Node):
    """The first operand, stored only where the second holds, which it does up to some point."""


@dataclass(frozen=True, eq=False, repr=False)
class CarryNode(Node):
    """One of a scan's carries, as an iteration begins."""

    number: int


class ElementNode(Node):
    """The slice of the operand that one iteration of a scan takes."""


@dataclass(frozen=True, eq=False, repr=False)
class ScanResultNode(Node):
    """A result of a scan, seen from outside it."""

    loop: Scan


class StackedNode(ScanResultNode):
    """The operand's value in every iteration."""


class FinalNode(ScanResultNode):
    """The operand, which is a carry, after the last iteration."""


def without_views(node: Node) -> Node:
    """Returns what must be stored for a node: an array takes any shape and type for free."""
    while isinstance(node, ReshapeNode | BitcastNode):
        [node] = node.operands
    return node


@dataclass(frozen=True)
class Graph:
    """A whole function."""

    outputs: tuple[Node, ...]
    captured: tuple[ArrayLike, ...]  # closed-over arrays, which follow the arguments as inputs
    kept: frozenset[Node]  # results that must be stored, since their users would serialise them
    results: dict[str, list[Node]]  # of each operation outside a scan, by its path
