"""Keeps each tile inside one segment, so that later passes see only straight-line code.

A tile that another segment uses is made again there if that is cheap, and otherwise passes through
the workspace.
"""

from dataclasses import replace
from typing import Any

from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program.control import basic_blocks, map_basic_blocks
from ascend_xla_backend.program.memory import Window, temporary


def confine(kernel: Kernel) -> Kernel:
    saved: dict[Op, Window] = {}
    for segment in basic_blocks(kernel.body):
        ops = [item for item in segment if isinstance(item, Op)]
        for x in {x for op in ops for x in op.tiles}.difference(ops):
            while _is_view(x):
                [x] = x.operands
            if not x.is_repeatable:
                saved[x] = temporary(x.shape, x.dtype)

    def confine_segment(segment: Body) -> Body:
        body: list[Any] = []
        local: dict[Op, Op] = {}

        def rebuild(op: Op) -> Op:
            operands = tuple(fetch(x) if isinstance(x, Op) else x for x in op.operands)
            body.append(replace(op, operands=operands))
            return body[-1]

        def fetch(x: Op) -> Op:
            if x not in local:
                local[x] = rebuild(
                    replace(x, name="load", operands=(saved[x],), attribute=None)
                    if x in saved
                    else x
                )
            return local[x]

        for item in segment:
            if not isinstance(item, Op):
                body.append(item)
                continue
            local[item] = rebuild(item)
            if item in saved:
                rebuild(replace(item, name="store", operands=(saved[item], item), attribute=None))
        return tuple(body)

    return replace(kernel, body=map_basic_blocks(kernel.body, confine_segment))


def _is_view(x: Op) -> bool:
    return x.name in ("broadcast", "transpose")
