"""What a rung runs: compiled code, and how to draw its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program


@dataclass(frozen=True)
class Values:
    """An operand, which is drawn afresh for each run so that an earlier result cannot pass."""

    dtype: str
    shape: tuple[int, ...]
    sample: Callable[[np.random.Generator], np.ndarray]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, NUMPY[self.dtype])

    def draw(self, random: np.random.Generator) -> np.ndarray:
        return self.sample(random).astype(NUMPY[self.dtype]).reshape(self.shape)


@dataclass(frozen=True)
class Case:
    """Code with its operands. A float result may be off by `tolerance` of its size."""

    code: Program | Executable
    operands: Sequence[Values]
    tolerance: float = 0


def uniform(dtype: str, *shape: int, low: float = -2, high: float = 2) -> Values:
    return Values(dtype, shape, lambda random: random.uniform(low, high, shape))


def whole(dtype: str, *shape: int, low: int = -3, high: int = 3) -> Values:
    """Whole numbers. Sums of small ones are exact, in whatever order a card adds them."""
    return Values(dtype, shape, lambda random: random.integers(low, high, shape, endpoint=True))


def distinct(dtype: str, *shape: int) -> Values:
    """The numbers from 0 in a random order, so that a sort has no ties."""
    return Values(dtype, shape, lambda random: random.permutation(int(np.prod(shape))))
