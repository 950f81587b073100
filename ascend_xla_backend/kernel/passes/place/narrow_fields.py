"""Splits a vector core's instruction if its rows or its stride overflow a field of the machine's.

The cube's strides are settled earlier, by `offload_matmuls`.
"""

from dataclasses import replace

from ascend_xla_backend.kernel.ir.machine import MachineOp
from ascend_xla_backend.kernel.ir.operations import spans
from ascend_xla_backend.program import limits
from ascend_xla_backend.program.control import BasicBlock, Body, Let, map_basic_blocks
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.instructions import DEFINITIONS
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Operand


def fit_fields(body: Body[MachineOp]) -> Body[MachineOp]:
    def fit_block(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
        return tuple(piece for statement in block for piece in _pieces(statement))

    return map_basic_blocks(body, fit_block)


def _pieces(statement: Let | MachineOp) -> list[Let | MachineOp]:
    if not isinstance(statement, Instruction):
        return [statement]
    if _breaks(statement, limits.stride_fits_transfer):
        rows, columns = statement.window.shape
        return [_part(statement, row, 0, 1, columns) for row in range(rows)]
    if not _breaks(statement, limits.rows_fit_repeats):
        return [statement]
    rows, columns = statement.tiles[0].shape
    if rows > limits.MAX_REPEATS:
        bands = spans(rows, limits.MAX_REPEATS)
        return [_part(statement, row, 0, height, columns) for row, height in bands]
    halves = spans(columns, round_up(columns // 2, BLOCK_BYTES))  # each is a tile with padding
    return [_part(statement, 0, column, rows, width) for column, width in halves]


def _breaks(instruction: Instruction, requirement: limits.Requirement) -> bool:
    applies = requirement in DEFINITIONS[instruction.name].requires
    return applies and requirement(instruction) is not None


def _part(whole: Instruction, row: int, column: int, rows: int, columns: int) -> Instruction:
    """The instruction for one rectangle of a result. A row that is broadcast stays one row."""

    def part(x: Operand) -> Operand:
        if isinstance(x, Window):
            return x.part(row, column, rows, columns)
        assert isinstance(x, Tile)
        top = row if x.rows > 1 else 0
        address = x.address + (top * x.pitch + column) * size_of(x.dtype)
        return replace(x, address=address, rows=min(rows, x.rows), columns=columns)

    return replace(whole, operands=tuple(map(part, whole.operands)))
