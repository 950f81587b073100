"""Basic blocks that also end at scheduling fences, so that no pass moves work across one."""

from collections.abc import Callable, Iterator

from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall
from ascend_xla_backend.kernel.ir.operations import Kind, Op
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    L,
    Leaf,
    M,
    Statement,
    basic_blocks,
    map_basic_blocks,
)


def is_fence(statement: Statement[Leaf]) -> bool:
    if isinstance(statement, Op):
        return statement.kind is Kind.BARRIER
    return isinstance(statement, CubeCall) and statement.kind is CallKind.BARRIER


def _split(block: BasicBlock[M]) -> Iterator[BasicBlock[M]]:
    start = 0
    for position, statement in enumerate(block):
        if is_fence(statement):
            if start < position:
                yield block[start:position]
            yield (statement,)
            start = position + 1
    if start < len(block):
        yield block[start:]


def fenced_blocks(body: Body[M]) -> Iterator[BasicBlock[M]]:
    """Yields each basic block in program order, with every fence as a block of its own."""
    for block in basic_blocks(body):
        yield from _split(block)


def map_fenced_blocks(body: Body[L], change: Callable[[BasicBlock[L]], Body[M]]) -> Body[M]:
    """The body with each of its `fenced_blocks` changed, in program order."""

    def change_parts(block: BasicBlock[L]) -> Body[M]:
        return tuple(statement for part in _split(block) for statement in change(part))

    return map_basic_blocks(body, change_parts)
