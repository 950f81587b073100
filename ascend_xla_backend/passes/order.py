"""Computes each tile just before it is needed, so that few are alive at once.

Stores, matmuls and scalar statements keep their order. A load stays above any later write to
its window.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ascend_xla_backend.ir.control import Body, map_segments
from ascend_xla_backend.ir.memory import Tensor
from ascend_xla_backend.ir.tiles import EFFECTS, Kernel, Op


def order(kernel: Kernel) -> Kernel:
    return replace(kernel, body=map_segments(kernel.body, _order_segment))


def _order_segment(segment: Body) -> Body:
    ordered: list[Any] = []
    done: set[Op] = set()
    loads: dict[Tensor, list[Op]] = defaultdict(list)
    depth: dict[Op, int] = {}

    def compute(root: Op) -> None:
        stack = [root]
        while stack:
            missing = [x for x in stack[-1].tiles if x not in done]
            if missing:  # the deepest first, so that the others do not wait in the buffer
                stack.append(max(missing, key=depth.__getitem__))
            elif (op := stack.pop()) not in done:
                done.add(op)
                ordered.append(op)

    for item in segment:
        if not isinstance(item, Op):
            ordered.append(item)
            continue
        depth[item] = 1 + max((depth[x] for x in item.tiles), default=0)
        if item.name == "load":
            loads[item.operands[0].tensor].append(item)
        elif item.name in EFFECTS:
            for x in item.tiles:
                compute(x)
            for load in loads[item.written.tensor] if item.written else ():
                if load not in done and load.operands[0].may_overlap(item.written):
                    compute(load)
            compute(item)
    return tuple(ordered)
