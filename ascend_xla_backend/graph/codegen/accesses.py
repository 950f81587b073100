"""Traces a kernel's loads and stores. Those by address are made a row at a time."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from ascend_xla_backend.graph.codegen.blocks import (
    NamedBlock,
    Piece,
    Pieces,
    present,
    squeezed,
)
from ascend_xla_backend.graph.codegen.grid import Grid, RefView
from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.graph.ir.terms import (
    ConstantTerm,
    LoadTerm,
    MapTerm,
    PositionTerm,
    TensorAccess,
    Term,
    Update,
    topological_order,
)
from ascend_xla_backend.kernel.frontend.rules.lookup import look_up
from ascend_xla_backend.kernel.ir.pieces import largest_tile

ALIGNED = 8  # 32-bit elements from one address of a tile to the next


class _Slice(NamedTuple):
    """A ref, how to index it, and the axes of what that gives."""

    ref: jax.Ref
    selection: tuple[pl.Slice | slice | int | Array, ...]
    axes: tuple[LoopAxis, ...]


class AccessEmitter(ABC):
    """The part of a kernel's emitter that reaches its refs, and remembers its values."""

    def __init__(self, grid: Grid, refs: Mapping[RefView, jax.Ref]) -> None:
        self._grid = grid
        self._refs = refs
        self._loops = grid.loops
        self._nest = grid.loops.nest
        self._sizes = grid.sizes
        self._known: ChainMap[Hashable, NamedBlock] = ChainMap()  # values, by scope
        self._points: ChainMap[Piece, list[Piece]] = ChainMap()

    @abstractmethod
    def _value(self, term: Term, pieces: Pieces) -> NamedBlock:
        """Returns a term's block, which may be of a wider type than the term."""

    def _key(self, term: Term, pieces: Pieces) -> Hashable:
        return term, *(pieces[axis].key for axis in term.axes)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        self._points = self._points.new_child()
        yield
        self._known = self._known.parents
        self._points = self._points.parents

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
                is_zero = isinstance(start, int) and not start
                start = starts[d].array if is_zero else starts[d].array + start
            selection.append(pl.ds(start, size, stride) if size > 1 else start)
        return _Slice(self._refs[view], tuple(selection), present(axes_of(access.index), pieces))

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


def _is_scalar_work(term: Term, pieces: Pieces) -> bool:
    """Whether a term is a load, or integer arithmetic on single values, in these pieces."""
    if isinstance(term, LoadTerm | ConstantTerm):
        return True
    is_integer = term.dtype.kind in "iub" and not present(term.axes, pieces)
    return is_integer and isinstance(term, MapTerm | PositionTerm)
