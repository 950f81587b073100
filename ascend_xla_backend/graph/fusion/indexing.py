"""Fuses a node with its producers, by pushing its index down the graph as far as what is stored."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from jax import lax

from ascend_xla_backend.graph.fusion.addressing import AddressIndexer
from ascend_xla_backend.graph.fusion.term_maker import (
    DIVIDE,
    MAX_INTERLEAVED,
    MAX_LOOKED_UP,
    Irregular,
    MustMaterialise,
    TermTable,
    term_fields,
)
from ascend_xla_backend.graph.ir import affine
from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis, MultiIndex, axes_of, ravel
from ascend_xla_backend.graph.ir.builder import FLOAT32, NARROW, NodeBuilder, conversion
from ascend_xla_backend.graph.ir.nodes import (
    AlongNode,
    ArrangeNode,
    CarryNode,
    ConcatenateNode,
    ConstantNode,
    Dimension,
    DotNode,
    ElementNode,
    Elementwise,
    FinalNode,
    GatherNode,
    IotaNode,
    LookupNode,
    MapNode,
    Node,
    PrefixNode,
    ReduceNode,
    ReshapeNode,
    Scan,
    ScanResultNode,
    ScatterNode,
    SliceNode,
    StackedNode,
    without_views,
)
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    CarryTerm,
    ChooseTerm,
    ConstantTerm,
    DotTerm,
    LoadTerm,
    LookupTerm,
    LoopNest,
    PositionTerm,
    Recurrence,
    ReduceTerm,
    Store,
    TensorAccess,
    Term,
    softmax_maximum,
    without_casts,
)
from ascend_xla_backend.program.dtypes import ceil_div

MAX_DEPTH = 100  # of nodes in one kernel, which bounds its code and Python's stack
# How many times over one kernel may compute a node, as at the shifts of a convolution.
MAX_REPEATS: dict[type[Node], float] = {
    ReduceNode: 1.5,
    DotNode: 1.5,
    AlongNode: 1.5,
    MapNode: 16,
    ConcatenateNode: 16,
}

TRIVIAL_REPEATS = 3

_SELECT = Elementwise("select_n", lax.select_n)


@dataclass
class _Split(Exception):
    """A loop over `whole` must be loops over `parts`, to pass through a reshape of `source`."""

    whole: Dimension
    parts: list[Dimension]
    source: Node


def is_trivial(node: Node, elements: int) -> bool:
    """Whether a node is vector work on at most so many elements, which costs less than a launch."""
    is_slow = isinstance(node, DotNode) or node.operation.name in ("sort", "top_k")
    return not is_slow and all(x.size <= elements for x in node.operands)


def nest_of(root: Node, stored: Collection[Node], table: TermTable, trivial: int) -> LoopNest:
    """Returns the loop nest that computes `root` from `stored` nodes, as yet all parallel.

    Work on no more than `trivial` elements is repeated, if that saves a kernel.
    """
    splits: dict[Dimension, list[Dimension]] = {}
    blamed = root
    while True:
        try:
            return _Indexer(stored, splits, table, trivial).nest(root)
        except _Split as split:
            splits[split.whole] = split.parts
            blamed = split.source
        except Irregular:
            raise MustMaterialise(blamed) from None


class _Indexer(AddressIndexer):
    """Computes the term for a node at an index, with one rule for each kind of node."""

    def __init__(
        self,
        stored: Collection[Node],
        splits: dict[Dimension, list[Dimension]],
        table: TermTable,
        trivial: int,
    ) -> None:
        super().__init__(stored, splits, table, trivial)
        self._terms: dict[tuple[Node, MultiIndex], Term] = {}
        self._computed: Counter[Node] = Counter()  # elements
        self._depth = 0
        self._scan: Scan | None = None
        self._carries: dict[CarryNode, TensorAccess] = {}

    def nest(self, root: Node) -> LoopNest:
        self._root = root
        if isinstance(root, ScatterNode):
            return self._scatter(root)
        view = self._as_rows(root)
        index = self._new_index(view.dimensions, ())
        if isinstance(root, PrefixNode):
            value, guard = (self._at(x, index) for x in root.operands)
            if self._scan:
                raise MustMaterialise(root.operands[0])
            return LoopNest((Store(_whole(root, index), value),), None, axes_of(index), guard)
        store = Store(_whole(root, index), self._compute(view, index))
        recurrence = self._recurrence(self._scan) if self._scan else None
        return LoopNest((store,), recurrence, axes_of(store.access.index))

    def _as_rows(self, root: Node) -> Node:
        """Merges a short last dimension that a stack or a transpose made, which is a poor row."""
        x = root
        while isinstance(x, MapNode) and len(x.operands) == 1:
            [x] = x.operands
        last = list(range(len(root.shape)))[-2:]
        if not (isinstance(x, ArrangeNode | ConcatenateNode) and self._is_interleaving(root, last)):
            return root
        return NodeBuilder(root.operation).reshape(root, (*root.shape[:-2], prod(root.shape[-2:])))

    def _recurrence(self, scan: Scan) -> Recurrence:
        initial = []
        updates = []
        pending = list(self._carries)
        for carry in pending:  # which grows, since an update may read a carry that nothing else has
            access = self._carries[carry]
            index = self._new_index(carry.dimensions, self._time)
            initial.append(Store(access, self._at(scan.initial[carry.number], index)))
            updates.append(Store(access, self._at(scan.updates[carry.number], index)))
            pending += [x for x in self._carries if x not in pending]
        return Recurrence(scan, self._time[0], tuple(initial), tuple(updates))

    def _at(self, node: Node, index: MultiIndex) -> Term:
        """Returns the term for an operand: a load if it is stored, and otherwise fused in."""
        pairs = zip(index, node.shape, strict=True)
        index = tuple(position if size > 1 else AffineIndex() for position, size in pairs)
        if node is not self._root and (stored := self._storage(node)):
            return self._load(stored, node, index)
        if isinstance(node, ScatterNode):
            raise MustMaterialise(node)
        if (node, index) not in self._terms:
            self._computed[node] += min(node.size, prod(axis.size for axis in axes_of(index)))
            most = MAX_REPEATS.get(type(node), np.inf)
            most = max(most, TRIVIAL_REPEATS) if is_trivial(node, self._trivial) else most
            is_repeated = self._computed[node] > most * node.size
            if not node.scan and (is_repeated or self._depth >= MAX_DEPTH):
                raise MustMaterialise(node)
            self._depth += 1
            self._terms[node, index] = self._compute(node, index)
            self._depth -= 1
        return self._terms[node, index]

    def _compute(self, node: Node, index: MultiIndex) -> Term:
        match node:
            case ConstantNode():
                return self._intern(ConstantTerm(*term_fields(node), node.value))
            case IotaNode():
                position = index[node.axis]
                return self._intern(
                    PositionTerm(*term_fields(node, axes=axes_of([position])), position)
                )
            case MapNode():
                operands = [self._at(x, index if x.shape else ()) for x in node.operands]
                return self._map(node, node.function, operands, node.dtype)
            case ArrangeNode():
                return self._at(node.operands[0], tuple(index[place] for place in node.places))
            case SliceNode():
                pairs = zip(index, node.steps, strict=True)
                return self._at(node.operands[0], tuple(x.moved(*step) for x, step in pairs))
            case ReshapeNode():
                return self._reshape(node, index)
            case ConcatenateNode():
                return self._concatenate(node, index)
            case ReduceNode():
                return self._reduce(node, index)
            case DotNode():
                return self._dot(node, index)
            case AlongNode():
                return self._along(node, index)
            case GatherNode():
                return self._gather(node, index)
            case LookupNode():
                return self._look_up(node, index)
            case CarryNode():
                return self._carry(node, index, self._time)
            case ElementNode():
                return self._at(node.operands[0], (AffineIndex.of(self._time[0]), *index))
            case StackedNode():
                return self._stacked(node, index)
            case FinalNode():
                return self._final(node, index)
        raise AssertionError(f"a {type(node).__name__} is never computed")

    def _reshape(self, node: ReshapeNode, index: MultiIndex) -> Term:
        [x] = node.operands
        if x is not self._root and (stored := self._storage(x)):
            return self._load(stored, node, index)
        inner = [AffineIndex()] * len(x.shape)
        for old, new in affine.reshape_groups(x.shape, node.shape):
            flat = ravel([index[d] for d in new], [node.shape[d] for d in new])
            parts = affine.unravel(flat, [x.shape[d] for d in old])
            if not parts:
                if axis := flat.plain_axis(prod(x.shape[d] for d in old)):
                    if self._is_interleaving(x, old):
                        return self._interleave(node, inner, old, axis)
                    raise _Split(axis.dimension, [x.dimensions[d] for d in old], x)
                raise MustMaterialise(x)
            for d, part in zip(old, parts, strict=True):
                inner[d] = part
        try:
            return self._at(x, tuple(inner))
        except Irregular:
            if all(len(position.strides) < 2 for position in inner):  # another reshape is to blame
                raise
            raise MustMaterialise(x) from None

    def _is_interleaving(self, x: Node, merged: Sequence[int]) -> bool:
        """Whether a reshape merges a short last dimension, which would make a poor row."""
        is_last = len(merged) == 2 and prod(x.shape[merged[1] + 1 :]) == 1
        if not (is_last and self._trivial):
            return False
        length, members = (x.shape[d] for d in merged)
        return 1 < members <= MAX_INTERLEAVED < length and length * members <= MAX_LOOKED_UP

    def _interleave(
        self, node: ReshapeNode, index: Sequence[AffineIndex], merged: Sequence[int], axis: LoopAxis
    ) -> Term:
        """Computes each member of such a dimension as a row, and looks the elements up in those."""
        [x] = node.operands
        outer, inner = merged
        [whole] = self._new_index([x.dimensions[outer]], axes_of(index), is_whole=True)
        position = self._position(node, AffineIndex.of(axis))
        place, member = self._divided(node, position, x.shape[inner])
        cases = []
        for number in range(x.shape[inner]):
            own = _with(_with(tuple(index), outer, whole), inner, AffineIndex((), number))
            fields = term_fields(node, [self._at(x, own), place], bound=axes_of([whole]))
            cases.append(self._intern(LookupTerm(*fields)))
        return self._map(node, _SELECT, [member, *cases], node.dtype)

    def _concatenate(self, node: ConcatenateNode, index: MultiIndex) -> Term:
        position = index[node.axis]
        if len(position.strides) > 1:
            raise Irregular
        axis, stride = position.strides[0] if position.strides else (None, 1)
        parts = []
        ranges = []
        start = 0
        for x in node.operands:
            end = start + x.shape[node.axis]
            low = max(ceil_div(start - position.offset, stride), 0)
            high = min(ceil_div(end - position.offset, stride), axis.size if axis else 1)
            if low < high:
                parts.append(self._at(x, _with(index, node.axis, position.moved(-start))))
                ranges.append(range(low, high))
            start = end
        if not parts:  # only an enclosing choice, which never takes this way, can ask for that
            return self._intern(ConstantTerm(*term_fields(node), np.zeros((), node.dtype)))
        if axis is None or len(parts) == 1:
            return parts[0]
        return self._intern(ChooseTerm(*term_fields(node, parts, axes=[axis]), axis, tuple(ranges)))

    def _reduce(self, node: ReduceNode, index: MultiIndex) -> Term:
        [x] = node.operands
        reduced = self._new_index([x.dimensions[d] for d in node.axes], axes_of(index))
        value = self._at(x, _merged(x, dict(zip(node.axes, reduced, strict=True)), list(index)))
        return self._intern(
            ReduceTerm(*term_fields(node, [value], bound=axes_of(reduced)), node.reducer)
        )

    def _dot(self, node: DotNode, index: MultiIndex) -> Term:
        contracted, batches = node.numbers
        dimensions = [node.operands[0].dimensions[d] for d in contracted[0]]
        summed = self._new_index(dimensions, axes_of(index))
        free = list(index[len(batches[0]) :])
        factors = []
        for x, own, batch in zip(node.operands, contracted, batches, strict=True):
            known = dict(zip((*own, *batch), (*summed, *index), strict=False))
            factors.append(self._at(x, _merged(x, known, free)))
        return self._product(node, factors, axes_of(summed))

    def _product(self, node: DotNode, factors: list[Term], bound: tuple[LoopAxis, ...]) -> Term:
        def dot(dtype: np.dtype) -> Term:
            return self._intern(
                DotTerm(*term_fields(node, factors, bound=bound, dtype=dtype), "sum")
            )

        narrow = [
            x.operands[0] if x.is_map("convert") and x.dtype == FLOAT32 else x for x in factors
        ]
        are_loads = all(isinstance(x, LoadTerm) for x in narrow)
        if are_loads and narrow[0].dtype == narrow[1].dtype in NARROW:
            factors = narrow  # exact, since the cube sums in float32
        for number, x in enumerate(factors):
            # A softmax's divisor comes out of the sum, so that one pass can find both.
            quotient = without_casts(x)
            if not quotient.is_map("div"):
                continue
            weights, total = quotient.operands
            if softmax_maximum(weights, bound) and not set(bound) & set(total.axes):
                cast = self._map(x.node, conversion(x.dtype), [weights], x.dtype)
                factors[number] = weights if weights.dtype == x.dtype else cast
                product = dot(FLOAT32)
                total = self._map(node, conversion(FLOAT32), [total], FLOAT32)
                return self._map(node, DIVIDE, [product, total], node.dtype)
        return dot(node.dtype)

    def _along(self, node: AlongNode, index: MultiIndex) -> Term:
        x = node.operands[0]
        position = index[node.axis]
        size = node.shape[node.axis]
        if len(position.strides) > 1:
            raise Irregular
        axis = position.plain_axis(size)
        if size > 1 and not axis:
            if not is_trivial(node, self._trivial):
                raise MustMaterialise(node)
            return self._part_of(node, index)
        if x.shape != node.shape:
            [position] = self._new_index([x.dimensions[node.axis]], axes_of(index), is_whole=True)
        source, *others = axes_of([position]) or [LoopAxis(Dimension(1))]
        if others:
            raise MustMaterialise(without_views(x))
        inner = _with(index, node.axis, AffineIndex.of(source))
        values = [self._at(operand, inner) for operand in node.operands]
        fields = term_fields(node, values, axes=[axis] if axis else [], bound=[source])
        return self._intern(AlongTerm(*fields, node.function, axis))

    def _part_of(self, node: AlongNode, index: MultiIndex) -> Term:
        """Computes the whole of a node's axis, and looks up the part that is wanted."""
        position = index[node.axis]
        [whole] = self._new_index([node.dimensions[node.axis]], axes_of(index), is_whole=True)
        entries = self._along(node, _with(index, node.axis, whole))
        operands = [entries, self._position(node, position)]
        return self._intern(LookupTerm(*term_fields(node, operands, bound=axes_of([whole]))))

    def _carry(self, node: CarryNode, index: MultiIndex, time: tuple[LoopAxis, ...]) -> Term:
        """Reads a carry. `time` is empty after the loop, where the carry no longer varies."""
        own = self._new_index(node.dimensions, ())
        whole = self._carries.setdefault(node, _whole(node, own))
        parts: list[AffineIndex] = []
        for position, each in zip(index, own, strict=True):
            part = affine.unravel(position, [axis.size for axis in axes_of([each])])
            if part is None or any(len(x.strides) > 1 for x in part):
                raise Irregular
            parts += part
        access = TensorAccess(node, whole.shape, tuple(parts) or whole.index)
        return self._intern(CarryTerm(*term_fields(node, axes=axes_of(index) + time), access))

    def _stacked(self, node: StackedNode, index: MultiIndex) -> Term:
        if len(index[0].strides) > 1:
            raise Irregular
        self._enter_scan(node, index[0].plain_axis(node.shape[0]))
        return self._at(node.operands[0], index[1:])

    def _final(self, node: FinalNode, index: MultiIndex) -> Term:
        [carry] = node.operands
        assert isinstance(carry, CarryNode)
        time = LoopAxis(node.loop.time.root)
        self._enter_scan(node, LoopAxis(time.dimension, -2) if time in axes_of(index) else time)
        try:
            return self._carry(carry, index, ())
        except Irregular:
            raise MustMaterialise(node) from None

    def _enter_scan(self, node: ScanResultNode, time: LoopAxis | None) -> None:
        """Makes a scan the kernel's own. A kernel runs one scan, once."""
        if not time or (self._scan and (self._scan, self._time) != (node.loop, (time,))):
            raise MustMaterialise(node)
        self._scan = node.loop
        self._time = (time,)


def _with(index: MultiIndex, dimension: int, position: AffineIndex) -> MultiIndex:
    return (*index[:dimension], position, *index[dimension + 1 :])


def _whole(node: Node, index: MultiIndex) -> TensorAccess:
    """Returns the access for an index that covers the node once, in order."""
    axes = axes_of(index)
    if not axes:
        return TensorAccess(node, (1,), (AffineIndex(),))
    return TensorAccess(node, tuple(x.size for x in axes), tuple(map(AffineIndex.of, axes)))


def _merged(node: Node, known: dict[int, AffineIndex], rest: list[AffineIndex]) -> MultiIndex:
    """Completes an index. Each dimension that is not `known` pops its position from `rest`."""
    return tuple(known[d] if d in known else rest.pop(0) for d in range(len(node.shape)))
