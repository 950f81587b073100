"""Fuses gathers, look-ups and scatters, whose indices depend on data."""

from functools import partial

from ascend_xla_backend.graph.fusion.term_maker import (
    MustMaterialise,
    Starts,
    TermMaker,
    access_to,
    term_fields,
)
from ascend_xla_backend.graph.ir import affine
from ascend_xla_backend.graph.ir.affine import AffineIndex, MultiIndex, axes_of, ravel
from ascend_xla_backend.graph.ir.nodes import (
    Addressing,
    ArrangeNode,
    ConstantNode,
    GatherNode,
    LookupNode,
    MapNode,
    Node,
    ReshapeNode,
    ScatterNode,
    SliceNode,
    without_views,
)
from ascend_xla_backend.graph.ir.terms import (
    LoadTerm,
    LookupTerm,
    LoopNest,
    Term,
    Update,
    topological_order,
)
from ascend_xla_backend.kernel.frontend.blocks import dtype_name
from ascend_xla_backend.kernel.frontend.refs import ATOMIC_ADD_TYPES

SMALL = 2**16  # elements that one core handles in about the time of a launch
MAX_PUSHED = 6  # nodes that are computed only where a gather reads them


class _Unaddressable(Exception):
    """An index that depends on data meets something that has no address."""


class AddressIndexer(TermMaker):
    """The part of an indexer that has the rules for indexing by data."""

    def _look_up(self, node: LookupNode, index: MultiIndex) -> Term:
        table, position = node.operands
        searched = self._new_index(table.dimensions[-1:], axes_of(index), is_whole=True)
        entries = self._at(table, (*(index[place] for place in node.places), *searched))
        operands = [entries, self._at(position, index)]
        return self._intern(LookupTerm(*term_fields(node, operands, bound=axes_of(searched))))

    def _gather(self, node: GatherNode, index: MultiIndex) -> Term:
        x, *others = node.operands
        pairs = zip(node.addressing.picked, others, strict=True)
        starts = {d: self._at(start, index) for d, start in pairs}
        try:
            return self._at_address(node, x, _followed(node.addressing, index), starts, MAX_PUSHED)
        except _Unaddressable:
            raise MustMaterialise(without_views(x)) from None

    def _at_address(
        self, gather: Node, node: Node, index: MultiIndex, starts: Starts, depth: int
    ) -> Term:
        """Returns the term for a node at an index that depends on data, as far as loads."""
        starts = {d: start for d, start in starts.items() if node.shape[d] > 1}
        if not starts or isinstance(node, ConstantNode):
            return self._at(node, index)
        if stored := self._storage(node):
            pairs = zip(index, node.shape, strict=True)
            index = tuple(position if size > 1 else AffineIndex() for position, size in pairs)
            access = access_to(stored, node, index, starts)
            operands = [start for _, start in access.starts]
            fields = term_fields(gather, operands, axes=axes_of(access.index), dtype=node.dtype)
            return self._intern(LoadTerm(*fields, access))
        at = partial(self._at_address, gather, depth=depth - 1)
        match node:
            case MapNode() if depth > 0 and gather.size <= max(node.size, SMALL):
                terms = [at(x, index, starts) if x.shape else at(x, (), {}) for x in node.operands]
                return self._map(node, node.function, terms, node.dtype)
            case ArrangeNode():
                own = {d: starts[place] for d, place in enumerate(node.places) if place in starts}
                return at(node.operands[0], tuple(index[place] for place in node.places), own)
            case SliceNode() if all(node.steps[d][1] == 1 for d in starts):
                moved = (x.moved(*step) for x, step in zip(index, node.steps, strict=True))
                return at(node.operands[0], tuple(moved), starts)
            case ReshapeNode():
                return at(node.operands[0], *self._unravel_address(node, index, starts))
        raise _Unaddressable

    def _unravel_address(
        self, node: ReshapeNode, index: MultiIndex, starts: Starts
    ) -> tuple[MultiIndex, Starts]:
        """Returns the index and the starts of the same elements in a reshape's operand."""
        [x] = node.operands
        inner = [AffineIndex()] * len(x.shape)
        inner_starts = {}
        for old, new in affine.reshape_groups(x.shape, node.shape):
            flat = ravel([index[d] for d in new], [node.shape[d] for d in new])
            parts = affine.unravel(flat, [x.shape[d] for d in old])
            moving = [starts[d] for d in new if d in starts]
            is_split = len(new) > 1 or (len(old) > 1 and flat != AffineIndex())
            if not parts or (moving and is_split):
                raise _Unaddressable
            for d, part in zip(old, parts, strict=True):
                inner[d] = part
            for start in moving:
                for d in old[:0:-1]:
                    start, inner_starts[d] = self._divided(node, start, x.shape[d])
                inner_starts[old[0]] = start
        return tuple(inner), inner_starts

    def _scatter(self, node: ScatterNode) -> LoopNest:
        x, *others = node.operands
        target = self._storage(x)
        if target is None:
            raise MustMaterialise(without_views(x))
        index = self._new_index(others[0].dimensions, ())
        terms = [self._at(other, index) for other in others]
        for other, term in zip(others, terms, strict=True):
            inner = topological_order([term])
            # Nothing may read the array while it changes, and a scan has a kernel of its own.
            reads = any(isinstance(y, LoadTerm) and y.access.node is target for y in inner)
            if reads or any(y.node.scan for y in inner):
                raise MustMaterialise(other)
        if self._time:
            raise MustMaterialise(others[0])
        value, is_kept, *starts = terms
        picked = dict(zip(node.addressing.picked, starts, strict=True))
        access = access_to(node, node, _followed(node.addressing, index), picked)
        axes = axes_of(index)
        can_be_atomic = node.reducer == "sum" and dtype_name(node.dtype) in ATOMIC_ADD_TYPES
        update = Update(access, value, target, axes, is_kept, node.reducer, can_be_atomic)
        if not (node.is_unique or can_be_atomic):  # one core makes an element's updates, in order
            moving = dict(access.starts)
            axes = axes_of(y for d, y in enumerate(access.index) if d not in moving)
        return LoopNest((update,), None, axes)


def _followed(addressing: Addressing, index: MultiIndex) -> MultiIndex:
    """Returns the index into an array, before its starts are added, of an index into its slices."""
    return tuple(AffineIndex() if d is None else index[d] for d in addressing.followed)
