"""`ascend.run` and `ascend.card_memory`."""

from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.acl.runtime import acl_runtime
from ascend_xla_backend.runtime.emulator import launch
from ascend_xla_backend.runtime.operands import checked_operands, run_one_rank
from ascend_xla_backend.runtime.selection import find_runtime


def run(
    program: Program | Executable,
    *operands: ArrayLike,
    shuffle: int | None = None,
    device: str | None = None,
) -> list[Array]:
    """Runs a Program or an Executable, as parsed from text.

    Args:
        shuffle: As for `emulate`.
        device: As for `on_device`.
    """
    runtime = find_runtime(device, shuffle)
    if isinstance(runtime, launch.Emulator):
        return launch.run(program, *operands, shuffle=shuffle)
    if isinstance(program, Executable):
        return run_one_rank(runtime, program, operands)
    arrays = checked_operands(program, operands)  # first, so that an error has the Program's names
    return run_one_rank(runtime, as_executable(program), arrays)


def card_memory(devices: int = 1) -> int:
    """Returns the least free memory, in bytes, of the first few Ascend devices."""
    return acl_runtime().free_bytes(devices)
