"""Scalar broadcast: lets matmuls depend on data, as under `pl.when(x.max() > 0)`.

Only the vector core that computed such a scalar has it, but the cube and the idle vector core
must take the same branches. So it is stored in the workspace, and all three cores read it between
two barriers.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.dead_code import remove_dead_code
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, barrier, operations
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    Let,
    map_basic_blocks,
    variables_read,
    walk,
)
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.scalars import name_of


def broadcast_scalars(kernel: TileKernel, chip: Chip) -> TileKernel:
    """The cube must reach each barrier too, so this repeats until it adds none."""
    on_cube = remove_dead_code(map_basic_blocks(kernel.body, _cube_work))
    needed = {name for statement in walk(on_cube) for name in variables_read(statement)}
    shared = {op for op in operations(kernel.body, Kind.EXTRACT) if name_of(op.target) in needed}
    if not shared:
        return kernel

    def broadcast_in(block: BasicBlock[Op]) -> Body[Op]:
        body: list[Let | Op] = []
        for statement in block:
            if isinstance(statement, Op) and statement in shared:
                body += _broadcast(statement)
            else:
                body.append(statement)
        return tuple(body)

    body = map_basic_blocks(kernel.body, broadcast_in)
    return broadcast_scalars(replace(kernel, body=body), chip)


def _cube_work(block: BasicBlock[Op]) -> Body[Op]:
    """What the cube might run of a block, for finding the variables that it would read.

    That is the scalar code, the barriers, and a gemm on the windows that each matmul might use.
    """
    work: list[Let | Op] = []
    for statement in block:
        if isinstance(statement, Let) or statement.kind is Kind.BARRIER:
            work.append(statement)
        elif statement.kind in (Kind.MATMUL, Kind.STORE_MATMUL):
            factors = (x.input if x.kind is Kind.TRANSPOSE else x for x in statement.tiles)
            windows = statement.windows + [x.window for x in factors if x.kind is Kind.LOAD]
            work.append(replace(statement, kind=Kind.GEMM, operands=tuple(windows)))
    return tuple(work)


def _broadcast(extract: Op) -> list[Let | Op]:
    slot = Tensor("broadcast", "workspace", extract.dtype, (1, 1)).whole()
    store = replace(extract, kind=Kind.STORE, operands=(slot, extract.input))
    load = Let(extract.target, "load", (slot,), extract.source)
    return [store, barrier(), load, barrier()]
