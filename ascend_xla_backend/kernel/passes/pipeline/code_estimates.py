"""Estimates how much vector code a body will become, once its tiles have been split."""

from math import prod

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.operations import COMPARISONS, REDUCTIONS, VIEWS, Kind, Op
from ascend_xla_backend.kernel.ir.pieces import MAX_ROWS, MAX_WIDTH, largest_tile
from ascend_xla_backend.program.code_size import code_bytes
from ascend_xla_backend.program.control import Body, walk
from ascend_xla_backend.program.dtypes import ceil_div

# The machine operations for one piece of a tile, where that is not one.
_OPERATIONS = {
    **dict.fromkeys(VIEWS | {Kind.CONCAT}, 0),
    **dict.fromkeys(REDUCTIONS | {Kind.SELECT}, 2),
    **dict.fromkeys(COMPARISONS | {Kind.MATMUL}, 3),
}


def code_size(body: Body[Op], chip: Chip) -> int:
    """Returns the estimate in bytes. Each machine operation comes with a barrier or a flag."""
    operations = scalars = 0
    for statement in walk(body):
        if isinstance(statement, Op):
            operations += _OPERATIONS.get(statement.kind, 1) * _pieces(statement, chip)
        else:
            scalars += 1
    return code_bytes(operations=operations, instructions=operations + scalars)


def overflows_cache(size: int, chip: Chip) -> bool:
    """Whether this many bytes of code are too many for a vector core's instruction cache."""
    return size > chip.vector_icache_kib * 1024


def _pieces(op: Op, chip: Chip) -> int:
    rows, columns = max((x.shape for x in (op, *op.tiles)), key=prod)
    by_sides = ceil_div(rows, MAX_ROWS) * ceil_div(columns, MAX_WIDTH)
    return max(by_sides, ceil_div(rows * columns, largest_tile(chip)))
