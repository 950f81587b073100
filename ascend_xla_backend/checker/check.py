"""Checks a Program or an Executable, with no tensor data."""

from dataclasses import replace

from ascend_xla_backend.checker.buffers import check_buffers
from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.checker.values import World
from ascend_xla_backend.checker.walk import Walk
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, given_scalars

GUESSES = 4  # walks, where branches depend on values that are not known


def check(program: Program | Executable, scalars: Scalars | None = None) -> list[Diagnostic]:
    """Lists all that is wrong with a Program, or cannot be proved right. A safe one has none.

    `scalars` gives the operands that control its addresses and branches, such as a page table: by
    name, or in order from the first operand. They override any that the Program holds.

    Of an Executable, it checks each launch and also the buffers that they share.
    """
    if isinstance(program, Executable):
        found = _check_executable(program)
    else:
        found = _check_program(program, scalars)
    return sorted(found, key=lambda x: ("error", "warning", "unproved").index(x.severity))


def _check_executable(executable: Executable) -> list[Diagnostic]:
    found = check_buffers(executable)
    for program in {id(x): x for x in executable.programs}.values():
        diagnostics = _check_program(program, None)
        found += (replace(x, message=f"in {program.name}, {x.message}") for x in diagnostics)
    return list(dict.fromkeys(found))


def _check_program(program: Program, scalars: Scalars | None) -> list[Diagnostic]:
    """Checks its legality, and then walks through its streams."""
    given = given_scalars(program, scalars)
    found: dict[object, Diagnostic] = {}
    for diagnostic in check_legality(program):
        found.setdefault(diagnostic, diagnostic)
    for attempt in range(0 if found else GUESSES):
        world = World(given, attempt)
        Walk(program, world, found).run()
        if not world.guesses:
            break
    return list(found.values())
