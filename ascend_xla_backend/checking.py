"""`ascend.check`, for a Program or an Executable.

It stands above the checker because it runs an Executable's index arithmetic on the emulator.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from ascend_xla_backend.checker.buffers import check_buffers
from ascend_xla_backend.checker.check import by_severity, check_program
from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.checker.legality import check_legality
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Launch
from ascend_xla_backend.runtime.emulator.unrolling import Run, runs_in, unroll

MAX_RUNS = 8  # of one Program that are checked, each with different controlling values


def check(program: Program | Executable, scalars: PyTree = None) -> list[Diagnostic]:
    """Lists all that is wrong with a Program, or cannot be proved right. A safe one has none.

    `scalars` gives the operands that control its addresses and branches, such as a page table: by
    name, or in order from the first operand. They override any that the Program holds.

    Of an Executable, it checks each launch, and the buffers that they share. `scalars` is then one
    rank's arguments, as for `profile`.
    """
    if not isinstance(program, Executable):
        return check_program(program, scalars)
    found = check_buffers(program)
    for kernel in {id(x): x for x in program.programs}.values():
        found += (_in_kernel(x, kernel) for x in check_legality(kernel))
    return by_severity(dict.fromkeys(found or _check_launches(program, scalars)))


def _check_launches(executable: Executable, arguments: PyTree) -> Iterator[Diagnostic]:
    """Checks each Program with each set of controlling values that the arguments give it."""
    seen: dict[int, set[Hashable]] = {}
    for launch, run, rank in _runs(executable, arguments):
        program = launch.program
        values = {tensor.name: array for tensor, array in run.scalars(rank).items()}
        earlier = seen.setdefault(id(program), set())
        if (key := tuple((name, x.tobytes()) for name, x in values.items())) in earlier:
            continue
        if len(earlier) == MAX_RUNS:
            yield _unproved(launch, f"only {MAX_RUNS} of its different runs were checked.")
            continue
        earlier.add(key)
        if run.is_drawn:
            yield _unproved(launch, "data controls it, and was checked for one random draw.")
        for diagnostic in check_program(program, values):
            # A kernel whose work depends on its operands may fill a buffer that has room for more.
            is_spare = diagnostic.kind == "unwritten" and bool(run.controls)
            yield _in_kernel(
                replace(diagnostic, severity="unproved") if is_spare else diagnostic, program
            )
    for program in {id(x): x for x in executable.programs if id(x) not in seen}.values():
        yield from (_in_kernel(x, program) for x in check_program(program))


def _runs(executable: Executable, arguments: PyTree) -> Iterator[tuple[Launch, Run, int]]:
    """Yields each launch on each rank that can differ. Data is drawn for one rank alone."""
    if arguments is None:
        return
    knows_rank = any(buffer.role == "rank" for buffer in executable.buffers)
    for rank in range(executable.ranks if knows_rank else 1):
        for run in runs_in(unroll(executable, arguments, rank).items):
            if isinstance(run.step, Launch) and not (rank and run.is_drawn):
                yield run.step, run, rank


def _unproved(launch: Launch, message: str) -> Diagnostic:
    return _in_kernel(Diagnostic("limit", message, launch.source, "unproved"), launch.program)


def _in_kernel(diagnostic: Diagnostic, program: Program) -> Diagnostic:
    return replace(diagnostic, message=f"in {program.name}, {diagnostic.message}")
