"""Ranks the float32 keys of each row, on the chip's sorting and merging instructions.

TSORT32 sorts runs of 32 keys into (key, position) pairs, and TMRGSORT merges runs four at a time.
Both are stable. When only the best k are wanted, each run is cut short before the next round.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive

from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, rule
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, spans
from ascend_xla_backend.program.dtypes import ceil_div, round_up
from ascend_xla_backend.program.limits import MERGE_WAYS, SORT_RUN

_BLOCK = 8  # keys or positions in 32 bytes
_LONGEST_ROW = 8192  # the last merge takes runs of a quarter of this
_PADDING_PAIR = np.array([-np.inf, 0], np.float32).view(np.int32)  # it sorts after any real key

_rank_p = Primitive("ascend_rank")
_rank_p.def_abstract_eval(lambda keys, *, k: ShapedArray((keys.shape[0], k), jnp.int32))


def rank(keys: Array, k: int) -> Array:
    """Returns the columns of each row's k largest keys, in order, for use in a decomposition.

    Ties go to the earlier column. No key may be NaN, and no row longer than `longest_row`.
    """
    columns: Array = _rank_p.bind(keys, k=k)
    return columns


def longest_row(context: Context) -> int:
    """Returns the most keys that can be ranked at once."""
    return min(_LONGEST_ROW, _merged_length(context.largest_tile + 1) // MERGE_WAYS)


def _merged_length(keys: int) -> int:
    """The length of the one run that merging makes of so many keys, with its padding."""
    length = SORT_RUN
    while length < keys:
        length *= MERGE_WAYS
    return length


@dataclass(frozen=True)
class _Runs:
    """Sorted runs of pairs: `count` runs of `length` for each row, all in one line of words."""

    pairs: Op
    count: int
    length: int


@rule(_rank_p.name)
def _rank(context: Context, keys: Block, *, k: int) -> Block:
    builder = context.builder
    tile = keys.tile(builder)
    rows, columns = tile.shape
    height = max(1, context.largest_tile // (2 * _merged_length(columns)))  # as pairs
    strips = [
        _Ranker(builder, size, k).rank(builder.slice(tile, row, 0, size, columns))
        for row, size in spans(rows, height)
    ]
    return Block.of(builder.concat(strips, 0), "i32", context.shape)


class _Ranker:
    """Ranks a few rows at once."""

    def __init__(self, builder: Builder, rows: int, k: int) -> None:
        self.builder = builder
        self.rows = rows
        self.k = k

    def rank(self, keys: Op) -> Op:
        builder = self.builder
        width = round_up(keys.shape[1], SORT_RUN)
        positions = builder.constant(np.tile(np.arange(width), (self.rows, 1)), "i32")
        runs = self._sort(keys, positions)
        while runs.count > 1:
            # Sorting what is left again is quicker than merging, if that is at most half.
            runs = self._sort_best(runs) if 2 * self.k <= SORT_RUN else self._merge(runs)
        best = self._cut(runs, round_up(self.k, _BLOCK))
        return builder.slice(self._field(best, 1), 0, 0, self.rows, self.k)

    def _sort(self, keys: Op, positions: Op) -> _Runs:
        width = round_up(keys.shape[1], SORT_RUN)
        keys = self._padded(keys, width, np.array([-np.inf], np.float32))
        positions = self._padded(positions, width, np.zeros(1, np.int32))
        lines = [self._as_line(keys), self._as_line(positions)]
        pairs = self.builder.emit(Kind.SORT, lines, (1, 2 * self.rows * width), "i32")
        return _Runs(pairs, width // SORT_RUN, SORT_RUN)

    def _sort_best(self, runs: _Runs) -> _Runs:
        best = self._cut(runs, round_up(self.k, _BLOCK))
        return self._sort(self.builder.bitcast(self._field(best, 0), "f32"), self._field(best, 1))

    def _merge(self, runs: _Runs) -> _Runs:
        builder = self.builder
        runs = self._cut(runs, round_up(self.k, SORT_RUN))
        count = ceil_div(runs.count, MERGE_WAYS)
        by_row = builder.reshape(runs.pairs, (self.rows, 2 * runs.count * runs.length))
        width = 2 * count * MERGE_WAYS * runs.length
        pairs = self._as_line(self._padded(by_row, width, _PADDING_PAIR))
        merged = builder.emit(Kind.MERGE, [pairs, runs.length], pairs.shape, "i32")
        return _Runs(merged, count, MERGE_WAYS * runs.length)

    def _cut(self, runs: _Runs, length: int) -> _Runs:
        """Keeps at most the first `length` pairs of each run."""
        if length >= runs.length:
            return runs
        count = self.rows * runs.count
        by_run = self.builder.reshape(runs.pairs, (count, 2 * runs.length))
        kept = self.builder.slice(by_run, 0, 0, count, 2 * length)
        return _Runs(self._as_line(kept), runs.count, length)

    def _field(self, runs: _Runs, field: int) -> Op:
        """The bits of each row's keys (field 0), or its positions (field 1)."""
        line = self.builder.stride(runs.pairs, field, 2)
        return self.builder.reshape(line, (self.rows, runs.count * runs.length))

    def _padded(self, x: Op, width: int, pattern: np.ndarray) -> Op:
        repeats = (width - x.shape[1]) // len(pattern)
        if not repeats:
            return x
        padding = self.builder.constant(np.tile(pattern, (self.rows, repeats)), x.dtype)
        return self.builder.concat([x, padding], 1)

    def _as_line(self, x: Op) -> Op:
        return self.builder.reshape(x, (1, x.shape[0] * x.shape[1]))
