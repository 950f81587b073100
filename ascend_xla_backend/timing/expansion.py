"""The machine instructions that each vector instruction of PTO becomes on the A2 and A3.

This follows the PTO headers, for tiles as the exporter declares them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.instructions import DEFINITIONS, Expansion
from ascend_xla_backend.program.limits import SORT_RUN
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Operand, Tile
from ascend_xla_backend.timing.banks import Stream, conflict_share

REPEAT_BYTES = 256
REPEAT_BLOCKS = REPEAT_BYTES // BLOCK_BYTES
MAX_FIELD = 255  # the most repeats in a strided instruction, and its longest stride in blocks
_SPREAD_ROWS = 240  # a column too long for the headers' scratch is spread this much at a time
# These float32 shapes are reduced block by block, which is much faster than repeat by repeat.
_BLOCK_REDUCED = ((64, 128), (32, 256), (16, 512), (8, 1024))


class Batch(NamedTuple):
    """One machine operation, issued `times` times with `repeats` repeats each."""

    operation: str
    times: int
    repeats: int
    conflicts: float = 0  # the share of repeats that meet a bank conflict
    masked: bool = False  # whether its repeats are partly empty
    chained: bool = False  # whether each waits for the one before


BARRIER = Batch("barrier", 1, 0)
Batches = Iterator[Batch]


def expand(instruction: Instruction) -> list[Batch]:
    """Lists the machine instructions of one instruction on the V pipe."""
    work = DEFINITIONS[instruction.name].work
    assert work, f"{instruction.name} does not run on the vector unit"
    batches = _RULES[work.expansion](work.operation, *instruction.operands)
    return [batch for batch in batches if batch.times]


def _row_bytes(tile: Tile) -> int:
    return tile.columns * size_of(tile.dtype)


def _pitch_bytes(tile: Tile) -> int:
    return tile.pitch * size_of(tile.dtype)


def _row_repeats(tile: Tile) -> int:
    return ceil_div(_row_bytes(tile), REPEAT_BYTES)


def _is_dense(*tiles: Tile) -> bool:
    return all(tile.rows == 1 or tile.pitch == tile.columns for tile in tiles)


def _can_stride(*tiles: Tile) -> bool:
    return all(_pitch_bytes(tile) <= MAX_FIELD * BLOCK_BYTES for tile in tiles)


def _stream(tile: Tile) -> Stream:
    width = min(REPEAT_BLOCKS, ceil_div(_row_bytes(tile), BLOCK_BYTES))
    return Stream(tile.address, _pitch_bytes(tile), width)


def _pieces(count: int, most: int) -> list[int]:
    return [min(most, count - start) for start in range(0, count, most)]


# Three ways to cover a tile.


def _as_one_line(operation: str, tile: Tile, conflicts: float = 0) -> Batches:
    repeats = ceil_div(tile.rows * _row_bytes(tile), REPEAT_BYTES)
    yield Batch(operation, 1, repeats, conflicts, bool(tile.rows * _row_bytes(tile) % REPEAT_BYTES))


def _row_by_row(operation: str, tile: Tile, conflicts: float = 0) -> Batches:
    masked = bool(_row_bytes(tile) % REPEAT_BYTES)
    yield Batch(operation, tile.rows, _row_repeats(tile), conflicts, masked)


def _strip_by_strip(operation: str, tile: Tile, conflicts: float = 0) -> Batches:
    """One instruction for each 256 bytes of columns, with a repeat for each row."""
    masked = bool(_row_bytes(tile) % REPEAT_BYTES)
    for rows in _pieces(tile.rows, MAX_FIELD):
        yield Batch(operation, _row_repeats(tile), rows, conflicts, masked)


# The rules. Each takes its machine operation, and then the instruction's operands.


def _elementwise(operation: str, result: Tile, *operands: Operand) -> Batches:
    sources = [x for x in operands if isinstance(x, Tile)]
    streams = [_stream(x) for x in (result, *sources)]
    is_narrow = _pitch_bytes(result) < REPEAT_BYTES and result.rows <= MAX_FIELD
    if _is_dense(result, *sources) and not (is_narrow and len(sources) == 2):
        width = min(REPEAT_BLOCKS, ceil_div(result.rows * _row_bytes(result), BLOCK_BYTES))
        cover = _as_one_line
        streams = [Stream(x.address, REPEAT_BYTES, width) for x in streams]
    elif _pitch_bytes(result) // REPEAT_BYTES < result.rows <= MAX_FIELD:
        cover = _strip_by_strip if _can_stride(result, *sources) else _row_by_row
    else:
        cover = _strip_by_strip if _row_bytes(result) < REPEAT_BYTES else _row_by_row
    return cover(operation, result, conflict_share(streams[0], streams[1:], result.rows))


def _divide_with_scalar(operation: str, result: Tile, *operands: Operand) -> Batches:
    yield from _elementwise("fill", result)
    yield BARRIER
    yield from _elementwise(operation, result, *operands)


def _fill(operation: str, result: Tile, _: Operand) -> Batches:
    yield Batch(operation, 1, ceil_div(result.rows * _pitch_bytes(result), REPEAT_BYTES))


def _copy(operation: str, result: Tile, source: Tile) -> Batches:
    cover = _as_one_line if _is_dense(result, source) else _row_by_row
    return cover(operation, result, conflict_share(_stream(result), [_stream(source)], result.rows))


def _convert(operation: str, result: Tile, source: Tile, _: Operand) -> Batches:
    """Whole repeats go row by row, even in a dense tile, and what is left goes as one strip."""
    whole, rest = divmod(max(_row_bytes(result), _row_bytes(source)), REPEAT_BYTES)
    yield Batch(operation, result.rows * bool(whole), whole)
    for rows in _pieces(result.rows, MAX_FIELD):
        yield Batch(operation, bool(rest), rows, masked=True)


def _with_column(operation: str, result: Tile, source: Tile, _: Tile) -> Batches:
    """Each value of the column is first spread over a block of the headers' scratch."""
    streams = [_stream(source), Stream(3 * 2**16, BLOCK_BYTES, 1)]
    conflicts = conflict_share(_stream(result), streams, result.rows)
    if result.rows > MAX_FIELD:
        for rows in _pieces(result.rows, _SPREAD_ROWS):
            yield from (Batch("spread", 1, ceil_div(rows, REPEAT_BLOCKS)), BARRIER)
            yield from _strip_by_strip(operation, replace(result, rows=rows), conflicts)
            yield from [BARRIER] * (rows == _SPREAD_ROWS)
        return
    yield from (Batch("spread", 1, ceil_div(result.rows, REPEAT_BLOCKS)), BARRIER)
    is_wide = _row_bytes(result) // REPEAT_BYTES > result.rows or not _can_stride(result, source)
    yield from (_row_by_row if is_wide else _strip_by_strip)(operation, result, conflicts)


def _with_row(operation: str, result: Tile, source: Tile, row: Tile) -> Batches:
    streams = [_stream(source), _stream(row)._replace(pitch=0)]
    conflicts = conflict_share(_stream(result), streams, result.rows)
    return (_strip_by_strip if _is_dense(result) else _row_by_row)(operation, result, conflicts)


def _broadcast_column(operation: str, result: Tile, _: Tile) -> Batches:
    """The scalar unit reads each value, and fills a row with it."""
    yield Batch("scalar", result.rows, 1)
    yield Batch(operation, 1, result.rows * _row_repeats(result))


def _broadcast_row(operation: str, result: Tile, _: Tile) -> Batches:
    return _row_by_row(operation, result)


def _reduce_rows(operation: str, result: Tile, source: Tile, _: Tile) -> Batches:
    rows = source.rows
    repeats = _row_repeats(source)
    if source.dtype == "i32":  # a block at a time, and the scalar unit adds up the last
        blocks = ceil_div(_row_bytes(source), BLOCK_BYTES)
        yield Batch(operation, rows * (blocks + 1), 1, chained=True)
        yield Batch("scalar", rows * (REPEAT_BLOCKS + 1), 1)
        return
    is_plain = source.dtype == "f32" and _is_dense(source) and rows == result.pitch
    if is_plain and source.shape in _BLOCK_REDUCED:
        yield from (Batch(f"block_{operation}", 1, rows * repeats), BARRIER)
        while repeats > 1:
            repeats //= 2
            yield from (Batch(operation, 1, rows * repeats // REPEAT_BLOCKS, 1), BARRIER)
        yield from (Batch(f"block_{operation}", 1, rows // REPEAT_BLOCKS), BARRIER)
        return
    fold = Batch(operation, 1, rows) if _can_stride(source) else Batch(operation, rows, 1)
    yield from (fold, BARRIER) * (repeats - 1)
    masked = bool(_row_bytes(source) % REPEAT_BYTES)
    yield from (Batch(f"repeat_{operation}", 1, rows, masked=masked), BARRIER)


def _reduce_columns(operation: str, result: Tile, source: Tile, *_: Tile) -> Batches:
    total = _stream(result)._replace(pitch=0)
    conflicts = conflict_share(total, [total, _stream(source)], source.rows)
    yield from (Batch("copy", 1, _row_repeats(source)), BARRIER)
    yield Batch(operation, source.rows - 1, _row_repeats(source), conflicts, chained=True)


def _transpose(operation: str, result: Tile, source: Tile, _: Tile) -> Batches:
    side = 32 if size_of(source.dtype) == 1 else 16
    if result.pitch % side:  # the scalar unit moves every element
        yield Batch("scalar", 2 * source.rows * source.columns, 1)
        return
    strips = ceil_div(_row_bytes(source), BLOCK_BYTES)
    passes = 4 if side == 32 else 1
    yield Batch(operation, strips * passes * (source.rows >= side), source.rows // side)
    yield Batch(operation, passes * bool(source.rows % side), strips)
    yield from (BARRIER, Batch("copy", 1, result.rows * _row_repeats(result)))


def _compare(operation: str, _: Tile, source: Tile, *__: Operand) -> Batches:
    yield Batch(operation, source.rows, ceil_div(_pitch_bytes(source), REPEAT_BYTES))


def _select(operation: str, result: Tile, *_: Tile) -> Batches:
    """Each row's mask is named in a register, with a barrier on either side."""
    yield Batch("fill", result.rows, 1, chained=True)
    yield Batch(operation, result.rows, _row_repeats(result), chained=True)


def _gather(operation: str, result: Tile, *_: Tile) -> Batches:
    """Each row's positions become byte offsets, which the gather must wait for."""
    repeats = _row_repeats(result)
    for _row in range(result.rows):
        yield from (Batch("multiply_by_scalar", 1, repeats), BARRIER, Batch(operation, 1, repeats))


def _gather_pattern(operation: str, _: Tile, source: Tile, __: Operand) -> Batches:
    return _as_one_line(operation, source)


def _scatter(operation: str, result: Tile, values: Tile, _: Tile) -> Batches:
    """After a fill with zeros, the scalar unit reads each position and value, and writes one."""
    yield from _fill(operation, result, 0)
    yield from (BARRIER, Batch("scalar", 3 * values.rows * values.columns, 1))


def _sort(operation: str, _: Tile, keys: Tile, __: Tile) -> Batches:
    for repeats in _pieces(keys.columns // SORT_RUN, MAX_FIELD):
        yield from (Batch(operation, 1, repeats), BARRIER)


def _merge(operation: str, result: Tile, *_: Operand) -> Batches:
    return _as_one_line(operation, result)


_RULES: dict[Expansion, Callable[..., Batches]] = {
    Expansion.ELEMENTWISE: _elementwise,
    Expansion.DIVIDE_WITH_SCALAR: _divide_with_scalar,
    Expansion.FILL: _fill,
    Expansion.COPY: _copy,
    Expansion.CONVERT: _convert,
    Expansion.WITH_COLUMN: _with_column,
    Expansion.WITH_ROW: _with_row,
    Expansion.BROADCAST_COLUMN: _broadcast_column,
    Expansion.BROADCAST_ROW: _broadcast_row,
    Expansion.REDUCE_ROWS: _reduce_rows,
    Expansion.REDUCE_COLUMNS: _reduce_columns,
    Expansion.TRANSPOSE: _transpose,
    Expansion.COMPARE: _compare,
    Expansion.SELECT: _select,
    Expansion.GATHER: _gather,
    Expansion.GATHER_PATTERN: _gather_pattern,
    Expansion.SCATTER: _scatter,
    Expansion.SORT: _sort,
    Expansion.MERGE: _merge,
}
