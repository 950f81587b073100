"""Tile choices for the dense and grouped matmuls."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.pallas import check_positive
from ling_jax.kernels.tuned import LIKE_SIZE, Tolerances

LANES = 128


@dataclass(frozen=True)
class MatmulSchedule:
    """How a matmul is tiled: the most that one grid step takes of each axis.

    For a TPU, use multiples of 16, 128 and 128.

    Attributes:
        rows: Tokens.
        columns: Output channels.
        depth: Input channels. The largest multiple of 128 up to this that divides them is used.
    """

    # Blocks suit only a like matrix, and leave cores idle on far fewer tokens.
    TOLERANCES: ClassVar[Tolerances] = {
        "tokens": (0, 2),
        "inputs": LIKE_SIZE,
        "outputs": LIKE_SIZE,
        "experts": LIKE_SIZE,
    }

    rows: int = 128
    columns: int = 256
    depth: int = 1024

    def __post_init__(self) -> None:
        check_positive(self)

    def step_depth(self, channels: int) -> int:
        """Returns a grid step's depth, which divides `channels` so that no tail needs a mask."""
        sizes = range(self.depth // LANES * LANES, 0, -LANES)
        return next((size for size in sizes if channels % size == 0), channels)


def tuning_key(tokens: int, matrix: Array, dtype: jnp.dtype) -> tuple[str, dict[str, Any]]:
    """Returns the kernel's name and the shape under which its tuned schedule is stored.

    `matrix` is [out, in], or the experts' stack, for which each choice counts as a token.
    """
    sizes = zip(("inputs", "outputs", "experts"), matrix.shape[::-1], strict=False)
    shape = {"tokens": tokens, **dict(sizes), "dtype": dtype.name}
    return "matmul" if matrix.ndim == 2 else "experts", shape
