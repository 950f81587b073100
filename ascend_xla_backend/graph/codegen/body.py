"""Traces a kernel's body. Each term is computed for the current piece of each of its axes.

The tail of a loop and the edges of a concatenation get code of their own, with static sizes, so
nothing is ever masked.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ascend_xla_backend import jax_internals
from ascend_xla_backend.graph.codegen.accesses import AccessEmitter
from ascend_xla_backend.graph.codegen.blocks import (
    NamedBlock,
    Piece,
    Pieces,
    present,
    squeezed,
)
from ascend_xla_backend.graph.codegen.grid import Grid, RefView
from ascend_xla_backend.graph.codegen.shortcuts import kept_case, magnitude
from ascend_xla_backend.graph.codegen.skipping import Bound, block_ranges, short_loop
from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.builder import FLOAT32, compute_dtype
from ascend_xla_backend.graph.ir.masks import Condition, Mask, Masking, Span
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    CarryTerm,
    ChooseTerm,
    ConstantTerm,
    DotTerm,
    FoldTerm,
    LoadTerm,
    LookupTerm,
    MapTerm,
    PositionTerm,
    ReduceTerm,
    Store,
    Term,
    Update,
    distinct,
)
from ascend_xla_backend.graph.tiling.loops import BlockRun
from ascend_xla_backend.kernel.frontend.rules.lookup import look_up
from ascend_xla_backend.kernel.ir.pieces import largest_tile

_Carry = TypeVar("_Carry")

# A mask's values where it is known to be the same all through a block.
_ALWAYS = NamedBlock(cast(Array, np.array(True)), ())
_NEVER = NamedBlock(cast(Array, np.array(False)), ())


class BodyEmitter(AccessEmitter):
    """Traces the Pallas code of one loop nest, computing each value once in a scope."""

    def __init__(self, grid: Grid, refs: Mapping[RefView, jax.Ref]) -> None:
        super().__init__(grid, refs)
        self._pair: dict[LoopAxis, Span] = {}  # what this step and its partner cover together

    def step(self) -> None:
        """Traces one step of the grid."""
        grid = self._grid
        step = [pl.program_id(number) for number in range(len(grid.extents))]
        positions = {axis: grid.position(axis, step) for axis in grid.axes}
        if grid.paired:
            both = 2 * self._sizes[grid.paired]
            self._pair[grid.paired] = Span(grid.pair(step) * both, (grid.pair(step) + 1) * both)

        def enter(pieces: Pieces) -> None:
            """Gives the next axis of the grid its piece, under a branch for each run of blocks."""
            with self._scope():
                axis = next((x for x in positions if x not in pieces), None)
                if axis is None:
                    return self._work_if_needed(pieces)
                position = positions[axis]
                size = self._sizes[axis]
                if axis in self._loops.regular:  # its last block may overhang
                    return enter({**pieces, axis: Piece(position * size, size, 0)})
                for run in self._loops.runs(axis, size):
                    first = run.start // size
                    start = position * size if run.count > 1 else run.start
                    is_inside = (position >= first) & (position <= first + run.count - 1)
                    pl.when(is_inside)(
                        partial(enter, {**pieces, axis: Piece(start, run.size, run.start)})
                    )

        # An axis that is tiled has no piece outside its own loop.
        enter({axis: _all_of(axis) for axis, size in self._sizes.items() if size == axis.size})

    def _work_if_needed(self, pieces: Pieces) -> None:
        guard = self._nest.guard
        if guard is None or not all(axis in pieces for axis in guard.axes):
            return self._work(pieces)
        first = next(self._rows(present(guard.axes, pieces), pieces))
        pl.when(self._value(guard, first).array)(partial(self._work, pieces))

    def _work(self, pieces: Pieces) -> None:
        recurrence = self._nest.recurrence
        if not recurrence:
            return self._store_all(self._nest.stores, pieces)
        time = recurrence.time
        each_iteration = [x for x in self._nest.stores if time in axes_of(x.access.index)]

        def iterate(pieces: Pieces) -> None:
            self._store_all(each_iteration, pieces)
            for store in recurrence.updates:  # all of them read the old state
                self._value(store.value, pieces)
            self._store_all(recurrence.updates, pieces)

        self._store_all(recurrence.initial, pieces)
        self._hoist([x.value for x in (*each_iteration, *recurrence.updates)], time, pieces)
        self._for_each(time, pieces, iterate, reverse=recurrence.scan.reverse)
        self._store_all([x for x in self._nest.stores if x not in each_iteration], pieces)

    def _store_all(self, stores: Sequence[Store], pieces: Pieces) -> None:
        """Emits stores. Those that loop over the same axis share the loop."""
        waiting: dict[LoopAxis, list[Store]] = {}
        for store in stores:
            if looped := [axis for axis in store.axes if axis not in pieces]:
                waiting.setdefault(looped[0], []).append(store)
                continue
            if isinstance(store, Update):
                with jax_internals.attributed_to(store.access.node.operation.traceback):
                    self._update(store, pieces)
                continue
            value = self._value(store.value, pieces)
            ref, selection, axes = self._slice(store.access, pieces, is_store=True)
            with jax_internals.attributed_to(store.access.node.operation.traceback):
                ref[selection] = value.astype(ref.dtype).spread(axes, pieces)
        for axis, each in waiting.items():
            self._hoist([term for store in each for term in store.terms], axis, pieces)
            self._for_each(axis, pieces, partial(self._store_all, each))

    # Loops

    def _for_each(
        self, axis: LoopAxis, pieces: Pieces, body: Callable[[Pieces], None], reverse: bool = False
    ) -> None:
        """Loops over the blocks of an axis, carrying nothing."""
        self._loop(axis, pieces, lambda inner, _: body(inner), None, reverse)

    def _loop(
        self,
        axis: LoopAxis,
        pieces: Pieces,
        body: Callable[[Pieces, _Carry], _Carry],
        carry: _Carry,
        reverse: bool = False,
        masking: Masking | None = None,
    ) -> _Carry:
        """Loops over the blocks of an axis. `body` gives the next carry from the last.

        It may skip the blocks that a mask hides.
        """
        size = self._sizes[axis]

        def iterate(run: BlockRun, known: list[Condition], number: Bound, carry: _Carry) -> _Carry:
            start = run.start + (run.count - 1 - number if reverse else number) * size
            inner = {**pieces, axis: Piece(start, run.size, run.start)}
            with self._scope():
                for term, holds in known:
                    if all(x in inner for x in term.axes):
                        self._known[self._key(term, inner)] = _ALWAYS if holds else _NEVER
                return body(inner, carry)

        runs = self._loops.runs(axis, size)
        for run in reversed(runs) if reverse else runs:
            if run.count == 1:
                carry = iterate(run, [], 0, carry)
                continue
            (low, high, known), *edges = block_ranges(run, masking)
            carry = lax.fori_loop(low, high, partial(iterate, run, known), carry)
            for low, high, known in edges:
                carry = short_loop(low, high, partial(iterate, run, known), carry)
        return carry

    def _masking(self, fold: FoldTerm, axis: LoopAxis, pieces: Pieces, is_softmax: bool) -> Masking:
        def scalar(term: Term) -> Array | None:
            is_single = all(x in pieces and pieces[x].size == 1 for x in term.axes)
            if not is_single or self._grid.paired in term.axes:
                return None
            return self._value(term, pieces).array

        blocks = {x: Span(piece.start, piece.start + piece.size) for x, piece in pieces.items()}
        return Mask.of(fold, axis, is_softmax).over(blocks | self._pair, scalar)

    def _hoist(
        self, terms: Sequence[Term], axis: LoopAxis, pieces: Pieces, but: Term | None = None
    ) -> None:
        """Computes the costly terms that are invariant along `axis`, ahead of its loop."""
        pending = [(term, False) for term in terms]
        seen = {but}
        while pending:
            term, is_factor = pending.pop()
            if term in seen:
                continue
            seen.add(term)
            is_invariant = axis not in term.axes and all(x in pieces for x in term.axes)
            if is_invariant and (term.is_costly or (is_factor and isinstance(term, MapTerm))):
                self._value(term, pieces)
            elif not isinstance(term, ChooseTerm) or term.axis == axis:  # else it may not be chosen
                rebinds = any(map(self._loops.edges, term.bound)) or axis in term.bound
                if not rebinds:
                    pending += ((x, isinstance(term, DotTerm)) for x in term.operands)

    # Values

    def _value(self, term: Term, pieces: Pieces) -> NamedBlock:
        """Returns a term's block, which may be of a wider type than the term."""
        key = self._key(term, pieces)
        if key not in self._known:
            with jax_internals.attributed_to(term.node.operation.traceback):
                block = self._compute(term, pieces)
            self._known[key] = block
        return self._known[key]

    def _operand(self, term: Term, pieces: Pieces) -> NamedBlock:
        return self._value(term, pieces).astype(compute_dtype(term.dtype))

    def _order(self, blocks: Sequence[NamedBlock], *more: LoopAxis) -> tuple[LoopAxis, ...]:
        """Returns an order of the blocks' axes that spares the largest block a transpose."""
        axes = self._loops.ordered(distinct(more, *(x.axes for x in blocks)))
        full = [x.axes for x in blocks if len(x.axes) == len(axes)]
        return full[0] if full and axes not in full else axes

    def _compute(self, term: Term, pieces: Pieces) -> NamedBlock:
        match term:
            case LoadTerm() | CarryTerm():
                return self._load(term.access, pieces)
            case LookupTerm():
                return self._look_up(term, pieces)
            case ConstantTerm():
                return NamedBlock(jnp.asarray(term.value.item(), compute_dtype(term.dtype)), ())
            case PositionTerm():
                return self._position(term, pieces)
            case MapTerm():
                return self._map(term, pieces)
            case ChooseTerm():
                return self._choose(term, pieces)
            case AlongTerm():
                return self._along(term, pieces)
            case FoldTerm():
                return self._fold(term, pieces)
        raise AssertionError(f"there is no code for a {type(term).__name__}")

    def _position(self, term: PositionTerm, pieces: Pieces) -> NamedBlock:
        axes = self._loops.ordered(present(term.axes, pieces))
        total: int | Array = term.position.offset
        for axis, stride in term.position.strides:
            total += pieces[axis].start * stride
            if axis in axes:
                steps = NamedBlock(lax.iota(jnp.int32, pieces[axis].size) * stride, (axis,))
                total += steps.spread(axes, pieces)
        return NamedBlock(jnp.asarray(total).astype(compute_dtype(term.dtype)), axes)

    def _map(self, term: MapTerm, pieces: Pieces) -> NamedBlock:
        if term.is_map("select_n"):
            which = self._value(term.operands[0], pieces)
            if which is _ALWAYS or which is _NEVER:
                return self._value(term.operands[2 if which is _ALWAYS else 1], pieces)
        blocks = [self._operand(x, pieces) for x in term.operands]
        axes = self._order(blocks)
        if (kept := kept_case(term)) and axes and axes[-1] not in blocks[0].axes:
            # To clear whole rows, multiplying their bits by 0 or 1 is far cheaper than a select.
            mask = blocks[0].array if kept == 2 else ~blocks[0].array
            factor = NamedBlock(mask.astype(np.int32), blocks[0].axes).spread(axes, pieces)
            x = blocks[kept].spread(axes, pieces)
            bits = lax.bitcast_convert_type(x, np.int32) * factor
            return NamedBlock(lax.bitcast_convert_type(bits, x.dtype), axes)
        return NamedBlock(term.function.function(*(x.spread(axes, pieces) for x in blocks)), axes)

    def _choose(self, term: ChooseTerm, pieces: Pieces) -> NamedBlock:
        axis = term.axis
        piece = pieces[axis]
        parts = []
        for operand, filled in zip(term.operands, term.ranges, strict=True):
            low = max(filled.start, piece.first)
            high = min(filled.stop, piece.first + piece.size)
            if high - low == piece.size:
                return self._value(operand, pieces)
            if low < high:
                own = {**pieces, axis: Piece(low, high - low, low)}
                parts.append((self._operand(operand, own), own))
        axes = self._order([block for block, _ in parts], axis)
        arrays = [block.spread(axes, own) for block, own in parts]
        return NamedBlock(lax.concatenate(arrays, axes.index(axis)), axes)

    def _look_up(self, term: LookupTerm, pieces: Pieces) -> NamedBlock:
        pieces = {**pieces, **{axis: _all_of(axis) for axis in term.bound}}
        table, position = (self._operand(x, pieces) for x in term.operands)
        shared = tuple(axis for axis in table.axes if axis not in term.bound)
        axes = distinct(shared, position.axes)
        entries = table.spread(shared + term.bound, pieces)
        positions = position.spread(axes, pieces)
        tables = entries.reshape(prod(entries.shape[: len(shared)]), -1)
        if any(x in self._loops.regular and x.size % self._sizes[x] for x in position.axes):
            positions = lax.clamp(0, positions, tables.shape[1] - 1)  # an overhang holds anything
        rows = len(tables) if shared else prod(positions.shape[:-1])
        found = look_up(tables, positions.reshape(rows, -1), largest_tile(self._grid.chip))
        return NamedBlock(found.reshape(positions.shape), axes)

    def _along(self, term: AlongTerm, pieces: Pieces) -> NamedBlock:
        [source] = term.bound
        pieces = {**pieces, source: _all_of(source)}
        blocks = [self._value(x, pieces) for x in term.operands]
        blocks = [
            x.astype(FLOAT32) if jnp.issubdtype(x.array.dtype, jnp.floating) else x for x in blocks
        ]
        axes = self._order(blocks, source)
        array = term.function(*(x.spread(axes, pieces) for x in blocks), axis=axes.index(source))
        return squeezed(array, [term.result_axis if axis == source else axis for axis in axes])

    def _fold(self, term: FoldTerm, pieces: Pieces) -> NamedBlock:
        looped = [axis for axis in term.bound if self._sizes[axis] < axis.size]
        pieces = {axis: piece for axis, piece in pieces.items() if axis not in looped}
        pieces |= {axis: _all_of(axis) for axis in term.bound if axis not in looped}
        if not looped:
            return self._partial(term, pieces)
        maximum = self._loops.online_sums.get(term, term)
        is_online = maximum in self._loops.online_sums.values()
        if is_online and self._key(maximum, pieces) not in self._known:
            self._online_softmax(maximum, pieces)
        return self._known.get(self._key(term, pieces)) or self._in_loops(term, looped, pieces)

    def _partial(self, term: FoldTerm, pieces: Pieces) -> NamedBlock:
        """Computes a reduction or a matmul over just the current pieces."""
        bound = self._loops.ordered(present(term.bound, pieces))
        if isinstance(term, DotTerm):
            return self._product(term, bound, pieces)
        [operand] = term.operands
        count = prod(pieces[axis].size for axis in bound) if term.reducer == "sum" else 1
        is_small = term.dtype == np.int32 and magnitude(operand) * count <= 2**24
        if is_small and term.reducer != "prod":  # the chip reduces integers on its scalar unit
            source = operand.operands[0] if operand.is_map("convert") else operand
            x = self._operand(source, pieces).astype(FLOAT32)
        else:
            x = self._operand(operand, pieces).astype(term.dtype)
        axes = self._order([x], *bound)
        array = REDUCERS[term.reducer].reduce(x.spread(axes, pieces), [*map(axes.index, bound)])
        array = array.astype(term.dtype)
        return NamedBlock(array, tuple(axis for axis in axes if axis not in bound))

    def _product(self, term: Term, bound: tuple[LoopAxis, ...], pieces: Pieces) -> NamedBlock:
        factors = [self._value(x, pieces).astype(x.dtype) for x in term.operands]
        shared = tuple(x for x in factors[0].axes if x in factors[1].axes and x not in bound)

        def own(factor: NamedBlock) -> tuple[LoopAxis, ...]:
            return tuple(axis for axis in factor.axes if axis not in (*shared, *bound))

        # The factor with the result's last axis goes on the right, so that none is transposed.
        factors.sort(key=lambda x: max(map(self._loops.axes.index, own(x)), default=-1))
        orders = [distinct(x.axes, bound) for x in factors]
        contracted = [[order.index(axis) for axis in bound] for order in orders]
        batch = [[order.index(axis) for axis in shared] for order in orders]
        numbers = (contracted[0], contracted[1]), (batch[0], batch[1])
        a, b = (x.spread(order, pieces) for x, order in zip(factors, orders, strict=True))
        array = lax.dot_general(a, b, numbers, preferred_element_type=_sum_type(term))
        return NamedBlock(array, shared + own(factors[0]) + own(factors[1]))

    def _identity(self, term: FoldTerm, pieces: Pieces) -> NamedBlock:
        axes = self._loops.ordered(present(term.axes, pieces))
        dtype = _sum_type(term)
        value = REDUCERS[term.reducer].identity(dtype)
        return NamedBlock(jnp.full([pieces[axis].size for axis in axes], value, dtype), axes)

    def _in_loops(self, term: FoldTerm, looped: Sequence[LoopAxis], pieces: Pieces) -> NamedBlock:
        """Accumulates a reduction or a matmul in a loop along each of the `looped` axes."""
        start = self._identity(term, pieces)
        combine = REDUCERS[term.reducer].pair

        def accumulate(axes: tuple[LoopAxis, ...], pieces: Pieces, total: Array) -> Array:
            if not axes:
                return combine(total, self._partial(term, pieces).spread(start.axes, pieces))
            self._hoist(term.operands, axes[0], pieces)
            masking = self._masking(term, axes[0], pieces, is_softmax=False)
            return self._loop(
                axes[0], pieces, partial(accumulate, axes[1:]), total, masking=masking
            )

        total = accumulate(self._loops.ordered(tuple(looped)), pieces, start.array)
        return NamedBlock(total, start.axes)

    def _online_softmax(self, maximum: FoldTerm, pieces: Pieces) -> None:
        """Finds a maximum and the sums of exp(x - maximum) in one loop, rescaling as it rises."""
        [axis] = maximum.bound
        sums = [
            term
            for term, own in self._loops.online_sums.items()
            if own is maximum and all(x in pieces for x in term.axes)
        ]
        terms = [maximum, *sums]
        starts = [self._identity(term, pieces) for term in terms]
        axes = starts[0].axes
        lowest = float(jnp.finfo(compute_dtype(maximum.operands[0].dtype)).min)

        def iterate(inner: Pieces, totals: list[Array]) -> list[Array]:
            highest = lax.max(totals[0], self._partial(maximum, inner).spread(axes, inner))
            shift = jnp.maximum(highest, lowest)  # all may be masked so far
            self._known[self._key(maximum, inner)] = NamedBlock(shift, axes)
            rescale = NamedBlock(jnp.exp(totals[0] - shift), axes)
            updated = [highest]
            for term, start, total in zip(sums, starts[1:], totals[1:], strict=True):
                with jax_internals.attributed_to(term.node.operation.traceback):
                    part = self._partial(term, inner).spread(start.axes, inner)
                    updated.append(total * rescale.spread(start.axes, inner) + part)
            return updated

        self._hoist([x for term in terms for x in term.operands], axis, pieces, but=maximum)
        masking = self._masking(maximum, axis, pieces, is_softmax=True)
        totals = self._loop(axis, pieces, iterate, [x.array for x in starts], masking=masking)
        for term, start, total in zip(terms, starts, totals, strict=True):
            self._known[self._key(term, pieces)] = NamedBlock(total, start.axes)


def _all_of(axis: LoopAxis) -> Piece:
    return Piece(0, axis.size, 0)


def _sum_type(term: Term) -> np.dtype:
    """Returns the type in which a reduction or a matmul accumulates."""
    if isinstance(term, ReduceTerm):
        return term.dtype
    return np.dtype(np.int32) if term.operands[0].dtype == np.int8 else FLOAT32
