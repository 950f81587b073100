"""Times a Program or an Executable on a card."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.acl.runtime import acl_runtime
from ascend_xla_backend.runtime.host import HostMemory
from ascend_xla_backend.runtime.operands import checked_operands
from ascend_xla_backend.runtime.protocol import Memory

_WARM_UPS = 2  # the second captures the graph that the timed runs replay


def measure_us(
    program: Program | Executable, operands: Sequence[ArrayLike], repeats: int = 20
) -> list[float]:
    """Returns the microseconds of each of some runs, between two events on the device's stream.

    Every run starts from the same operands, and from the L2 cache that the run before left. With
    several ranks, each has these operands, and a run's time is that of the slowest.
    """
    if repeats < 1:
        raise AscendError(f"repeats is {repeats}.", fix="Give a whole number from 1.")
    arrays = checked_operands(program, operands)
    executable = as_executable(program) if isinstance(program, Program) else program
    ranks = range(executable.ranks)
    runtime = acl_runtime()
    function = runtime.load(executable, ranks)
    arguments: list[Memory] = []
    for buffer, array in zip(executable.arguments, arrays, strict=True):
        memory = HostMemory.of(array, ranks)
        # One that is updated in place stays on the host, so it is copied in again for each run.
        arguments.append(memory if buffer.role == "donated" else runtime.hold(memory, ranks))
    for _ in range(_WARM_UPS):
        function.run(arguments)
    return [function.time_us(arguments) for _ in range(repeats)]
