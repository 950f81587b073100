"""The interface of whatever holds arrays, and runs Programs and Executables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from jax import Array

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program


class Memory(Protocol):
    """The bytes of one array, on each of this process's ranks. They are freed along with it."""

    def read(self, ranks: Iterable[int]) -> Mapping[int, np.ndarray]:
        """Returns the bytes of at least these ranks, on the host. They must not be changed."""


class Loaded(Protocol):
    """An Executable that is ready to run on this process's ranks."""

    def run(self, arguments: Sequence[Memory]) -> Sequence[Memory]:
        """Returns the results, none of which shares memory with another or with a kept argument.

        An argument may be in any runtime's memory. A donated one must not be used again. Other
        processes must run their ranks meanwhile.
        """


class Runtime(Protocol):
    """Holds arrays, runs Executables on them, and runs single Programs inside a JAX computation.

    Its `repr` becomes part of jit's cache key, so it must show every setting that can change a
    result. A frozen dataclass does.
    """

    def chip_for(self, asked: Chip | None) -> Chip:
        """Returns the chip to compile for: its default, or `asked` if it can run its code."""

    def hold(self, memory: Memory, ranks: Sequence[int]) -> Memory:
        """Returns the same bytes in its own memory. What is already there is not copied."""

    def zeros(self, size: int, ranks: Sequence[int]) -> Memory:
        """Returns `size` bytes of zeros on each rank."""

    def load(self, executable: Executable, ranks: Sequence[int]) -> Loaded:
        """Prepares a well-formed Executable, of which this process runs some ranks."""

    def check_platforms(self, platforms: Sequence[str]) -> None:
        """Raises an AscendError unless it can serve a computation for these XLA platforms."""

    def launch(
        self, program: Program, operands: Sequence[Array], result_types: Sequence[Shaped]
    ) -> Sequence[Array]:
        """Traces one launch of a legal Program. It is called while a pallas_call is lowered."""
