"""The handshakes between a group's vector cores and its cube.

Gemms that the vector cores ask for one after another share a handshake. The cube signals after the
last, and after each whose result goes to the workspace, where a vector core may want it early.
"""

from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.program.control import BasicBlock, Body, ControlFlow, Let
from ascend_xla_backend.program.program import Instruction

# Cross-core flags count, and all cores take gemms in order, so one id each way is enough.
OPERANDS_READY = 0
RESULT_READY = 1

Handshake = list[CubeCall]  # only the first waits


def plan_handshakes(block: BasicBlock[MachineOp], chip: Chip) -> Body[MachineOp]:
    """Marks the calls before which the cube waits, and those after which it signals."""
    planned: list[Let | MachineOp] = []
    calls: Handshake = []
    for statement in block:
        is_full = sum(map(_is_awaited, calls)) >= chip.core_flag_depth
        if is_full or not isinstance(statement, CubeCall):
            planned += _marked(calls)
            calls = []
        if isinstance(statement, CubeCall):
            calls.append(statement)
        else:
            planned.append(statement)
    return (*planned, *_marked(calls))


def _marked(calls: Handshake) -> Handshake:
    last = len(calls) - 1
    return [
        replace(call, waits=number == 0, signals=number == last or _is_awaited(call))
        for number, call in enumerate(calls)
    ]


def _is_awaited(call: CubeCall) -> bool:
    return call.kind is CallKind.GEMM and call.operands[0].tensor.role == "workspace"


# A statement, or the calls of one handshake together.
Grouped = Let | Instruction | ControlFlow[MachineOp] | Handshake


def group_handshakes(body: Body[MachineOp]) -> list[Grouped]:
    """The statements, with each handshake's calls gathered into one list."""
    grouped: list[Grouped] = []
    for statement in body:
        previous = grouped[-1] if grouped else None
        if not isinstance(statement, CubeCall):
            grouped.append(statement)
        elif isinstance(previous, list) and not statement.waits:
            previous.append(statement)
        else:
            grouped.append([statement])
    return grouped
