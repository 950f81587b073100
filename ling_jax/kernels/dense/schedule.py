"""Tile choices for the dense and grouped matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import cdiv

from ascend_xla_backend.target import target_chip
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.pallas import check_positive
from ling_jax.kernels.tuned import LIKE_SIZE, Tolerances, tuned_schedule, users_schedule
from ling_jax.kernels.weight import Weight

LANES = 128
FRACTAL = 16  # the side of the cube's smallest product
CUBE_TILE = 128, 256  # the largest result that its accumulator holds
FEW_TOKENS = 64  # up to which reading a matrix takes the time
STRIP_COLUMNS = 1024  # a wider matrix fills the chip by itself
# Both are in bytes that a cube could load in the same time, for each input channel.
DEQUANTISING_COST = 16  # of a column
STEP_COST = 16


@dataclass(frozen=True)
class MatmulSchedule:
    """How a matmul is tiled: the most that one grid step takes of each axis.

    For a TPU, use multiples of 16, 128 and 128.

    Attributes:
        rows: Tokens.
        columns: Output channels.
        depth: Input channels. The largest multiple of 128 up to this that divides them is used.
            A quantised matrix is taken at its whole depth.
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


def choose_schedule(
    tokens: int, weight: Weight, dtype: jnp.dtype, backend: Backend
) -> MatmulSchedule:
    """Returns the tuned schedule for a product with a matrix or a stack, or else a default."""
    if weight.is_plain:
        key = tuning_key(tokens, weight.data, dtype)
        return tuned_schedule(MatmulSchedule, *key, backend) or MatmulSchedule()
    if backend != "ascend":
        return MatmulSchedule()
    if len(weight.shape) == 3:
        # How many experts are chosen is not known yet. If few can be, each needs many cores.
        return MatmulSchedule(columns=32 if tokens <= 16 else 128 if tokens <= 512 else 256)
    return _balanced(tokens, weight, dtype, target_chip(None).groups)


def choose_schedules(
    tokens: int, weights: Sequence[Weight], dtype: jnp.dtype, backend: Backend
) -> list[MatmulSchedule | None]:
    """Returns schedules for products of the same tokens, or None where the usual one is best.

    Ascend merges their launches, so their blocks are chosen to fill the chip together. A schedule
    that the user has stored comes first.
    """
    joint = None
    if backend == "ascend" and len(weights) > 1 and all(weight.is_plain for weight in weights):
        joint = _joint(tokens, weights, target_chip(None).groups)
    keys = (tuning_key(tokens, weight.data, dtype) for weight in weights)
    return [joint and (users_schedule(MatmulSchedule, *key) or joint) for key in keys]


def _joint(tokens: int, weights: Sequence[Weight], cubes: int) -> MatmulSchedule | None:
    """Gives each cube one block of one matrix, or for many tokens one strip of all the matrices."""
    outputs = [weight.shape[0] for weight in weights]
    depth = max(weights[0].shape[1], LANES)
    tile_rows, tile_columns = CUBE_TILE
    if tokens <= FEW_TOKENS:
        for columns in range(FRACTAL, tile_columns + 1, FRACTAL):
            if sum(cdiv(size, columns) for size in outputs if size >= FRACTAL) <= cubes:
                return MatmulSchedule(FEW_TOKENS, columns, depth)
    strip = cdiv(tokens, cubes * FRACTAL) * FRACTAL
    if strip > tile_rows and max(outputs) <= STRIP_COLUMNS:
        return MatmulSchedule(strip, STRIP_COLUMNS, depth)
    return None


def _balanced(tokens: int, weight: Weight, dtype: jnp.dtype, cubes: int) -> MatmulSchedule:
    """Returns the blocks of a quantised matrix that leave Ascend's busiest core the least to do.

    A cube is limited by what it loads, for each tile of its result.
    """
    outputs = weight.shape[0]
    is_int8 = weight.format == "w8a8"
    tile_rows, tile_columns = CUBE_TILE

    def work(schedule: MatmulSchedule) -> float:
        rows = min(schedule.rows, tokens)
        columns = schedule.columns
        steps = cdiv(tokens, rows) * cdiv(outputs, columns)
        loaded = rows * cdiv(columns, tile_columns) + columns * cdiv(rows, tile_rows)
        loaded *= 1 if is_int8 else dtype.itemsize
        dequantised = 0 if is_int8 else columns * DEQUANTISING_COST
        if steps <= cubes:
            return loaded + dequantised
        # A cube then serves two steps, each of which has a vector core.
        return cdiv(steps, 2 * cubes) * (2 * loaded + dequantised + STEP_COST)

    # Taller blocks dequantise each weight fewer times. They only cost W8A8 its overlap.
    heights = [tile_rows << n for n in range(1 if is_int8 else 5)]
    widest = 4 * tile_columns if is_int8 and tokens <= tile_rows else tile_columns
    widths = range(widest, 0, -FRACTAL)
    return min((MatmulSchedule(*block) for block in product(heights, widths)), key=work)
