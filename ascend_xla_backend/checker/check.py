"""Checks a Program: its legality, and then a walk through its streams with no tensor data."""

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.checker.values import World
from ascend_xla_backend.checker.walk import Walk
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, given_scalars

GUESSES = 4  # walks, where branches depend on values that are not known


def check(program: Program, scalars: Scalars | None = None) -> list[Diagnostic]:
    """Lists all that is wrong with a Program, or cannot be proved right. A safe one has none.

    `scalars` gives the operands that control its addresses and branches, such as a page table: by
    name, or in order from the first operand. They override any that the Program holds.
    """
    given = given_scalars(program, scalars)
    found: dict[object, Diagnostic] = {}
    for diagnostic in check_legality(program):
        found.setdefault(diagnostic, diagnostic)
    for attempt in range(0 if found else GUESSES):
        world = World(given, attempt)
        Walk(program, world, found).run()
        if not world.guesses:
            break
    return sorted(found.values(), key=lambda x: ("error", "warning", "unproved").index(x.severity))
