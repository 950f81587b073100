"""A sum of matrix products in memory, which is all that the cube computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ascend_xla_backend.program.memory import Window


class Factor(NamedTuple):
    """A matrix in memory. If it is stored transposed, the cube undoes that at no cost."""

    window: Window
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the product sees."""
        rows, columns = self.window.shape
        return (columns, rows) if self.is_transposed else (rows, columns)


class Product(NamedTuple):
    """One term of a gemm."""

    left: Factor
    right: Factor

    @property
    def depth(self) -> int:
        """The length of the contracted axis."""
        return self.left.shape[1]

    @property
    def dtype(self) -> str:
        return self.left.window.dtype


@dataclass(frozen=True)
class Gemm:
    """A view of a `gemm` operation's operands, as result = sum of left @ right."""

    result: Window
    products: tuple[Product, ...]
    scale: float | None = None  # by which the Fixpipe multiplies the sum, as it stores it

    @classmethod
    def of(
        cls, windows: Sequence[Window], transposed: Sequence[bool], scale: float | None = None
    ) -> "Gemm":
        """`windows` are the result and then the factors."""
        factors = list(map(Factor, windows[1:], transposed))
        return cls(windows[0], tuple(map(Product, factors[::2], factors[1::2])), scale)
