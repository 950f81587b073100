"""A function as a graph of a few kinds of operation on whole tensors."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np

from ascend_xla_backend.jaxprs import Operation

Kind = Literal[
    "input",  # attribute: its place among the graph's inputs
    "constant",  # attribute: a NumPy scalar
    "iota",  # attribute: the dimension that it counts along
    "map",  # elementwise; attribute: a function of blocks
    "arrange",  # transposes and broadcasts; attribute: where each of the operand's dimensions goes
    "reshape",
    "slice",  # attribute: (start, stride) for each dimension
    "concatenate",  # attribute: the dimension
    "reduce",  # attribute: (a name in COMBINATIONS, dimensions)
    "dot",  # attribute: dot_general's dimension numbers
    "along",  # needs all of one dimension at once; attribute: (function(block, axis), dimension)
    "state",  # a scan's carry as a turn begins; attribute: its number
    "element",  # a turn's slice of the operand
    "stacked",  # the operand from every turn; attribute: the Scan
    "final",  # the operand, a state, after the last turn; attribute: the Scan
]
COSTLY: tuple[Kind, ...] = ("reduce", "dot", "along")


@dataclass(eq=False)
class Dimension:
    """Dimensions that an operation lines up are joined, so that they get the same loop."""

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
    operation: Operation
    time: Dimension
    reverse: bool
    initial: list["Node"]
    states: list["Node"] = field(default_factory=list)
    updates: list["Node"] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    kind: Kind
    operands: tuple["Node", ...]
    dimensions: tuple[Dimension, ...]
    dtype: np.dtype
    attribute: Any
    operation: Operation
    scan: Scan | None = None  # if it differs from turn to turn of one

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.dimensions)

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Graph:
    """`captured` are the closed-over arrays, which follow the arguments among the inputs."""

    outputs: tuple[Node, ...]
    captured: tuple[Any, ...]
    kept: frozenset[Node]  # results that must be stored, since their users would serialise them
    results: dict[str, list[Node]]  # of each operation outside a scan, by its path
