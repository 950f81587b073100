"""What single instructions require of their operands, beyond places, types and equal shapes.

The instruction table names these in its rows. Each describes the fault that it finds, if any. The
figures are those that the PTO headers assert for the A2 and A3.
"""

from collections.abc import Callable

from ascend_xla_backend.program.program import Instruction

Requirement = Callable[[Instruction], str | None]

MAX_REPEATS = 255  # of one machine instruction
SORT_RUN = 32  # the elements that TSORT32 sorts together
MERGE_WAYS = 4
INT4_REPEAT = 128  # a cast to or from int4 takes rows shorter than this, or a multiple of it
MAX_MERGE_RUN = 4095  # pairs
PATTERN_STEPS = {"P0101": 2, "P1010": 2, "P0001": 4, "P0010": 4, "P0100": 4, "P1000": 4}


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
    return f"sorts whole runs of {SORT_RUN} keys" if sort.tiles[1].columns % SORT_RUN else None


def whole_merges(merge: Instruction) -> str | None:
    run = merge.operands[-1]
    if not isinstance(run, int) or run % SORT_RUN or not 0 < run <= MAX_MERGE_RUN:
        return f"merges runs of a constant multiple of {SORT_RUN} pairs, up to {MAX_MERGE_RUN}"
    merges, rest = divmod(merge.tiles[1].columns, 2 * run * MERGE_WAYS)
    if rest or merges > MAX_REPEATS:
        return f"takes from 1 to {MAX_REPEATS} whole groups of {MERGE_WAYS} runs"
    return None
