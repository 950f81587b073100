"""The exchanges between a group's vector cores and its cube.

Gemms that the vector cores ask for one after another share a signal. The cube answers after the
last, and after each whose result goes to the workspace, where a vector core may want it early.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.tiles import Op, Request
from ascend_xla_backend.kernel.ir.variables import Body

# Cross-core flags count, and all cores take gemms in order, so one id each way is enough.
OPERANDS_READY, RESULT_READY = 0, 1


def plan_exchanges(segment: Body, chip: Chip) -> Body:
    runs: list[list[Any]] = []
    for item in segment:
        follows = runs and isinstance(item, Op) and isinstance(runs[-1][0], Op)
        if follows and sum(map(_is_awaited, runs[-1])) < chip.core_flag_depth:
            runs[-1].append(item)
        else:
            runs.append([item])

    def planned(op: Op, run: list[Op]) -> Op:
        transposed = op.attribute.transposed if op.attribute else ()
        answers = op is run[-1] or _is_awaited(op)
        return replace(op, attribute=Request(transposed, op is run[0], answers))

    return tuple(planned(x, run) if isinstance(x, Op) else x for run in runs for x in run)


def _is_awaited(op: Op) -> bool:
    return op.written is not None and op.written.tensor.role == "workspace"


def by_exchange(segment: Body) -> Iterator[Any]:
    """The statements, with each exchange's gemms as one list."""
    gemms: list[Op] = []
    for item in segment:
        if gemms and not (isinstance(item, Op) and not item.attribute.opens):
            yield gemms
            gemms = []
        if isinstance(item, Op):
            gemms.append(item)
        else:
            yield item
    if gemms:
        yield gemms
