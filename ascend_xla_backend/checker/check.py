"""Checks a Program: its legality, and then a walk through its streams with no tensor data."""

from collections.abc import Iterable

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.checker.values import World
from ascend_xla_backend.checker.walk import NotAlike, Walk
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, given_scalars

GUESSES = 4  # walks, where branches depend on values that are not known


def check_program(program: Program, scalars: Scalars | None = None) -> list[Diagnostic]:
    """Lists all that is wrong with a Program, or cannot be proved right, as `ascend.check` does."""
    given = given_scalars(program, scalars)
    found: dict[object, Diagnostic] = {}
    for diagnostic in check_legality(program):
        found.setdefault(diagnostic, diagnostic)
    for attempt in range(0 if found else GUESSES):
        world = World(given, attempt)
        try:
            Walk(program, world, found, skips_alike=True).run()
        except NotAlike:
            world = World(given, attempt)
            Walk(program, world, found, skips_alike=False).run()
        if not world.guesses:
            break
    return by_severity(found.values())


def by_severity(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return sorted(diagnostics, key=lambda x: ("error", "warning", "unproved").index(x.severity))
