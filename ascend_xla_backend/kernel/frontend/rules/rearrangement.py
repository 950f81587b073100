"""Finds a direct way to the result of a chain of reshapes, slices and joins.

`x.reshape(n, -1, 2)[..., 0]` passes through many tiny tiles, and through memory. So each primitive
that only moves elements also notes where they came from. When a chain that was awkward arrives at
one tile, that is taken straight from its sources, and the steps between become dead code.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

from ascend_xla_backend.kernel.frontend.blocks import Block, Provenance, held_as, tile_shape
from ascend_xla_backend.kernel.frontend.interpreter import Context
from ascend_xla_backend.kernel.frontend.rules.lookup import as_words
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Value, is_aligned, spans
from ascend_xla_backend.program.program import natural_pitch

_Move = Callable[..., Block]  # a primitive's rule
_SHORT_REPEATS = (8, 16, 32)  # several of these fit one repeat of the vector unit
_MOST_TABLES = 4  # of positions, each of which is a constant as large as a piece of the result


def rearranges(move: Callable[..., np.ndarray]) -> Callable[[_Move], _Move]:
    """Marks a rule that only moves elements, as `move(shape, *arrays, **params)` does in NumPy."""

    def decorate(rule: _Move) -> _Move:
        def lower(context: Context, *operands: Block, **params: Any) -> Block:
            result = rule(context, *operands, **params)
            inputs = [x.provenance or _own_provenance(x) for x in operands]
            sources = tuple(source for each in inputs for source in each.sources)

            @cache
            def positions() -> np.ndarray:
                sizes = [sum(prod(source.shape) for source in each.sources) for each in inputs]
                starts = np.cumsum([0, *sizes[:-1]])
                arrays = (x.positions() + start for x, start in zip(inputs, starts, strict=True))
                return move(result.shape, *arrays, **params)

            has_multiplied = result.values.size > sum(source.values.size for source in sources)
            is_awkward = has_multiplied or _is_reloaded(result.first)
            is_awkward |= any(each.is_awkward for each in inputs)
            if not is_awkward or result.values.size > 1 or not isinstance(result.first, Op):
                return replace(result, provenance=Provenance(sources, positions, is_awkward))
            direct = _directly(context, sources, positions().reshape(tile_shape(result.shape)))
            return Block.of(direct or result.first, result.dtype, result.shape)

        return lower

    return decorate


def _own_provenance(x: Block) -> Provenance:
    return Provenance((x,), lambda: np.arange(prod(x.shape)).reshape(x.shape), is_awkward=False)


def _is_reloaded(value: Value) -> bool:
    while isinstance(value, Op) and value.kind in (Kind.TRANSPOSE, Kind.CONCAT, Kind.CONVERT):
        value = value.tiles[0]
    is_load = isinstance(value, Op) and value.kind is Kind.LOAD
    return isinstance(value, Op) and is_load and value.window.tensor.role == "temporary"


def _directly(context: Context, sources: Sequence[Block], positions: np.ndarray) -> Op | None:
    """The elements at `positions` in the sources, if there is a quick way to them."""
    builder = context.builder
    widths = {tile_shape(source.shape)[1] for source in sources}
    if len(widths) > 1 or 0 in (prod(source.shape) for source in sources):
        return None
    tiles = [x.tile(builder, index) for x in sources for index in np.ndindex(x.values.shape)]
    table = builder.concat(tiles, 0)
    rows, columns = np.divmod(positions, table.shape[1])
    if _steps_by(rows, 1, 0) and _steps_by(columns, 0, 1):
        return builder.slice(table, int(rows[0, 0]), int(columns[0, 0]), *positions.shape)
    if positions.shape[1] == 1 or (np.diff(positions) == 1).all():  # transfers move rows well
        return None
    words = as_words(builder, table)
    result = None
    if _steps_by(rows, 1, 0) and (columns == columns[0]).all():
        strip = builder.slice(words, int(rows[0, 0]), 0, len(rows), words.shape[1])
        result = _strided(builder, strip, columns[0]) or _repeated(builder, strip, columns[0])
    result = result or _gathered(context, words, rows, columns)
    return result and builder.convert(result, held_as(sources[0].dtype))


def _steps_by(array: np.ndarray, down: int, across: int) -> bool:
    return bool((np.diff(array, axis=0) == down).all() and (np.diff(array, axis=1) == across).all())


def _strided(builder: Builder, x: Op, columns: np.ndarray) -> Op | None:
    """Every second or fourth column, if those are what `columns` lists."""
    first = int(columns[0])
    for step in (2, 4):
        is_whole = x.shape[1] == step * len(columns) and is_aligned(len(columns), x.dtype)
        if is_whole and np.array_equal(columns, np.arange(first, x.shape[1], step)):
            return builder.stride(x, first, step)
    return None


def _repeated(builder: Builder, x: Op, columns: np.ndarray) -> Op | None:
    """Each column several times, if that is what `columns` lists."""
    rows, width = x.shape
    times = len(columns) // width
    if not (is_aligned(times, x.dtype) and np.array_equal(columns, np.arange(width).repeat(times))):
        return None
    if times in _SHORT_REPEATS and is_aligned(width, x.dtype):
        return builder.emit(Kind.REPEAT, [x], (rows, width * times), x.dtype)
    lines = builder.transpose(x)
    each = (builder.transpose(builder.slice(lines, column, 0, 1, rows)) for column in range(width))
    return builder.concat([builder.expand(column, (rows, times), x.dtype) for column in each], 1)


def _gathered(context: Context, table: Op, rows: np.ndarray, columns: np.ndarray) -> Op | None:
    """Gathers a strip of the result at a time, each from the rows of the table that it needs."""
    builder = context.builder
    pitch = natural_pitch(table.shape[1], table.dtype)
    height = min(len(rows), context.largest_tile // natural_pitch(rows.shape[1], "i32"))

    def needed(height: int) -> list[np.ndarray]:
        return [np.unique(rows[start : start + height]) for start in range(0, len(rows), height)]

    while height and max(map(len, needed(height))) * pitch > context.largest_tile:
        height //= 2
    if not height:
        return None
    strips = [slice(start, start + size) for start, size in spans(len(rows), height)]
    used_rows = needed(height)
    positions = [
        np.searchsorted(used, rows[strip]) * pitch + columns[strip]
        for strip, used in zip(strips, used_rows, strict=True)
    ]
    if len({each.tobytes() for each in positions}) > _MOST_TABLES:
        return None
    gathered = [
        builder.gather(_rows_of(builder, table, used), builder.constant(each, "i32"))
        for used, each in zip(used_rows, positions, strict=True)
    ]
    return builder.concat(gathered, 0)


def _rows_of(builder: Builder, table: Op, rows: np.ndarray) -> Op:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    parts = [builder.slice(table, int(run[0]), 0, len(run), table.shape[1]) for run in runs]
    return builder.concat(parts, 0)
