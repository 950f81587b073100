"""Runs code that is given directly, and so has to be checked first, as have its arrays."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.checker.buffers import check_buffers
from ascend_xla_backend.checker.legality import require_legal
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Buffer
from ascend_xla_backend.program.storage import to_stored
from ascend_xla_backend.runtime.host import HostMemory
from ascend_xla_backend.runtime.protocol import Runtime


def checked_operands(program: Program | Executable, operands: Sequence[ArrayLike]) -> list[Array]:
    """Refuses code that is not legal. Returns one rank's arrays, in the types that it declares."""
    if isinstance(program, Program):
        require_legal(program)
        return _held_as(program.operands, operands, program.name)
    for fault in check_buffers(program):
        raise AscendError(fault.message, fault.source)
    for kernel in program.programs:
        require_legal(kernel)
    return _held_as(program.arguments, operands, program.name)


def _held_as(
    tensors: Sequence[Tensor | Buffer], operands: Sequence[ArrayLike], taker: str
) -> list[Array]:
    """Returns some arrays in the types of the tensors that they must match."""
    if len(operands) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise AscendError(f"{taker} takes {names or 'nothing'}, not {len(operands)} arrays.")
    arrays = [to_stored(jnp.asarray(x)) for x in operands]
    for tensor, x in zip(tensors, arrays, strict=True):
        is_old_uint16 = x.dtype == jnp.uint16 and tensor.dtype == "bf16"  # as format 1 declares it
        is_right_type = x.dtype == NUMPY[tensor.dtype] or is_old_uint16
        if x.shape != tensor.shape or not is_right_type:
            raise AscendError(
                f"`{tensor.name}` must be {NUMPY[tensor.dtype]}{list(tensor.shape)}, "
                f"not {x.dtype}{list(x.shape)}."
            )
    return [x.view(NUMPY[tensor.dtype]) for tensor, x in zip(tensors, arrays, strict=True)]


def run_one_rank(
    runtime: Runtime, executable: Executable, operands: Sequence[ArrayLike]
) -> list[Array]:
    """Checks and runs an Executable, and returns its results on the host."""
    if executable.ranks > 1:
        raise AscendError(
            f"{executable.name} has {executable.ranks} ranks, and `run` takes one's arrays.",
            fix="Call the jitted function, which divides them.",
        )
    arrays = checked_operands(executable, operands)
    results = runtime.load(executable, [0]).run([HostMemory.of(x, [0]) for x in arrays])
    return [
        jnp.asarray(memory.read([0])[0].view(NUMPY[buffer.dtype]).reshape(buffer.shape))
        for buffer, memory in zip(executable.results, results, strict=True)
    ]
