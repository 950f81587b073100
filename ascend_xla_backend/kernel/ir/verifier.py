"""Checks that a kernel is well formed, and has the properties that earlier passes established.

A fault that it finds is a bug in the compiler, and never in the user's kernel.
"""

from collections.abc import Callable, Collection, Iterator
from enum import Enum

from ascend_xla_backend.kernel.ir.fences import fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import KernelIR, MachineKernel, PlacedKernel, TileKernel
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.kernel.ir.operations import (
    EFFECTS,
    ELEMENTWISE,
    REDUCTIONS,
    RESIZING,
    SHIFTS,
    Kind,
    Op,
    is_aligned,
    operations,
)
from ascend_xla_backend.kernel.ir.printer import Printer
from ascend_xla_backend.kernel.ir.type_rules import gemm_fault, type_fault
from ascend_xla_backend.program.control import (
    Body,
    Control,
    Let,
    Statement,
    While,
    operands_of,
    regions,
    variables_read,
    walk,
)
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.instructions import SYNCHRONISATION, form_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import GROUP, LANE, Instruction, variable_set
from ascend_xla_backend.program.scalars import SIGNATURES, Variable, name_of, names_in
from ascend_xla_backend.program.text import format_body


class Property(Enum):
    """Something that one pass makes true of the IR, and that every later pass must keep true."""

    LOCAL_TILES = "each tile is used only in its own basic block"
    EXPANDED_INTEGERS = "integer division, xor and shifts by a tile have been expanded"
    OFFLOADED_MATMULS = "every matmul is a gemm from memory to memory"
    SELECTED_INSTRUCTIONS = "all arithmetic is a PTO instruction"
    LAID_OUT = "whatever makes or moves a tile is an instruction, a transfer or an aligned view"
    PACKED = "all constants and scratch lie in the two packed arrays"
    LOWERED_MATMULS = "the cube's stream holds only instructions"


class VerificationError(Exception):
    """A pass has left IR that breaks a rule. The message names the pass and the operation."""


def verify(kernel: KernelIR, properties: Collection[Property], after: str) -> None:
    """Raises a VerificationError at the first fault. `after` names the pass that ran last."""
    for statement, fault in _faults(kernel, properties):
        if isinstance(statement, Control):
            text = next(format_body((statement,), str)).strip()
        else:
            where = f"  # {statement.source}" if statement.source else ""
            text = Printer(kernel).statement(statement) + where
        raise VerificationError(f"after `{after}`: {fault}\n  {text}")


_Statement = Statement[Op | MachineOp]
_Fault = tuple[_Statement, str]


def _faults(kernel: KernelIR, properties: Collection[Property]) -> Iterator[_Fault]:
    if isinstance(kernel, PlacedKernel):
        streams = {"cube": kernel.cube, "vector": kernel.vector}
        for core, stream in streams.items():
            yield from _machine_faults(kernel, stream, core, properties)
            yield from _scalar_faults(stream, {name_of(GROUP), name_of(LANE)})
        return
    if isinstance(kernel, TileKernel):
        yield from _tile_faults(kernel.body, properties)
    else:
        yield from _machine_faults(kernel, kernel.body, "vector", properties)
    given = {name_of(LANE), *(name_of(axis.variable) for axis in kernel.parallel)}
    yield from _scalar_faults(kernel.prologue + kernel.body, given)


# Every dialect


def _scalar_faults(body: Body[Op | MachineOp], given: set[str]) -> Iterator[_Fault]:
    """Finds unknown scalar operations, and variables that no earlier statement sets."""
    assigned = set(given)

    def visit(region: Body[Op | MachineOp]) -> Iterator[_Fault]:
        for statement in region:
            if isinstance(statement, While):  # its head computes its condition
                yield from visit(statement.head)
            if not isinstance(statement, Let):  # these name their target among their operands
                assigned.update(names_in(_target_of(statement)))
            for name in variables_read(statement):
                if name not in assigned:
                    yield statement, f"`{name}` is read before it is set."
            if isinstance(statement, Let):
                if statement.name != "load" and statement.name not in SIGNATURES:
                    yield statement, f"the scalar unit has no `{statement.name}`."
                assigned.add(name_of(statement.target))
            elif isinstance(statement, Control):
                for inner in (
                    [statement.body] if isinstance(statement, While) else regions(statement)
                ):
                    yield from visit(inner)

    return visit(body)


def _target_of(statement: _Statement) -> Variable | None:
    if isinstance(statement, Op):
        return statement.target if statement.kind is Kind.EXTRACT else None
    return variable_set(statement)


def _broken(broken: Property) -> str:
    return f"this breaks the property that {broken.value}."


# The tile dialect


def _tile_faults(body: Body[Op], properties: Collection[Property]) -> Iterator[_Fault]:
    for statement in walk(body):
        if not isinstance(statement, (Op, Let, *Control)):
            yield statement, "this does not belong to the tile dialect."
    yield from _dominance_faults(body, set(), set())
    checks = [(x, _FORBIDDEN[x]) for x in _FORBIDDEN if x in properties]
    for block in fenced_blocks(body):
        ops = list(operations(block))
        local = set(ops)
        for op in ops:
            fault = type_fault(op)
            if fault:
                yield op, fault
            if Property.LOCAL_TILES in properties and not local.issuperset(op.tiles):
                yield op, _broken(Property.LOCAL_TILES)
            for required, is_forbidden in checks:
                if is_forbidden(op):
                    yield op, _broken(required)


def _dominance_faults(body: Body[Op], visible: set[Op], defined: set[Op]) -> Iterator[_Fault]:
    """Each tile is defined once, and before its uses in the same or an enclosing region."""
    visible = set(visible)
    for statement in body:
        if isinstance(statement, Op):
            if statement in defined:
                yield statement, "this operation appears twice."
            if not visible.issuperset(statement.tiles):
                yield statement, "an operand is not a tile that is defined on every path to here."
            defined.add(statement)
            if statement.kind not in EFFECTS:
                visible.add(statement)
        for region in regions(statement):
            yield from _dominance_faults(region, visible, defined)


def _needs_expansion(op: Op) -> bool:
    if op.kind in SHIFTS:
        return isinstance(op.operands[1], Op)
    return op.kind in (Kind.XOR, Kind.REM, Kind.DIV, Kind.AMAX) and op.dtype not in FLOATS


def _needs_layout(op: Op) -> bool:
    if op.kind is Kind.SLICE:
        return not is_aligned(op.corner[1], op.dtype)
    return op.kind in (Kind.CONSTANT, Kind.FILL, Kind.TRANSPOSE)


_COMPUTED = ELEMENTWISE | REDUCTIONS | RESIZING - {Kind.BITCAST}
_COMPUTED |= {Kind.GATHER, Kind.SCATTER, Kind.SORT, Kind.MERGE}
_FORBIDDEN: dict[Property, Callable[[Op], bool]] = {
    Property.EXPANDED_INTEGERS: _needs_expansion,
    Property.OFFLOADED_MATMULS: lambda op: op.kind in (Kind.MATMUL, Kind.STORE_MATMUL),
    Property.SELECTED_INSTRUCTIONS: lambda op: op.kind in _COMPUTED,
    Property.LAID_OUT: _needs_layout,
}


# The machine and placed dialects


def _machine_faults(
    kernel: MachineKernel | PlacedKernel,
    body: Body[MachineOp],
    core: str,
    properties: Collection[Property],
) -> Iterator[_Fault]:
    arrays = {*kernel.interface.operands, *kernel.interface.results}
    if kernel.packed:
        arrays |= {kernel.packed.constants, kernel.packed.workspace}
    for statement in walk(body):
        fault = _machine_fault(statement, core)
        if fault:
            yield statement, fault
        is_cube_work = core == "cube" and isinstance(statement, CubeCall)
        if Property.LOWERED_MATMULS in properties and is_cube_work:
            yield statement, _broken(Property.LOWERED_MATMULS)
        used = (x.tensor for x in operands_of(statement) if isinstance(x, Window))
        is_packed = all(tensor in arrays or tensor.role == "resident" for tensor in used)
        if Property.PACKED in properties and not is_packed:
            yield statement, _broken(Property.PACKED)


def _machine_fault(statement: _Statement, core: str) -> str | None:
    if isinstance(statement, Op):
        return "this does not belong to the machine dialect."
    if isinstance(statement, CubeCall) and statement.kind is CallKind.GEMM:
        return gemm_fault(statement.operands, statement.transposed)
    if not isinstance(statement, Instruction) or statement.name in SYNCHRONISATION:
        return None
    form = form_of(statement)
    if form is None:
        return f"no form of `{statement.name}` takes operands in these places."
    return None if form.core == core else f"this is for the {form.core} core, not the {core} core."
