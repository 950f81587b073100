"""Traces a kernel's body: each term is computed for the pieces of its axes that are in hand.

The tail of a loop and the edges of a concatenation get code of their own, with static sizes, so
nothing is ever masked.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ascend_xla_backend import jax_internals
from ascend_xla_backend.graph.codegen.blocks import (
    COMBINATIONS,
    Block,
    Piece,
    Pieces,
    present,
    squeezed,
)
from ascend_xla_backend.graph.codegen.grid import Grid, View
from ascend_xla_backend.graph.ir.affine import Axis, axes_of
from ascend_xla_backend.graph.ir.builder import FLOAT32, working
from ascend_xla_backend.graph.ir.nodes import COSTLY
from ascend_xla_backend.graph.ir.terms import Access, Store, Term, distinct
from ascend_xla_backend.graph.tiling.loops import Run


class Emitter:
    def __init__(self, grid: Grid, refs: Mapping[View, Any]) -> None:
        self._grid, self._refs = grid, refs
        self._loops, self._nest, self._sizes = grid.loops, grid.loops.nest, grid.sizes
        self._known: ChainMap[Any, Block] = ChainMap()

    def step(self) -> None:
        positions = {axis: pl.program_id(number) for number, axis in enumerate(self._grid.axes)}

        def enter(pieces: Pieces) -> None:
            with self._scope():
                if not (axis := next((x for x in positions if x not in pieces), None)):
                    return self._work(pieces)
                position, size = positions[axis], self._sizes[axis]
                if axis in self._loops.regular:  # its last block may overhang
                    return enter({**pieces, axis: Piece(position * size, size, 0)})
                for run in self._loops.runs(axis, size):
                    first, last = run.start // size, run.start // size + run.count - 1
                    piece = Piece(
                        position * size if run.count > 1 else run.start, run.size, run.start
                    )
                    is_inside = (position >= first) & (position <= last)
                    pl.when(is_inside)(partial(enter, {**pieces, axis: piece}))

        # An axis that is cut into blocks has no piece outside its own loop.
        enter({x: _all_of(x) for x, size in self._sizes.items() if size == x.size})

    def _work(self, pieces: Pieces) -> None:
        if not (recurrence := self._nest.recurrence):
            return self._store_all(self._nest.stores, pieces)
        time = recurrence.time
        each_turn = [x for x in self._nest.stores if time in axes_of(x.access.index)]

        def turn(pieces: Pieces) -> None:
            self._store_all(each_turn, pieces)
            for store in recurrence.updates:  # all of them read the old state
                self._value(store.value, pieces)
            self._store_all(recurrence.updates, pieces)

        self._store_all(recurrence.initial, pieces)
        self._hoist([x.value for x in (*each_turn, *recurrence.updates)], time, pieces)
        self._loop(time, pieces, turn, reverse=recurrence.scan.reverse)
        self._store_all([x for x in self._nest.stores if x not in each_turn], pieces)

    def _store_all(self, stores: Sequence[Store], pieces: Pieces) -> None:
        """Stores that loop over the same axis do so together."""
        waiting: dict[Axis, list[Store]] = {}
        for store in stores:
            if looped := [axis for axis in axes_of(store.access.index) if axis not in pieces]:
                waiting.setdefault(looped[0], []).append(store)
                continue
            value = self._value(store.value, pieces)
            ref, selection, axes = self._window(store.access, pieces, is_store=True)
            with jax_internals.attributed_to(store.access.node.operation.traceback):
                ref[selection] = value.astype(ref.dtype).spread(axes, pieces)
        for axis, each in waiting.items():
            self._hoist([store.value for store in each], axis, pieces)
            self._loop(axis, pieces, partial(self._store_all, each))

    def _window(self, access: Access, pieces: Pieces, is_store: bool) -> tuple[Any, Any, Any]:
        """A ref, how to index it, and the axes of what that gives."""
        view, selection = self._grid.view(access, is_store), []
        for position, moves in zip(access.index, view.moves, strict=True):
            start, size, stride = position.offset, 1, 1
            for axis, stride in position.strides:
                start, size = 0 if moves else pieces[axis].start * stride + start, pieces[axis].size
            selection.append(pl.ds(start, size, stride) if size > 1 else start)
        return self._refs[view], tuple(selection), present(axes_of(access.index), pieces)

    # Loops

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _loop(
        self,
        axis: Axis,
        pieces: Pieces,
        body: Callable[..., Any],
        carry: Any = None,
        reverse: bool = False,
    ) -> Any:
        """`body` takes the pieces, and gives the next carry from the last if there is one."""
        size = self._sizes[axis]

        def turn(run: Run, number: Any, carry: Any) -> Any:
            start = run.start + (run.count - 1 - number if reverse else number) * size
            inner = {**pieces, axis: Piece(start, run.size, run.start)}
            with self._scope():
                return body(inner) if carry is None else body(inner, carry)

        for run in self._loops.runs(axis, size)[:: -1 if reverse else 1]:
            if run.count == 1:
                carry = turn(run, 0, carry)
            else:
                carry = lax.fori_loop(0, run.count, partial(turn, run), carry)
        return carry

    def _hoist(self, terms: Sequence[Term], axis: Axis, pieces: Pieces, but: Any = None) -> None:
        """Computes the costly work that a loop over `axis` would only repeat."""
        pending, seen = [(term, False) for term in terms], {but}
        while pending:
            term, is_factor = pending.pop()
            if term in seen:
                continue
            seen.add(term)
            is_ready = axis not in term.axes and all(x in pieces for x in term.axes)
            if is_ready and (term.kind in COSTLY or (is_factor and term.kind == "map")):
                self._value(term, pieces)
            elif term.kind != "choose" or term.attribute[0] == axis:  # else it may not be chosen
                rebinds = any(map(self._loops.edges, term.bound)) or axis in term.bound
                if not rebinds:
                    pending += ((x, term.kind == "dot") for x in term.operands)

    # Values

    def _key(self, term: Term, pieces: Pieces) -> object:
        return term, *(pieces[axis].key for axis in term.axes)

    def _value(self, term: Term, pieces: Pieces) -> Block:
        """It may be wider than the term's type, until something needs it narrow."""
        if (key := self._key(term, pieces)) not in self._known:
            with jax_internals.attributed_to(term.node.operation.traceback):
                block = getattr(self, f"_{term.kind}")(term, pieces)
            self._known[key] = block
        return self._known[key]

    def _operand(self, term: Term, pieces: Pieces) -> Block:
        return self._value(term, pieces).astype(working(term.dtype))

    def _order(self, blocks: Sequence[Block], *more: Axis) -> tuple[Axis, ...]:
        """One that spares the largest block a transpose."""
        axes = self._loops.ordered(distinct(more, *(x.axes for x in blocks)))
        full = [x.axes for x in blocks if len(x.axes) == len(axes)]
        return full[0] if full and axes not in full else axes

    def _load(self, term: Term, pieces: Pieces) -> Block:
        ref, selection, axes = self._window(term.attribute, pieces, is_store=False)
        return Block(ref[selection], axes)

    _state = _load

    def _constant(self, term: Term, pieces: Pieces) -> Block:
        return Block(jnp.asarray(term.attribute.item(), working(term.dtype)), ())

    def _position(self, term: Term, pieces: Pieces) -> Block:
        axes, total = self._loops.ordered(present(term.axes, pieces)), term.attribute.offset
        for axis, stride in term.attribute.strides:
            total += pieces[axis].start * stride
            if axis in axes:
                steps = Block(lax.iota(jnp.int32, pieces[axis].size) * stride, (axis,))
                total += steps.spread(axes, pieces)
        return Block(jnp.asarray(total).astype(working(term.dtype)), axes)

    def _map(self, term: Term, pieces: Pieces) -> Block:
        blocks = [self._operand(x, pieces) for x in term.operands]
        axes = self._order(blocks)
        return Block(term.attribute.function(*(x.spread(axes, pieces) for x in blocks)), axes)

    def _choose(self, term: Term, pieces: Pieces) -> Block:
        axis, ranges = term.attribute
        piece, parts = pieces[axis], []
        for operand, filled in zip(term.operands, ranges, strict=True):
            low, high = max(filled.start, piece.first), min(filled.stop, piece.first + piece.size)
            if high - low == piece.size:
                return self._value(operand, pieces)
            if low < high:
                own = {**pieces, axis: Piece(low, high - low, low)}
                parts.append((self._operand(operand, own), own))
        axes = self._order([block for block, _ in parts], axis)
        arrays = [block.spread(axes, own) for block, own in parts]
        return Block(lax.concatenate(arrays, axes.index(axis)), axes)

    def _along(self, term: Term, pieces: Pieces) -> Block:
        (function, result), [source] = term.attribute, term.bound
        pieces = {**pieces, source: _all_of(source)}
        x = self._value(term.operands[0], pieces)
        x = x.astype(FLOAT32) if jnp.issubdtype(x.array.dtype, jnp.floating) else x
        axes = self._order([x], source)
        array = function(x.spread(axes, pieces), axis=axes.index(source))
        return squeezed(array, [result if axis == source else axis for axis in axes])

    def _reduce(self, term: Term, pieces: Pieces) -> Block:
        looped = [axis for axis in term.bound if self._sizes[axis] < axis.size]
        pieces = {axis: piece for axis, piece in pieces.items() if axis not in looped}
        pieces |= {axis: _all_of(axis) for axis in term.bound if axis not in looped}
        if not looped:
            return self._partial(term, pieces)
        peak = self._loops.followers.get(term, term)
        if peak in self._loops.followers.values() and self._key(peak, pieces) not in self._known:
            self._in_one_pass(peak, pieces)
        return self._known.get(self._key(term, pieces)) or self._in_loops(term, looped, pieces)

    _dot = _reduce

    def _partial(self, term: Term, pieces: Pieces) -> Block:
        """A reduction or a product over just the pieces in hand."""
        bound = self._loops.ordered(present(term.bound, pieces))
        if term.kind == "dot":
            return self._product(term, bound, pieces)
        x = self._operand(term.operands[0], pieces).astype(term.dtype)
        axes = self._order([x], *bound)
        array = COMBINATIONS[term.name].reduce(x.spread(axes, pieces), [*map(axes.index, bound)])
        return Block(array, tuple(axis for axis in axes if axis not in bound))

    def _product(self, term: Term, bound: tuple[Axis, ...], pieces: Pieces) -> Block:
        factors = [self._value(x, pieces).astype(x.dtype) for x in term.operands]
        shared = tuple(x for x in factors[0].axes if x in factors[1].axes and x not in bound)

        def own(factor: Block) -> tuple[Axis, ...]:
            return tuple(axis for axis in factor.axes if axis not in (*shared, *bound))

        # The factor with the result's last axis goes on the right, so that none is transposed.
        factors.sort(key=lambda x: max(map(self._loops.axes.index, own(x)), default=-1))
        orders = [distinct(x.axes, bound) for x in factors]
        numbers: Any = [[[*map(x.index, axes)] for x in orders] for axes in (bound, shared)]
        a, b = (x.spread(order, pieces) for x, order in zip(factors, orders, strict=True))
        array = lax.dot_general(a, b, numbers, preferred_element_type=_sum_type(term))
        return Block(array, shared + own(factors[0]) + own(factors[1]))

    def _neutral(self, term: Term, pieces: Pieces) -> Block:
        axes, dtype = self._loops.ordered(present(term.axes, pieces)), _sum_type(term)
        value = COMBINATIONS[term.attribute or "sum"].neutral(dtype)
        return Block(jnp.full([pieces[axis].size for axis in axes], value, dtype), axes)

    def _in_loops(self, term: Term, looped: Sequence[Axis], pieces: Pieces) -> Block:
        start, combine = self._neutral(term, pieces), COMBINATIONS[term.attribute or "sum"].pair

        def innermost(pieces: Pieces, total: Array) -> Array:
            return combine(total, self._partial(term, pieces).spread(start.axes, pieces))

        def around(body: Callable[[Pieces, Array], Array], axis: Axis) -> Any:
            def loop(pieces: Pieces, total: Array) -> Any:
                self._hoist(term.operands, axis, pieces)
                return self._loop(axis, pieces, body, total)

            return loop

        nested = reduce(around, self._loops.ordered(tuple(looped))[::-1], innermost)
        return Block(nested(pieces, start.array), start.axes)

    def _in_one_pass(self, peak: Term, pieces: Pieces) -> None:
        """Finds a maximum and the sums of exp(x - it), which shrink whenever it rises."""
        [axis], pairs = peak.bound, self._loops.followers.items()
        sums = [x for x, own in pairs if own is peak and all(a in pieces for a in x.axes)]
        starts = [self._neutral(term, pieces) for term in (peak, *sums)]
        axes, lowest = starts[0].axes, float(jnp.finfo(working(peak.operands[0].dtype)).min)

        def turn(inner: Pieces, totals: list[Array]) -> list[Array]:
            highest = lax.max(totals[0], self._partial(peak, inner).spread(axes, inner))
            shift = jnp.maximum(highest, lowest)  # all may be masked so far
            self._known[self._key(peak, inner)] = Block(shift, axes)
            shrink, updated = Block(jnp.exp(totals[0] - shift), axes), [highest]
            for term, start, total in zip(sums, starts[1:], totals[1:], strict=True):
                with jax_internals.attributed_to(term.node.operation.traceback):
                    part = self._partial(term, inner).spread(start.axes, inner)
                    updated.append(total * shrink.spread(start.axes, inner) + part)
            return updated

        self._hoist([x for term in (peak, *sums) for x in term.operands], axis, pieces, but=peak)
        totals = self._loop(axis, pieces, turn, [x.array for x in starts])
        for term, start, total in zip((peak, *sums), starts, totals, strict=True):
            self._known[self._key(term, pieces)] = Block(total, start.axes)


def _all_of(axis: Axis) -> Piece:
    return Piece(0, axis.size, 0)


def _sum_type(term: Term) -> np.dtype:
    if term.kind == "reduce":
        return term.dtype
    return np.dtype(np.int32) if term.operands[0].dtype == np.int8 else FLOAT32
