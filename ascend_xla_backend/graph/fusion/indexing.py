"""Writes a node as a term, by pushing its index down through the graph to what is stored."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any

import numpy as np
from jax import lax

from ascend_xla_backend.graph.ir import affine
from ascend_xla_backend.graph.ir.affine import Affine, Axis, Index, axes_of, ravel
from ascend_xla_backend.graph.ir.builder import FLOAT32, NARROW, Elementwise, conversion
from ascend_xla_backend.graph.ir.nodes import COSTLY, Dimension, Node, Scan
from ascend_xla_backend.graph.ir.terms import (
    Access,
    Nest,
    Recurrence,
    Store,
    Term,
    TermKind,
    distinct,
    peak_of,
    without_casts,
)

MAX_DEPTH = 100  # of nodes in one kernel, which bounds its code and Python's stack
# How many times over one kernel may compute a node, as at the shifts of a convolution.
MAX_REPEATS = {**dict.fromkeys(COSTLY, 1.5), "map": 16, "concatenate": 16}

_DIVIDE = Elementwise("div", lax.div)

Table = dict[Any, Any]  # makes equal terms one object


@dataclass
class Cut(Exception):
    """This node must be stored by a kernel of its own."""

    node: Node


@dataclass
class _Split(Exception):
    """A loop over `whole` must be loops over `parts`, to pass through a reshape of `source`."""

    whole: Dimension
    parts: list[Dimension]
    source: Node


class _Irregular(Exception):
    """An index that a reshape has made of several axes meets something that needs just one."""


def nest_of(root: Node, stored: Collection[Node], table: Table) -> Nest:
    """A kernel that computes `root` from `stored` nodes, as yet with every axis parallel."""
    splits: dict[Dimension, list[Dimension]] = {}
    blamed = root
    while True:
        try:
            return _Indexer(stored, splits, table).nest(root)
        except _Split as split:
            splits[split.whole], blamed = split.parts, split.source
        except _Irregular:
            raise Cut(blamed) from None


class _Indexer:
    def __init__(
        self, stored: Collection[Node], splits: dict[Dimension, list[Dimension]], table: Table
    ) -> None:
        self._stored, self._splits, self._table = stored, splits, table
        self._terms: dict[tuple[Node, Index], Term] = {}
        self._computed: Counter[Node] = Counter()  # elements
        self._depth = 0
        self._scan: Scan | None = None
        self._time: tuple[Axis, ...] = ()
        self._carries: dict[Node, Access] = {}

    def nest(self, root: Node) -> Nest:
        index = self._fresh(root.dimensions, ())
        store, recurrence = Store(_whole(root, index), self._compute(root, index)), None
        if scan := self._scan:
            initial, updates, pending = [], [], list(self._carries)
            for state in pending:  # an update may read carries that nothing else has
                access, index = self._carries[state], self._fresh(state.dimensions, self._time)
                initial.append(Store(access, self._at(scan.initial[state.attribute], index)))
                updates.append(Store(access, self._at(scan.updates[state.attribute], index)))
                pending += [x for x in self._carries if x not in pending]
            recurrence = Recurrence(scan, self._time[0], tuple(initial), tuple(updates))
        return Nest((store,), recurrence, axes_of(store.access.index))

    def _fresh(self, dimensions: Sequence[Dimension], taken: Sequence[Axis]) -> Index:
        """An index over all of `dimensions`, by the first axes of theirs that are not in use."""
        index: list[Affine] = []
        for dimension in (x.root for x in dimensions):
            used = (*taken, *self._time, *axes_of(index))
            if dimension.size == 1:
                index.append(Affine())
            elif parts := self._splits.get(dimension):
                index.append(ravel(self._fresh(parts, used), [x.size for x in parts]))
            else:
                axes = (Axis(dimension, ordinal) for ordinal in count())
                index.append(Affine.of(next(axis for axis in axes if axis not in used)))
        return tuple(index)

    def _term(
        self,
        kind: TermKind,
        node: Node,
        operands: Sequence[Term] = (),
        attribute: Any = None,
        axes: Sequence[Axis] = (),
        bound: Sequence[Axis] = (),
        dtype: np.dtype | None = None,
    ) -> Term:
        """`axes` are those that it has beside its operands'."""
        free = distinct([a for x in operands for a in x.axes if a not in bound], axes)
        dtype = node.dtype if dtype is None else dtype
        fields = kind, tuple(operands), free, tuple(bound), dtype
        label = attribute.tobytes() if kind == "constant" else attribute
        key = *fields, label, node if kind in COSTLY else None
        term: Term = self._table.setdefault(key, Term(*fields, attribute, node))
        return term

    def _at(self, node: Node, index: Index) -> Term:
        index = tuple(
            x if size > 1 else Affine() for x, size in zip(index, node.shape, strict=True)
        )
        if self._is_stored(node):
            return self._load(node, node, index)
        if (node, index) not in self._terms:
            self._computed[node] += min(node.size, prod(axis.size for axis in axes_of(index)))
            is_repeated = self._computed[node] > MAX_REPEATS.get(node.kind, np.inf) * node.size
            if not node.scan and (is_repeated or self._depth >= MAX_DEPTH):
                raise Cut(node)
            self._depth += 1
            self._terms[node, index] = self._compute(node, index)
            self._depth -= 1
        return self._terms[node, index]

    def _is_stored(self, node: Node) -> bool:
        return node.kind == "input" or node in self._stored

    def _load(self, node: Node, view: Node, index: Index) -> Term:
        if not (separated := affine.separate(index, view.shape)):
            raise _Irregular
        index, shape = separated
        return self._term("load", node, (), Access(node, shape, index), axes_of(index))

    def _compute(self, node: Node, index: Index) -> Term:
        term: Term = getattr(self, f"_{node.kind}")(node, index)
        return term

    # One rule for each kind of node.

    def _constant(self, node: Node, index: Index) -> Term:
        return self._term("constant", node, (), node.attribute)

    def _iota(self, node: Node, index: Index) -> Term:
        position = index[node.attribute]
        return self._term("position", node, (), position, axes_of([position]))

    def _map(self, node: Node, index: Index) -> Term:
        operands = [self._at(x, index if x.shape else ()) for x in node.operands]
        return self._term("map", node, operands, node.attribute)

    def _arrange(self, node: Node, index: Index) -> Term:
        return self._at(node.operands[0], tuple(index[place] for place in node.attribute))

    def _slice(self, node: Node, index: Index) -> Term:
        pairs = zip(index, node.attribute, strict=True)
        return self._at(node.operands[0], tuple(x.moved(*step) for x, step in pairs))

    def _reshape(self, node: Node, index: Index) -> Term:
        [x] = node.operands
        if self._is_stored(x):
            return self._load(x, node, index)
        inner = [Affine()] * len(x.shape)
        for old, new in affine.reshape_groups(x.shape, node.shape):
            flat = ravel([index[d] for d in new], [node.shape[d] for d in new])
            if not (parts := affine.unravel(flat, [x.shape[d] for d in old])):
                if axis := flat.plain_axis(prod(x.shape[d] for d in old)):
                    raise _Split(axis.dimension, [x.dimensions[d] for d in old], x)
                raise Cut(x)
            for d, part in zip(old, parts, strict=True):
                inner[d] = part
        try:
            return self._at(x, tuple(inner))
        except _Irregular:
            if max(map(len, (x.strides for x in inner)), default=0) < 2:
                raise
            raise Cut(x) from None

    def _concatenate(self, node: Node, index: Index) -> Term:
        d, start, parts, ranges = node.attribute, 0, [], []
        position = index[d]
        if len(position.strides) > 1:
            raise _Irregular
        axis, stride = position.strides[0] if position.strides else (None, 1)
        for x in node.operands:
            low, high = (-((position.offset - n) // stride) for n in (start, start + x.shape[d]))
            if filled := range(max(low, 0), min(high, axis.size if axis else 1)):
                parts.append(self._at(x, (*index[:d], position.moved(-start), *index[d + 1 :])))
                ranges.append(filled)
            start += x.shape[d]
        if not parts:  # only an enclosing choice, which never takes this way, can ask for that
            return self._term("constant", node, (), np.zeros((), node.dtype))
        if axis is None or len(parts) == 1:
            return parts[0]
        return self._term("choose", node, parts, (axis, tuple(ranges)), [axis])

    def _reduce(self, node: Node, index: Index) -> Term:
        [x], (name, reduced) = node.operands, node.attribute
        summed = self._fresh([x.dimensions[d] for d in reduced], axes_of(index))
        value = self._at(x, _merged(x, dict(zip(reduced, summed, strict=True)), list(index)))
        return self._term("reduce", node, [value], name, bound=axes_of(summed))

    def _dot(self, node: Node, index: Index) -> Term:
        contracted, batches = node.attribute
        dimensions = [node.operands[0].dimensions[d] for d in contracted[0]]
        summed, rest = self._fresh(dimensions, axes_of(index)), list(index[len(batches[0]) :])
        factors = []
        for x, own, batch in zip(node.operands, contracted, batches, strict=True):
            known = dict(zip((*own, *batch), (*summed, *index), strict=False))
            factors.append(self._at(x, _merged(x, known, rest)))
        return self._product(node, factors, axes_of(summed))

    def _product(self, node: Node, factors: list[Term], bound: tuple[Axis, ...]) -> Term:
        narrow = [
            x.operands[0] if x.is_map("convert") and x.dtype == FLOAT32 else x for x in factors
        ]
        if narrow[0].dtype == narrow[1].dtype in NARROW and all(x.kind == "load" for x in narrow):
            factors = narrow  # exact, since the cube sums in float32
        for number, x in enumerate(factors):
            # A softmax's divisor comes out of the sum, so that one pass can find both.
            if (quotient := without_casts(x)).is_map("div"):
                weights, total = quotient.operands
                if peak_of(weights, bound) and not set(bound) & set(total.axes):
                    cast = self._term("map", x.node, [weights], conversion(x.dtype), dtype=x.dtype)
                    factors[number] = weights if weights.dtype == x.dtype else cast
                    product = self._term("dot", node, factors, bound=bound, dtype=FLOAT32)
                    total = self._term("map", node, [total], conversion(FLOAT32), dtype=FLOAT32)
                    return self._term("map", node, [product, total], _DIVIDE)
        return self._term("dot", node, factors, bound=bound)

    def _along(self, node: Node, index: Index) -> Term:
        [x], (function, d) = node.operands, node.attribute
        if len(index[d].strides) > 1:
            raise _Irregular
        axis = index[d].plain_axis(node.shape[d])
        if node.shape[d] > 1 and not axis:
            raise Cut(node)
        source = axis if x.shape == node.shape else Axis(x.dimensions[d].root, -1)
        if source is None or source.size == 1:
            source = Axis(Dimension(1))
        value = self._at(x, (*index[:d], Affine.of(source), *index[d + 1 :]))
        return self._term(
            "along", node, [value], (function, axis), [axis] if axis else [], [source]
        )

    def _state(self, node: Node, index: Index, is_final: bool = False) -> Term:
        own = self._fresh(node.dimensions, ())
        access = self._carries.setdefault(node, _whole(node, own))
        parts: list[Affine] = []
        for position, each in zip(index, own, strict=True):
            part = affine.unravel(position, [axis.size for axis in axes_of([each])])
            if part is None or any(len(x.strides) > 1 for x in part):
                raise _Irregular
            parts += part
        access = Access(node, access.shape, tuple(parts) or access.index)
        axes = axes_of(index) + (() if is_final else self._time)
        return self._term("state", node, (), access, axes)

    def _element(self, node: Node, index: Index) -> Term:
        return self._at(node.operands[0], (Affine.of(self._time[0]), *index))

    def _stacked(self, node: Node, index: Index) -> Term:
        if len(index[0].strides) > 1:
            raise _Irregular
        self._enter(node, index[0].plain_axis(node.shape[0]))
        return self._at(node.operands[0], index[1:])

    def _final(self, node: Node, index: Index) -> Term:
        time = Axis(node.attribute.time.root)
        self._enter(node, Axis(time.dimension, -2) if time in axes_of(index) else time)
        try:
            return self._state(node.operands[0], index, is_final=True)
        except _Irregular:
            raise Cut(node) from None

    def _enter(self, node: Node, time: Axis | None) -> None:
        """A kernel runs one scan, once."""
        if not time or (self._scan and (self._scan, self._time) != (node.attribute, (time,))):
            raise Cut(node)
        self._scan, self._time = node.attribute, (time,)


def _whole(node: Node, index: Index) -> Access:
    """For an index that covers the node once, in order."""
    axes = axes_of(index)
    return Access(
        node, tuple(x.size for x in axes) or (1,), (*map(Affine.of, axes),) or (Affine(),)
    )


def _merged(node: Node, known: dict[int, Affine], rest: list[Affine]) -> Index:
    """The other dimensions take their turns from `rest`, which they use up."""
    return tuple(known[d] if d in known else rest.pop(0) for d in range(len(node.shape)))
