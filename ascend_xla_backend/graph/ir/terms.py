"""What a kernel computes, in index notation: a term has a value at every point of its loop axes.

Transposes, broadcasts, slices and reshapes are gone: they have become the indices of loads.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np

from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis, MultiIndex, axes_of
from ascend_xla_backend.graph.ir.nodes import AxisFunction, Elementwise, Node, Scan


@dataclass(frozen=True)
class TensorAccess:
    """Elements of a stored node, which is viewed in `shape`, and as the type `bitcast` if any."""

    node: Node
    shape: tuple[int, ...]
    index: MultiIndex
    starts: tuple[tuple[int, "Term"], ...] = ()  # a dimension, and data to add to its index
    bitcast: np.dtype | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype if self.bitcast is None else self.bitcast

    @property
    def rows(self) -> tuple[LoopAxis, ...]:
        """The axes along which its address depends on data, so that each point is a transfer."""
        return distinct(*(start.axes for _, start in self.starts))


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An expression inside a loop nest."""

    operands: tuple["Term", ...]
    axes: tuple[LoopAxis, ...]  # the free axes, along which it varies
    bound: tuple[LoopAxis, ...]  # the axes of its operands that it consumes
    dtype: np.dtype
    node: Node  # what it was made from

    is_costly: ClassVar[bool] = False

    @property
    def key(self) -> tuple[Hashable, ...]:
        """What equal terms share, for hash-consing. A costly one equals only its own node's."""
        fields = vars(self) | {"node": self.node if self.is_costly else None}
        values = (x.tobytes() if isinstance(x, np.ndarray) else x for x in fields.values())
        return type(self).__name__, *values

    def is_map(self, *names: str) -> bool:
        """Whether it applies one of these elementwise functions."""
        return isinstance(self, MapTerm) and self.function.name in names


@dataclass(frozen=True, eq=False, repr=False)
class LoadTerm(Term):
    """Elements of an input, or of an earlier kernel's result. Its operands are their starts."""

    access: TensorAccess


@dataclass(frozen=True, eq=False, repr=False)
class CarryTerm(Term):
    """Elements of a scan's carry."""

    access: TensorAccess


@dataclass(frozen=True, eq=False, repr=False)
class ConstantTerm(Term):
    """One value."""

    value: np.ndarray  # of no dimensions


@dataclass(frozen=True, eq=False, repr=False)
class PositionTerm(Term):
    """The value of an index."""

    position: AffineIndex


@dataclass(frozen=True, eq=False, repr=False)
class MapTerm(Term):
    """An elementwise function of its operands."""

    function: Elementwise


@dataclass(frozen=True, eq=False, repr=False)
class ChooseTerm(Term):
    """A concatenation: each operand supplies one range of an axis."""

    axis: LoopAxis
    ranges: tuple[range, ...]


@dataclass(frozen=True, eq=False, repr=False)
class FoldTerm(Term):
    """A reduction or a matmul. It can be accumulated block by block along its bound axes."""

    reducer: str  # a key of REDUCERS

    is_costly = True


class ReduceTerm(FoldTerm):
    """A reduction of its operand."""


class DotTerm(FoldTerm):
    """The sum of the products of its two operands."""


@dataclass(frozen=True, eq=False, repr=False)
class AlongTerm(Term):
    """A function of the whole of its one bound axis."""

    function: AxisFunction
    result_axis: LoopAxis | None  # takes that axis's place, unless the result has one element

    is_costly = True


class LookupTerm(Term):
    """Elements of its first operand, at the second's positions in the whole of its bound axes."""


_Kind = TypeVar("_Kind", bound=Term)


@dataclass(frozen=True)
class Store:
    """An assignment of a term to the elements of a stored node."""

    access: TensorAccess
    value: Term

    @property
    def axes(self) -> tuple[LoopAxis, ...]:
        return axes_of(self.access.index)

    @property
    def terms(self) -> tuple[Term, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Update(Store):
    """A store to some elements of the array that held `target`, wherever `is_kept` is true."""

    target: Node
    over: tuple[LoopAxis, ...]  # the axes of the updates
    is_kept: Term
    reducer: str | None  # a key of REDUCERS, or None to overwrite
    is_atomic: bool  # whether several cores may add to one element

    @property
    def axes(self) -> tuple[LoopAxis, ...]:
        return self.over

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.value, self.is_kept, *(start for _, start in self.access.starts)

    @property
    def rows(self) -> tuple[LoopAxis, ...]:
        """The axes along which each point is a transfer."""
        window = set(axes_of(self.access.index)) - {*self.access.rows, *self.is_kept.axes}
        return tuple(axis for axis in self.over if axis not in window)


@dataclass(frozen=True)
class Recurrence:
    """A scan as a loop along `time`: the stores to its carries before it, and in each iteration."""

    scan: Scan
    time: LoopAxis
    initial: tuple[Store, ...]
    updates: tuple[Store, ...]


@dataclass(frozen=True)
class LoopNest:
    """What one kernel computes. Its `parallel` axes may be dealt out to the cores."""

    stores: tuple[Store, ...]
    recurrence: Recurrence | None
    parallel: tuple[LoopAxis, ...]
    guard: Term | None = None  # a step is skipped unless this holds at its first point

    @property
    def all_stores(self) -> tuple[Store, ...]:
        """Its stores, with those to a scan's carries."""
        loop = self.recurrence
        return self.stores + (loop.initial + loop.updates if loop else ())

    @cached_property
    def terms(self) -> list[Term]:
        stored = [term for store in self.all_stores for term in store.terms]
        return topological_order(stored + [self.guard] if self.guard else stored)

    @property
    def results(self) -> list[Node]:
        return [store.access.node for store in self.stores]

    @property
    def updates(self) -> list[Update]:
        return [store for store in self.stores if isinstance(store, Update)]

    @cached_property
    def sources(self) -> list[Node]:
        """The stored nodes that it reads, or changes in place."""
        loaded = (term.access.node for term in self.terms_of(LoadTerm))
        return list(dict.fromkeys([*loaded, *(update.target for update in self.updates)]))

    @cached_property
    def rows(self) -> list[tuple[LoopAxis, ...]]:
        """For each access by address, the axes along which each point is a transfer."""
        loads = (term.access.rows for term in self.terms_of(LoadTerm) if term.operands)
        return [*loads, *(update.rows for update in self.updates)]

    def terms_of(self, kind: type[_Kind]) -> list[_Kind]:
        return [term for term in self.terms if isinstance(term, kind)]


def topological_order(terms: Iterable[Term]) -> list[Term]:
    """Returns these terms and all that they are made from, each after its operands."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for operand in term.operands:
                visit(operand)
            found[term] = None

    for term in terms:
        visit(term)
    return list(found)


def distinct(*groups: Sequence[LoopAxis]) -> tuple[LoopAxis, ...]:
    """Returns each axis of these groups once, in order."""
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def without_casts(term: Term) -> Term:
    """Looks through conversions between floating-point types."""
    while term.is_map("convert", "copy"):
        [operand] = term.operands
        if term.dtype.kind in "iub" or operand.dtype.kind in "iub":
            break
        term = operand
    return term


def softmax_maximum(weights: Term, bound: Sequence[LoopAxis]) -> ReduceTerm | None:
    """Returns the maximum in exp(x - max(x)) over the one axis `bound`, if `weights` is that.

    A sum of such weights needs only one pass over x: the online softmax of Milakov and Gimelshein
    (arXiv:1805.02867).
    """
    weights = without_casts(weights)
    if not (weights.is_map("exp") and weights.operands[0].is_map("sub")):
        return None
    x, maximum = weights.operands[0].operands
    if maximum.is_map("copy"):
        [maximum] = maximum.operands
    if not isinstance(maximum, ReduceTerm) or maximum.reducer != "max":
        return None
    is_over_bound = len(bound) == 1 and maximum.bound == tuple(bound)
    return maximum if maximum.operands == (x,) and is_over_bound else None
