"""Runs a Program on the native emulator, as an XLA custom call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, shipped_chip
from ascend_xla_backend.errors import AscendError, EmulatorFault
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.library import TARGET, load_library
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.encode import encode
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.storage import from_stored, to_stored
from ascend_xla_backend.runtime.emulator.execution import (
    EXECUTED,
    EmulatedFunction,
    LoadedExecutable,
)
from ascend_xla_backend.runtime.emulator.printing import PRINTER
from ascend_xla_backend.runtime.host import HostMemory
from ascend_xla_backend.runtime.operands import checked_operands, run_one_rank
from ascend_xla_backend.runtime.protocol import Memory

# XLA passes on only the text of a custom call's error, so the emulator starts a fault with this.
_FAULT_TAG = "[ascend emulator] "
_LEADING_ARRAYS = 2  # the seed and the constants come before a call's operands


@dataclass(frozen=True)
class Emulator:
    """The `Runtime` that runs Programs on the host. `shuffle` is as for `emulate`."""

    shuffle: int | None = None

    def __post_init__(self) -> None:
        _check_seed(self.shuffle)

    def chip_for(self, asked: Chip | None) -> Chip:
        return asked or shipped_chip(DEFAULT_CHIP)

    def hold(self, memory: Memory, ranks: Sequence[int]) -> Memory:
        return memory if isinstance(memory, HostMemory) else HostMemory(memory.read(ranks))

    def zeros(self, size: int, ranks: Sequence[int]) -> Memory:
        return HostMemory({rank: np.zeros(size, np.uint8) for rank in ranks})

    def load(self, executable: Executable, ranks: Sequence[int]) -> EmulatedFunction:
        return EmulatedFunction(LoadedExecutable(executable), ranks, self.shuffle)

    def check_platforms(self, platforms: Sequence[str]) -> None:
        if set(platforms) != {"cpu"}:
            raise AscendError(
                "The Ascend emulator runs on the CPU, but this is being compiled for "
                f"{', '.join(platforms)}.",
                fix="Set JAX_PLATFORMS=cpu.",
            )

    def launch(
        self, program: Program, operands: Sequence[Array], result_types: Sequence[Shaped]
    ) -> Sequence[Array]:
        results = launch(program, list(map(to_stored, operands)), shuffle=self.shuffle)
        return list(map(from_stored, results, result_types))


def launch(
    program: Program,
    operands: Sequence[ArrayLike],
    *,
    shuffle: int | Array | None = None,
    vector_bits: int = 512,
) -> Sequence[Array]:
    """Runs a legal Program as a JAX operation, which may be traced.

    `vector_bits` caps the width of the host's own vector instructions.
    """
    load_library().AscendSetPrinter(PRINTER)
    words, strings = encode(program)
    result_types = [jax.ShapeDtypeStruct(x.shape, NUMPY[x.dtype]) for x in program.results]
    call = jax.ffi.ffi_call(
        TARGET,
        result_types,
        input_output_aliases={
            _LEADING_ARRAYS + program.operands.index(tensor): number
            for number, tensor in enumerate(program.results)
            if tensor in program.operands
        },
    )
    assert program.constants.data is not None
    results: Sequence[Array] = call(
        jnp.int32(-1 if shuffle is None else shuffle),
        program.constants.data,
        *operands,
        words=words,
        strings=strings,
        fault_tag=_FAULT_TAG,
        vector_bits=np.int64(vector_bits),
    )
    return results


def run(
    program: Program | Executable, *operands: ArrayLike, shuffle: int | None = None
) -> list[Array]:
    """Runs a Program or an Executable on the emulator. `shuffle` is as for `emulate`."""
    emulator = Emulator(shuffle)
    if isinstance(program, Executable):
        return run_one_rank(emulator, program, operands)
    held = checked_operands(program, operands)
    with faults_as_errors():
        return jax.block_until_ready(list(launch(program, held, shuffle=shuffle)))


def _check_seed(shuffle: int | None) -> None:
    if shuffle is not None and not (isinstance(shuffle, int | np.integer) and 0 <= shuffle < 2**31):
        raise AscendError(
            f"shuffle is {shuffle!r}, but a seed is a whole number from 0 to 2^31 - 1."
        )


@contextmanager
def faults_as_errors() -> Iterator[None]:
    """Turns what the emulator found as it ran into an EmulatorFault."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _, tag, fault = str(error).partition(_FAULT_TAG)
        if not tag:
            raise
        raise EmulatorFault(fault.splitlines()[0]) from None


def launches() -> Counter[tuple[str, str]]:
    """Counts this process's launches on the emulator, by kernel and chip.

    A written kernel that shares a launch with others is also counted under its own name.
    """
    lines = load_library().AscendLaunchCounts().decode().split("\n")
    records = zip(lines[0::3], lines[1::3], lines[2::3], strict=False)
    through_xla = Counter({(kernel, chip): int(count) for kernel, chip, count in records})
    return through_xla + EXECUTED
