"""The interface between JAX and whatever runs a Program."""

from collections.abc import Sequence
from typing import Protocol

from jax import Array

from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.program.program import Program


class Runtime(Protocol):
    """Runs Programs as operations inside a JAX computation. `hook.running_on` selects one.

    Its `repr` becomes part of jit's cache key, so it must show every setting that can change a
    result. A frozen dataclass does.
    """

    def check_platforms(self, platforms: Sequence[str]) -> None:
        """Raises an AscendError unless it can serve a computation for these XLA platforms."""

    def launch(
        self, program: Program, operands: Sequence[Array], result_types: Sequence[Shaped]
    ) -> Sequence[Array]:
        """Traces one launch of a legal Program. It is called while a pallas_call is lowered."""
