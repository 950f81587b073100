"""Makes loop axes, hash-consed terms, and the loads of stored nodes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

import numpy as np
from jax import lax

from ascend_xla_backend.graph.ir import affine
from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis, MultiIndex, axes_of, ravel
from ascend_xla_backend.graph.ir.nodes import (
    BitcastNode,
    ControlNode,
    Dimension,
    Elementwise,
    InputNode,
    Node,
    ReshapeNode,
)
from ascend_xla_backend.graph.ir.terms import (
    ConstantTerm,
    LoadTerm,
    LookupTerm,
    MapTerm,
    PositionTerm,
    TensorAccess,
    Term,
    distinct,
)

MAX_INTERLEAVED = 4  # the stride along a row up to which it is loaded whole, and then picked from
MAX_LOOKED_UP = 4096  # elements of such a row
DIVIDE = Elementwise("div", lax.div)
_REMAINDER = Elementwise("rem", lax.rem)
TermTable = dict[Hashable, Term]  # for hash-consing: it makes equal terms one object
Starts = Mapping[int, Term]  # data to add to the index of some dimensions
_TermFields = tuple[tuple[Term, ...], tuple[LoopAxis, ...], tuple[LoopAxis, ...], np.dtype, Node]


@dataclass
class MustMaterialise(Exception):
    """This node cannot be fused into its user, so a kernel of its own must store it."""

    node: Node


class Irregular(Exception):
    """An index that a reshape has made of several axes meets something that needs just one."""


class TermMaker(ABC):
    """The part of an indexer that makes indices, loads and terms."""

    def __init__(
        self,
        stored: Collection[Node],
        splits: dict[Dimension, list[Dimension]],
        table: TermTable,
        trivial: int,
    ) -> None:
        self._trivial = trivial
        self._stored = stored
        self._splits = splits
        self._table = table
        self._root: Node | None = None  # which is computed, even if it is stored
        self._rows: dict[int, LoopAxis] = {}  # along which rows of each length are loaded whole
        self._time: tuple[LoopAxis, ...] = ()  # the scan's axis, once there is a scan

    @abstractmethod
    def _at(self, node: Node, index: MultiIndex) -> Term:
        """Returns the term for an operand: a load if it is stored, and otherwise fused in."""

    def _new_index(
        self, dimensions: Sequence[Dimension], taken: Sequence[LoopAxis], is_whole: bool = False
    ) -> MultiIndex:
        """Returns an index over all of `dimensions`, by their first axes that are not in use.

        Axes that are never tiled, which `is_whole` asks for, have negative ordinals.
        """
        index: list[AffineIndex] = []
        for dimension in (x.root for x in dimensions):
            used = (*taken, *self._time, *axes_of(index))
            if dimension.size == 1:
                index.append(AffineIndex())
            elif parts := self._splits.get(dimension):
                inner = self._new_index(parts, used, is_whole)
                index.append(ravel(inner, [x.size for x in parts]))
            else:
                axes = (LoopAxis(dimension, n) for n in (count(-1, -1) if is_whole else count()))
                index.append(AffineIndex.of(next(axis for axis in axes if axis not in used)))
        return tuple(index)

    def _intern(self, term: Term) -> Term:
        return self._table.setdefault(term.key, term)

    def _map(
        self, node: Node, function: Elementwise, operands: Sequence[Term], dtype: np.dtype
    ) -> Term:
        return self._intern(MapTerm(*term_fields(node, operands, dtype=dtype), function))

    def _position(self, node: Node, position: AffineIndex) -> Term:
        fields = term_fields(node, axes=axes_of([position]), dtype=np.dtype(np.int32))
        return self._intern(PositionTerm(*fields, position))

    def _divided(self, node: Node, x: Term, divisor: int) -> tuple[Term, Term]:
        """Returns the quotient and the remainder of a position."""
        value = np.asarray(divisor, x.dtype)
        operands = [x, self._intern(ConstantTerm(*term_fields(node, dtype=x.dtype), value))]
        quotient, remainder = (self._map(node, f, operands, x.dtype) for f in (DIVIDE, _REMAINDER))
        return quotient, remainder

    def _storage(self, node: Node) -> Node | None:
        """Returns the stored node of which this one is a view, if there is one."""
        while not (isinstance(node, InputNode | ControlNode) or node in self._stored):
            if not isinstance(node, ReshapeNode | BitcastNode):
                return None
            [node] = node.operands
        return node

    def _load(self, node: Node, view: Node, index: MultiIndex) -> Term:
        access = access_to(node, view, index, {})
        if self._trivial and (row := _strided_row(access)):
            return self._deinterleave(view, access, *row)
        fields = term_fields(node, axes=axes_of(access.index), dtype=view.dtype)
        return self._intern(LoadTerm(*fields, access))

    def _deinterleave(
        self, view: Node, access: TensorAccess, kept: int, position: AffineIndex
    ) -> Term:
        """Loads all but the `kept` dimensions as one row, and looks up some of its elements."""
        node = access.node
        length = prod(access.shape[kept:])
        row = self._rows.setdefault(length, LoopAxis(Dimension(length), -1))
        index = (*access.index[:kept], AffineIndex.of(row))
        access = replace(access, shape=(*access.shape[:kept], length), index=index)
        load = LoadTerm(*term_fields(node, axes=axes_of(index), dtype=access.dtype), access)
        operands = [self._intern(load), self._position(node, position)]
        return self._intern(LookupTerm(*term_fields(view, operands, bound=[row])))


def term_fields(
    node: Node,
    operands: Sequence[Term] = (),
    *,
    axes: Sequence[LoopAxis] = (),
    bound: Sequence[LoopAxis] = (),
    dtype: np.dtype | None = None,
) -> _TermFields:
    """Returns the fields that every term starts with. `axes` are those beside its operands'."""
    free = distinct([axis for x in operands for axis in x.axes if axis not in bound], axes)
    return tuple(operands), free, tuple(bound), node.dtype if dtype is None else dtype, node


def access_to(node: Node, view: Node, index: MultiIndex, starts: Starts) -> TensorAccess:
    """Returns the access to a stored node for an index into a view of it."""
    positions: list[AffineIndex] = []
    shape: list[int] = []
    moved = []
    for d, (position, size) in enumerate(zip(index, view.shape, strict=True)):
        separated = affine.separate((position,), (size,))
        if not separated or (d in starts and len(position.strides) > 1):
            raise Irregular
        if d in starts:
            moved.append((len(shape), starts[d]))
        positions += separated[0]
        shape += separated[1]
    bitcast = None if view.dtype == node.dtype else view.dtype
    index = tuple(positions) or (AffineIndex(),)
    return TensorAccess(node, tuple(shape) or (1,), index, tuple(moved), bitcast)


def _strided_row(access: TensorAccess) -> tuple[int, AffineIndex] | None:
    """Returns where a row's dimensions begin, and the index in it, if that takes short strides."""
    moving = [d for d, position in enumerate(access.index) if position.strides]
    if not moving:
        return None
    kept = moving[-1]
    position = ravel(access.index[kept:], access.shape[kept:])
    [(axis, stride)] = position.strides
    length = prod(access.shape[kept:])
    last = position.offset + (axis.size - 1) * stride
    is_inside = position.offset >= 0 and last < length  # as a part of a concatenation may not be
    is_short = 1 < stride <= MAX_INTERLEAVED < axis.size and length <= MAX_LOOKED_UP
    return (kept, position) if is_inside and is_short else None
