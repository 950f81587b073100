"""Keeps each tile inside one basic block, so that later passes see only straight-line code.

A tile that another block uses is rematerialised there if that is cheap, and is otherwise spilled
to the workspace.
"""

from collections.abc import Mapping
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.fences import fenced_blocks, map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Kind, Op, operations
from ascend_xla_backend.program.control import BasicBlock, Body, Let
from ascend_xla_backend.program.memory import Window, temporary


def localise_values(kernel: TileKernel, chip: Chip) -> TileKernel:
    spill_slots = _spill_slots(kernel.body)
    body = map_fenced_blocks(kernel.body, lambda block: _localise(block, spill_slots))
    return replace(kernel, body=body)


def _spill_slots(body: Body[Op]) -> dict[Op, Window]:
    """A temporary for each tile that must outlive its block."""
    slots = {}
    for block in fenced_blocks(body):
        ops = list(operations(block))
        live_in = {x for op in ops for x in op.tiles}.difference(ops)
        for x in live_in:
            while x.kind in (Kind.BROADCAST, Kind.TRANSPOSE):  # these are redone after the load
                x = x.input
            if not x.is_rematerialisable:
                slots[x] = temporary(x.shape, x.dtype)
    return slots


def _localise(block: BasicBlock[Op], spill_slots: Mapping[Op, Window]) -> Body[Op]:
    body: list[Let | Op] = []
    local: dict[Op, Op] = {}

    def rebuild(op: Op) -> Op:
        rebuilt = op.with_operands([fetch(x) if isinstance(x, Op) else x for x in op.operands])
        body.append(rebuilt)
        return rebuilt

    def fetch(x: Op) -> Op:
        if x not in local and x in spill_slots:
            local[x] = rebuild(Op(Kind.LOAD, (spill_slots[x],), x.shape, x.dtype, source=x.source))
        elif x not in local:
            local[x] = rebuild(x)
        return local[x]

    for op in block:
        if isinstance(op, Let):
            body.append(op)
            continue
        local[op] = rebuild(op)
        if op in spill_slots:
            rebuild(Op(Kind.STORE, (spill_slots[op], op), op.shape, op.dtype, source=op.source))
    return tuple(body)
