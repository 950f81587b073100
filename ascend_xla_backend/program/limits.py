"""What single instructions require of their operands, beyond places, types and equal shapes.

The instruction table names these in its rows. Each describes the fault that it finds, if any. The
figures are those that the PTO headers assert for the A2 and A3.
"""

import math
from collections.abc import Callable

from ascend_xla_backend.program.dtypes import ceil_div, round_up, size_of
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction

Requirement = Callable[[Instruction], str | None]

MAX_REPEATS = 255  # of one machine instruction
MAX_REPEAT_STRIDE = 255  # blocks, from one repeat to the next
MAX_SIDE = 4095  # the most rows in a transfer, and the longest side of a matmul
MAX_L1_STRIDE = 2**16 - 1  # elements, between the rows of a load to L1
MAX_STRIDE = 2**31 - 1  # the same for any other transfer
MAX_GAP_BYTES = 2**32 - 1  # between the rows of a transfer to or from UB
ROW_BATCH = 240  # the rows that take their values from one broadcast of a column
SORT_RUN = 32  # the elements that TSORT32 sorts together
MERGE_WAYS = 4
INT4_REPEAT = 128  # a cast to or from int4 takes rows shorter than this, or a multiple of it
MAX_MERGE_RUN = 4095  # pairs
PATTERN_STEPS = {"P0101": 2, "P1010": 2, "P0001": 4, "P0010": 4, "P0100": 4, "P1000": 4}


def is_stride_legal(window: Window, buffer: str) -> bool:
    """Whether one transfer can move a window to or from a buffer. A single row has no stride."""
    if window.rows == 1:
        return True
    if buffer != "UB":
        return 0 < window.stride <= (MAX_L1_STRIDE if buffer == "L1" else MAX_STRIDE)
    # The machine takes the gap between rows, which has no sign. An edge may shorten the rows.
    _, valid = window.valid_extent
    columns = min(window.columns, valid) if isinstance(valid, int) else 0
    return columns <= window.stride <= min(MAX_STRIDE, MAX_GAP_BYTES // size_of(window.dtype))


def stride_fits_transfer(transfer: Instruction) -> str | None:
    [tile] = transfer.tiles
    stride = transfer.window.stride
    if is_stride_legal(transfer.window, tile.buffer):
        return None
    allowed = {
        "L1": f"1 to {MAX_L1_STRIDE:,} elements",
        "L0C": f"1 to {MAX_STRIDE:,} elements",
        "UB": "at least a row, and under both 2^31 elements and 4 GiB",
    }
    return f"has a row stride of {stride:,}; with {tile.buffer} it must be {allowed[tile.buffer]}"


def short_cube_sides(instruction: Instruction) -> str | None:
    is_long = any(x.buffer != "UB" and max(x.shape) > MAX_SIDE for x in instruction.tiles)
    return f"takes sides of up to {MAX_SIDE:,} on the cube" if is_long else None


def rows_fit_repeats(with_row: Instruction) -> str | None:
    """On a tile with no padding, the headers make each row one repeat, and check no field."""
    result = with_row.tiles[0]
    if result.columns < result.pitch or (result.rows <= MAX_REPEATS and _fits_repeat(result)):
        return None
    row_bytes = MAX_REPEAT_STRIDE * BLOCK_BYTES
    return f"takes up to {MAX_REPEATS} rows of {row_bytes:,} bytes, in a tile with no padding"


def whole_batches(with_column: Instruction) -> str | None:
    """The headers take a tall tile in batches, and round a last one that is nearly full up."""
    rows = with_column.tiles[0].rows
    is_rounded_up = rows > MAX_REPEATS and 0 < -rows % ROW_BATCH < 8
    return f"would pass the end of {rows} rows; use a multiple of 8" if is_rounded_up else None


def whole_int4_repeats(cast: Instruction) -> str | None:
    """The headers step from one repeat to the next as if a 4-bit element were a byte."""
    columns = max(tile.columns for tile in cast.tiles)
    if columns < INT4_REPEAT:
        fits = all(map(_fits_repeat, cast.tiles))
        return None if fits else f"takes a pitch of up to {MAX_REPEAT_STRIDE * BLOCK_BYTES:,} bytes"
    if columns % INT4_REPEAT or columns > MAX_REPEATS * INT4_REPEAT:
        return f"takes rows shorter than {INT4_REPEAT}, or up to {MAX_REPEATS} times that exactly"
    return None


def is_exact_scale(scale: float) -> bool:
    """Whether the Fixpipe holds a float32 exactly. It keeps 10 bits of the mantissa."""
    mantissa, _ = math.frexp(scale)
    return 2.0**-126 <= abs(scale) < 2.0**128 and (mantissa * 2**11).is_integer()


def _fits_repeat(tile: Tile) -> bool:
    return tile.rows == 1 or tile.pitch * size_of(tile.dtype) <= MAX_REPEAT_STRIDE * BLOCK_BYTES


def whole_strips_fit(transpose: Instruction) -> str | None:
    """The headers transpose strips of rows into the scratch, one block to a repeat."""
    result, source, scratch = transpose.tiles
    size = size_of(source.dtype)
    strip = 32 if size == 1 else 16
    if result.pitch % strip:  # then the scalar unit moves each element
        return None
    blocks = ceil_div(source.columns * size, BLOCK_BYTES)
    if source.rows % strip and blocks > MAX_REPEATS:
        return f"takes rows of up to {MAX_REPEATS} blocks, unless they come in strips of {strip}"
    needed = blocks * BLOCK_BYTES * round_up(source.rows, strip)
    is_enough = scratch.end - scratch.address >= needed
    return None if is_enough else f"needs {needed:,} bytes of scratch"


def equality_for_integers(compare: Instruction) -> str | None:
    is_ordered = compare.tiles[1].dtype == "i32" and compare.operands[-1] != "EQ"
    return "compares integers only for equality" if is_ordered else None


def count_within_a_word(shift: Instruction) -> str | None:
    count = shift.operands[-1]
    return "shifts by 0 to 31 bits" if isinstance(count, int) and not 0 <= count < 32 else None


def separate_result(instruction: Instruction) -> str | None:
    result, *sources = instruction.tiles
    overlaps = any(map(result.may_overlap, sources))
    return "needs a result that overlaps no source" if overlaps else None


def twice_as_wide(instruction: Instruction) -> str | None:
    result, source, *_ = instruction.tiles
    is_right = result.columns == 2 * source.columns
    return None if is_right else "needs a result with twice the columns of its source"


def half_as_wide(instruction: Instruction) -> str | None:
    result, source = instruction.tiles
    is_right = 2 * result.columns == source.columns
    return None if is_right else "needs a result with half the columns of its source"


def whole_patterns(gather: Instruction) -> str | None:
    result, source = gather.tiles
    step = PATTERN_STEPS.get(str(gather.operands[-1]))
    if step and source.columns != step * result.columns:
        return f"needs a source with {step} times the columns of its result"
    return None if result.columns == result.pitch else "needs a result with no padding"


def whole_runs(sort: Instruction) -> str | None:
    runs, rest = divmod(sort.tiles[1].columns, SORT_RUN)
    if runs > MAX_REPEATS and runs % MAX_REPEATS == 0:  # the headers skip the last of them
        return f"cannot sort a multiple of {MAX_REPEATS} runs"
    return f"sorts whole runs of {SORT_RUN} keys" if rest else None


def whole_merges(merge: Instruction) -> str | None:
    run = merge.operands[-1]
    if not isinstance(run, int) or run % SORT_RUN or not 0 < run <= MAX_MERGE_RUN:
        return f"merges runs of a constant multiple of {SORT_RUN} pairs, up to {MAX_MERGE_RUN}"
    merges, rest = divmod(merge.tiles[1].columns, 2 * run * MERGE_WAYS)
    if rest or merges > MAX_REPEATS:
        return f"takes from 1 to {MAX_REPEATS} whole groups of {MERGE_WAYS} runs"
    return None
