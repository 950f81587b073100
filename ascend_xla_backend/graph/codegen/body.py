"""Traces a kernel's body. Each term is computed for the current piece of each of its axes.

The tail of a loop and the edges of a concatenation get code of their own, with static sizes, so
nothing is ever masked.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from ascend_xla_backend import jax_internals
from ascend_xla_backend.graph.codegen.blocks import (
    NamedBlock,
    Piece,
    Pieces,
    present,
    squeezed,
)
from ascend_xla_backend.graph.codegen.grid import Grid, RefView
from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.builder import FLOAT32, compute_dtype
from ascend_xla_backend.graph.ir.masks import Condition, Integer, Mask, Masking, Span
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
    TensorAccess,
    Term,
    Update,
    distinct,
    topological_order,
)
from ascend_xla_backend.graph.tiling.loops import BlockRun
from ascend_xla_backend.kernel.frontend.rules.lookup import look_up
from ascend_xla_backend.kernel.ir.pieces import largest_tile

_Carry = TypeVar("_Carry")
Bound = int | Array  # of a loop
ALIGNED = 8  # 32-bit elements from one address of a tile to the next

# A mask's values where it is known to be the same all through a block.
_ALWAYS = NamedBlock(cast(Array, np.array(True)), ())
_NEVER = NamedBlock(cast(Array, np.array(False)), ())


class _Slice(NamedTuple):
    """A ref, how to index it, and the axes of what that gives."""

    ref: jax.Ref
    selection: tuple[pl.Slice | slice | int | Array, ...]
    axes: tuple[LoopAxis, ...]


class BodyEmitter:
    """Traces the Pallas code of one loop nest, computing each value once in a scope."""

    def __init__(self, grid: Grid, refs: Mapping[RefView, jax.Ref]) -> None:
        self._grid = grid
        self._refs = refs
        self._loops = grid.loops
        self._nest = grid.loops.nest
        self._sizes = grid.sizes
        self._known: ChainMap[Hashable, NamedBlock] = ChainMap()  # values, by scope
        self._pair: dict[LoopAxis, Span] = {}  # what this step and its partner cover together
        self._points: ChainMap[Piece, list[Piece]] = ChainMap()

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

    def _slice(
        self, access: TensorAccess, pieces: Pieces, is_store: bool, block: Pieces | None = None
    ) -> _Slice:
        """Locates an access. If that is by address, `pieces` are one row of `block`."""
        view = self._grid.view(access, is_store)
        starts = {d: self._in_row(term, pieces, block or pieces) for d, term in access.starts}
        selection = []
        for d, (position, moves) in enumerate(zip(access.index, view.moves, strict=True)):
            start: int | Array = position.offset
            size = stride = 1
            for axis, stride in position.strides:
                start = 0 if moves else pieces[axis].start * stride + start
                size = pieces[axis].size
            if d in starts:
                start = (
                    starts[d].array
                    if isinstance(start, int) and not start
                    else starts[d].array + start
                )
            selection.append(pl.ds(start, size, stride) if size > 1 else start)
        return _Slice(self._refs[view], tuple(selection), present(axes_of(access.index), pieces))

    # Accesses by address

    def _rows(self, axes: Sequence[LoopAxis], pieces: Pieces) -> Iterator[Pieces]:
        """Yields the pieces of each point of a block along some axes."""
        points = []
        for axis in axes:
            piece = pieces[axis]
            if piece not in self._points:  # the same objects each time, so that values are shared
                offsets = range(piece.size)
                self._points[piece] = [Piece(piece.start + n, 1, piece.first + n) for n in offsets]
            points.append(self._points[piece])
        for point in product(*points):
            yield {**pieces, **dict(zip(axes, point, strict=True))}

    def _in_row(self, term: Term, row: Pieces, block: Pieces) -> NamedBlock:
        """Returns a term's part of one row: from the scalar unit, or cut from the whole block."""
        if all(_is_scalar_work(x, row) for x in reversed(topological_order([term]))):
            return self._value(term, row)
        whole = self._value(term, block)
        if whole.axes and not present(whole.axes, row) and whole.array.dtype.itemsize == 4:
            offsets = [row[axis].first - block[axis].first for axis in whole.axes]
            place = ALIGNED * int(np.ravel_multi_index(offsets, whole.array.shape))
            return NamedBlock(self._spaced(term, block)[0, place], ())
        starts = [row[axis].first - block[axis].first for axis in whole.axes]
        ends = [start + row[axis].size for start, axis in zip(starts, whole.axes, strict=True)]
        return squeezed(lax.slice(whole.array, starts, ends), whole.axes)

    def _spaced(self, term: Term, pieces: Pieces) -> Array:
        """Returns a block as one row, in which each element starts 32 bytes and so can be read."""
        key = "spaced", self._key(term, pieces)
        if key not in self._known:
            row = self._value(term, pieces).array.reshape(1, -1)
            sources = lax.div(lax.broadcasted_iota(np.int32, (1, ALIGNED * row.size), 1), ALIGNED)
            self._known[key] = NamedBlock(look_up(row, sources, largest_tile(self._grid.chip)), ())
        return self._known[key].array

    def _load(self, access: TensorAccess, pieces: Pieces) -> NamedBlock:
        rows = self._loops.ordered(present(access.rows, pieces))
        parts = [self._slice(access, row, False, pieces) for row in self._rows(rows, pieces)]
        arrays = [ref[selection] for ref, selection, _ in parts]
        if not rows:
            return NamedBlock(arrays[0], parts[0].axes)
        joined = lax.concatenate([lax.expand_dims(x, [0]) for x in arrays], 0)
        shape = (*(pieces[axis].size for axis in rows), *joined.shape[1:])
        return NamedBlock(joined.reshape(shape), rows + parts[0].axes)

    def _update(self, update: Update, pieces: Pieces) -> None:
        is_masked = not (isinstance(update.is_kept, ConstantTerm) and update.is_kept.value)
        for row in self._rows(present(update.rows, pieces), pieces):
            ref, selection, axes = self._slice(update.access, row, True, pieces)
            value = self._in_row(update.value, row, pieces).spread(axes, row).astype(ref.dtype)
            mask = None
            if is_masked:
                mask = self._in_row(update.is_kept, row, pieces).spread(axes, row) > 0
            if update.is_atomic:
                pltriton.atomic_add(ref, selection, value, mask=mask)
                continue
            if update.reducer:
                value = REDUCERS[update.reducer].pair(ref[selection], value)
            pltriton.store(ref.at[selection], value, mask=mask)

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

    # Loops

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        self._points = self._points.new_child()
        yield
        self._known = self._known.parents
        self._points = self._points.parents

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
            (low, high, known), *edges = _ranges(run, masking)
            carry = lax.fori_loop(low, high, partial(iterate, run, known), carry)
            for low, high, known in edges:
                carry = _short_loop(low, high, partial(iterate, run, known), carry)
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

    def _key(self, term: Term, pieces: Pieces) -> Hashable:
        return term, *(pieces[axis].key for axis in term.axes)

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
        if (kept := _kept_case(term)) and axes and axes[-1] not in blocks[0].axes:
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
        is_small = term.dtype == np.int32 and _magnitude(operand) * count <= 2**24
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


def _is_scalar_work(term: Term, pieces: Pieces) -> bool:
    """Whether a term is a load, or integer arithmetic on single values, in these pieces."""
    if isinstance(term, LoadTerm | ConstantTerm):
        return True
    is_integer = term.dtype.kind in "iub" and not present(term.axes, pieces)
    return is_integer and isinstance(term, MapTerm | PositionTerm)


def _short_loop(
    low: Bound, high: Bound, body: Callable[[Bound, _Carry], _Carry], carry: _Carry
) -> _Carry:
    """A `fori_loop` that is not worth unrolling. The kernel compiler leaves a `while` as it is."""
    _, carry = lax.while_loop(
        lambda state: state[0] < high, lambda state: (state[0] + 1, body(*state)), (low, carry)
    )
    return carry


def _ranges(run: BlockRun, masking: Masking | None) -> list[tuple[Bound, Bound, list[Condition]]]:
    """Returns the ranges of a run's blocks that a mask leaves, and what is known in each."""

    def blocks_before(position: Integer) -> Bound:
        if isinstance(position, Array):
            return lax.min(lax.div(lax.max(position - run.start, 0), run.size), run.count)
        return int(np.clip((position - run.start) // run.size, 0, run.count))

    if masking is None:
        return [(0, run.count, [])]
    live, clear, known = masking
    low = blocks_before(live.low)
    high = blocks_before(live.high + (run.size - 1))
    is_causal = not isinstance(clear.low, Array) and clear.low == 0 and isinstance(high, Array)
    if not (known and is_causal and run.count > 2):
        return [(low, high, [])]
    edge = lax.min(lax.max(blocks_before(clear.high), low), high)
    return [(low, edge, known), (edge, high, [])]


def _kept_case(term: MapTerm) -> int | None:
    """Returns the number of a select's operand, if it chooses between that and 32 zero bits."""
    is_select = term.is_map("select_n") and term.operands[0].dtype == np.bool_
    if is_select and len(term.operands) == 3 and compute_dtype(term.dtype).itemsize == 4:
        for number, case in enumerate(term.operands[1:]):
            if isinstance(case, ConstantTerm) and not any(case.value.tobytes()):
                return 2 - number
    return None


def _magnitude(term: Term) -> float:
    """Returns a bound on the size of an integer term's values."""
    if term.dtype == np.bool_:
        return 1
    if term.dtype != np.int32:
        return np.inf
    if isinstance(term, ConstantTerm):
        return abs(float(term.value))
    if isinstance(term, PositionTerm):
        position = term.position
        return abs(position.offset) + sum(axis.size * stride for axis, stride in position.strides)
    if term.is_map("select_n", "convert"):
        return max(map(_magnitude, term.operands))
    return np.inf


def _all_of(axis: LoopAxis) -> Piece:
    return Piece(0, axis.size, 0)


def _sum_type(term: Term) -> np.dtype:
    """Returns the type in which a reduction or a matmul accumulates."""
    if isinstance(term, ReduceTerm):
        return term.dtype
    return np.dtype(np.int32) if term.operands[0].dtype == np.int8 else FLOAT32
