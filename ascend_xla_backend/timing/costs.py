"""What each statement costs, in cycles and in code. The engine adds traffic with global memory."""

from dataclasses import replace
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

from ascend_xla_backend.chip import Chip, Speeds
from ascend_xla_backend.program.code_size import code_bytes
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.instructions import DEFINITIONS, form_of, pipe_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Operand, Tile, fractal_side
from ascend_xla_backend.program.scalars import AffineExpr
from ascend_xla_backend.timing.expansion import BARRIER, REPEAT_BYTES, expand


class Cost(NamedTuple):
    """The cycles that one statement takes, in the order of native/run.h."""

    issue: float  # of the scalar unit
    work: float = 0  # until the pipe can start the next
    latency: float = 0  # from then until the result is there
    rate: float = 0  # the most bytes a cycle that it moves to or from global memory
    slots: int = 1  # in the pipe's queue
    holds_issue: bool = False  # whether the scalar unit takes part, and so must wait for its end
    ideal: float = 0  # its arithmetic, at the unit's peak rate


def cost_of(statement: Let | Instruction, chip: Chip) -> Cost:
    """Returns a statement's cost. Each pipe has one formula, whose figures are the chip's."""
    speeds = chip.speeds
    if isinstance(statement, Let) or statement.name not in DEFINITIONS:
        return _scalar(statement, speeds)
    if statement.name == "PRINT":  # only the emulator prints
        return Cost(0)
    form = form_of(statement)
    assert form, "the Program has not been checked"
    if any(isinstance(operand, Window) for operand in statement.operands):
        return _transfer(statement, speeds)
    match form.pipe:
        case "S":
            return Cost(speeds.scalar_read_cycles)
        case "V":
            return _vector(replace(statement, source=None), chip)  # so that the cache finds more
        case "MTE1":
            result, _ = statement.tiles
            rate = speeds.l0a_rate if result.buffer == "L0A" else speeds.l0b_rate
            return Cost(speeds.issue_cycles, speeds.extract_cycles + _fractal_bytes(result) / rate)
        case "FIX":
            _, source = statement.tiles
            moving = _fractal_bytes(source) / speeds.l0c_move_rate
            return Cost(speeds.issue_cycles, speeds.l0c_move_cycles + moving)
        case "M":
            return _matmul(statement, speeds)
    raise AssertionError(f"{statement.name} has no cost on {form.pipe}")


def start_up_cycles(instruction: Instruction, chip: Chip) -> float:
    """Returns the cycles of a vector instruction that would not grow if its tiles did."""
    batches = [x for x in expand(instruction) if x is not BARRIER and x.operation != "scalar"]
    return sum(chip.vector_cost(x.operation).latency_cycles for x in batches if not x.chained)


def size_of_code(statement: Let | Instruction) -> int:
    """Returns the bytes of machine code that a statement takes in the instruction cache."""
    if isinstance(statement, Let) or statement.name not in DEFINITIONS:
        return code_bytes(instructions=1 + _additions(statement))
    if statement.name == "PRINT":
        return 0
    if pipe_of(statement) == "V":
        return _size_of_vector_code(replace(statement, source=None))
    return code_bytes(operations=1, instructions=sum(map(_terms, statement.operands)))


@lru_cache(maxsize=2**14)
def _size_of_vector_code(instruction: Instruction) -> int:
    """A batch is one loop, and so are batches that are alike."""
    batches = set(expand(instruction))
    return code_bytes(operations=len(batches - {BARRIER}), instructions=BARRIER in batches)


def _scalar(statement: Let | Instruction, speeds: Speeds) -> Cost:
    """Costs scalar code, a jump or a flag: a cycle, and one for each addition in an operand."""
    operands = statement.operands
    is_slow = statement.name in ("div", "rem", "fdiv") and not isinstance(operands[1], int)
    return Cost((speeds.scalar_divide_cycles if is_slow else 1) + _additions(statement))


def _additions(statement: Let | Instruction) -> int:
    return sum(max(0, _terms(operand) - 1) for operand in statement.operands)


def _terms(operand: Operand | None) -> int:
    if isinstance(operand, Window):
        return sum(map(_terms, (operand.offset, operand.valid_rows, operand.valid_columns)))
    return len(operand.terms) if isinstance(operand, AffineExpr) else 0


def _transfer(instruction: Instruction, speeds: Speeds) -> Cost:
    source = instruction.operands[1]
    if isinstance(source, Tile):
        rate = speeds.ub_store_rate if source.buffer == "UB" else speeds.l0c_store_rate
    else:
        rate = speeds.l2_read_rate
    issue = speeds.issue_cycles + _terms(instruction.window)
    transfers = ceil(instruction.window.rows / instruction.tiles[0].rows)  # 1, but for a prefetch
    return Cost(issue, transfers * speeds.transfer_cycles, speeds.memory_latency_cycles, rate)


def _matmul(instruction: Instruction, speeds: Speeds) -> Cost:
    """Costs a cycle for each product of fractals, or two in float32."""
    result, left, _ = instruction.tiles
    passes = 2 if left.dtype == "f32" else 1
    depth = left.columns * size_of(left.dtype) / BLOCK_BYTES
    fractals = (result.rows / 16, result.columns / 16, depth)
    work = prod(map(ceil, fractals)) * passes + speeds.matmul_cycles
    ideal = prod(fractals) * passes
    return Cost(speeds.issue_cycles, work, speeds.matmul_latency_cycles, ideal=ideal)


def _fractal_bytes(tile: Tile) -> int:
    side = fractal_side(tile.dtype)
    return round_up(tile.rows, side) * round_up(tile.columns, side) * size_of(tile.dtype)


@lru_cache(maxsize=2**14)
def _vector(instruction: Instruction, chip: Chip) -> Cost:
    """Costs a vector instruction. A batch's latency is paid at a barrier, or else is hidden."""
    speeds = chip.speeds
    work = latency = on_scalar_unit = slowest = 0.0
    count = 0
    for batch in expand(instruction):
        if batch is BARRIER:
            work = work + latency
            latency = 0
            continue
        if batch.operation == "scalar":
            on_scalar_unit += batch.times * speeds.scalar_read_cycles
            continue
        slope, fixed = chip.vector_cost(batch.operation)
        each = batch.repeats * max(slope, 1 + batch.conflicts)
        spacing = (
            each + speeds.vector_chain_cycles
            if batch.chained
            else max(each, speeds.vector_interval_cycles)
        )
        work += batch.times * spacing + speeds.vector_mask_cycles * batch.masked
        latency = 0 if batch.chained else max(0, fixed + each - spacing)
        count += batch.times
        slowest = max(slowest, 1 if batch.operation.startswith("repeat") else slope)
    tiles = (x for x in instruction.operands[:2] if isinstance(x, Tile))
    repeats = max(x.rows * x.columns * size_of(x.dtype) for x in tiles) / REPEAT_BYTES
    count = max(count, 1)
    return Cost(
        count * speeds.issue_cycles,
        work + on_scalar_unit,
        latency,
        slots=min(count, chip.queue_depth),
        holds_issue=on_scalar_unit > 0,
        ideal=repeats * max(slowest, 1),
    )
