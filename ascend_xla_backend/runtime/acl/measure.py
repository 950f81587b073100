"""Times a Program or an Executable on a card."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import ArrayLike

from ascend_xla_backend.chip import Chip, shipped_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.program.control import For
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memory import Tensor, Tile
from ascend_xla_backend.program.program import Instruction, Program
from ascend_xla_backend.program.scalars import variable
from ascend_xla_backend.runtime.acl.build import build_library
from ascend_xla_backend.runtime.acl.device import Device
from ascend_xla_backend.runtime.acl.library import Library
from ascend_xla_backend.runtime.acl.runtime import acl_runtime
from ascend_xla_backend.runtime.host import HostMemory
from ascend_xla_backend.runtime.operands import checked_operands
from ascend_xla_backend.runtime.protocol import Memory

_WARM_UPS = 2  # the second captures the graph that the timed runs replay
_DELAY_FILLS = 20_000  # which the timing model puts at about 300 us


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
    delay = _delay(shipped_chip(executable.chip.base))
    return [function.time_us(arguments, delay) for _ in range(repeats)]


def _delay(chip: Chip) -> Callable[[Device], None]:
    """Returns a function that queues a kernel which only takes time, and touches no memory.

    On an idle stream, the time between two events would be the host's time to queue what lies
    between them, which is several times a short kernel's.
    """
    fill = Instruction("TEXPANDS", (Tile("UB", 0, "f32", 1, 8, 8), 0.0))
    loop = For(variable("s0"), 0, _DELAY_FILLS, 1, (fill, Instruction("pipe_barrier", ("V",))))
    constants = Tensor("constants", "constant", "u8", (0,), np.zeros(0, np.uint8))
    workspace = Tensor("workspace", "workspace", "u8", (0,))
    program = Program("delay", chip, 1, (), (), constants, workspace, (), (loop,))
    library = Library(build_library(program))

    def queue(device: Device) -> None:
        library.launch(0, device.stream.value, [], 0, 0, timeout_ms=device.timeout_ms)

    return queue
