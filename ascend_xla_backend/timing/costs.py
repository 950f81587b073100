"""What each statement costs, in cycles. The engine adds the traffic with global memory."""

from functools import lru_cache
from typing import Any, NamedTuple

from ascend_xla_backend.chip import Chip, Speeds
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.instructions import INSTRUCTIONS
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Tile, fractal_side
from ascend_xla_backend.program.scalars import AffineExpr
from ascend_xla_backend.timing.expansion import BARRIER, REPEAT_BYTES, expand


class Cost(NamedTuple):
    issue: float  # of the scalar unit
    work: float = 0  # until the pipe can start the next
    latency: float = 0  # from then until the result is there
    rate: float = 0  # the most bytes a cycle that it moves to or from global memory
    slots: int = 1  # in the pipe's queue
    holds_issue: bool = False  # whether the scalar unit takes part, and so must wait for its end
    ideal: float = 0  # its arithmetic, at the unit's peak rate


def cost_of(statement: Let | Instruction, chip: Chip) -> Cost:
    name, operands, speeds = statement.name, statement.operands, chip.speeds
    if name == "GETVALUE":
        return Cost(speeds.scalar_read_cycles)
    if name not in INSTRUCTIONS:
        is_slow = name in ("div", "rem", "fdiv") and not isinstance(operands[1], int)
        sums = sum(max(0, _terms(x) - 1) for x in operands)
        return Cost((speeds.scalar_divide_cycles if is_slow else 1) + sums)
    if name in ("TLOAD", "TSTORE"):
        return _transfer(operands, speeds)
    if isinstance(operands[0], Tile) and operands[0].buffer == "UB":
        return _vector(Instruction(name, operands), chip)
    return _cube(name, operands, speeds)


def _terms(x: object) -> int:
    if isinstance(x, Window):
        return sum(map(_terms, (x.offset, x.valid_rows, x.valid_columns)))
    return len(x.terms) if isinstance(x, AffineExpr) else 0


def _transfer(operands: tuple[Any, ...], speeds: Speeds) -> Cost:
    destination, source = operands
    if isinstance(source, Window):
        rate = speeds.l2_read_rate
    else:
        rate = speeds.ub_store_rate if source.buffer == "UB" else speeds.l0c_store_rate
    issue = speeds.issue_cycles + _terms(destination) + _terms(source)
    return Cost(issue, speeds.transfer_cycles, speeds.memory_latency_cycles, rate)


def _cube(name: str, operands: tuple[Any, ...], speeds: Speeds) -> Cost:
    result, issue = operands[0], speeds.issue_cycles
    if name == "TEXTRACT":
        rate = speeds.l0a_rate if result.buffer == "L0A" else speeds.l0b_rate
        return Cost(issue, speeds.extract_cycles + _fractal_bytes(result) / rate)
    if name == "TMOV":
        return Cost(
            issue, speeds.l0c_move_cycles + _fractal_bytes(operands[1]) / speeds.l0c_move_rate
        )
    left = operands[1]
    passes = 2 if left.dtype == "f32" else 1
    sides = (
        result.rows / 16,
        result.columns / 16,
        left.columns * size_of(left.dtype) / BLOCK_BYTES,
    )
    m, n, k = (-(-side // 1) for side in sides)
    work = m * n * k * passes + speeds.matmul_cycles
    ideal = sides[0] * sides[1] * sides[2] * passes
    return Cost(issue, work, speeds.matmul_latency_cycles, ideal=ideal)


def _fractal_bytes(tile: Tile) -> int:
    side = fractal_side(tile.dtype)
    return round_up(tile.rows, side) * round_up(tile.columns, side) * size_of(tile.dtype)


@lru_cache(maxsize=2**14)
def _vector(instruction: Instruction, chip: Chip) -> Cost:
    """A batch's latency is paid at the next barrier, or overlaps whatever follows."""
    speeds = chip.speeds
    work = latency = on_scalar_unit = slowest = 0.0
    count = 0
    for batch in expand(instruction):
        if batch is BARRIER:
            work, latency = work + latency, 0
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
