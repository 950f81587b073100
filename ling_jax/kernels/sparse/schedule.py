"""Tile choices for sparse attention's kernels, and the shapes by which tuned ones are stored."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from ling_jax.errors import LingError
from ling_jax.kernels.pallas import check_positive
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import ANY_SIZE, ANY_TOKENS_AND_HEADS, LIKE_SIZE, Key, Tolerances

VECTOR_CORES = 40  # that an untuned schedule tries to fill


@dataclass(frozen=True)
class ScoreSchedule:
    """How the kernel that scores the indexer's keys is tiled.

    Attributes:
        pages: Pages of keys in a grid step. It takes more if these hold fewer than 128 keys.
    """

    TOLERANCES: ClassVar[Tolerances] = ANY_TOKENS_AND_HEADS

    pages: int = 8

    def __post_init__(self) -> None:
        check_positive(self)

    @staticmethod
    def key(q: Array, keys: Array, rows: Rows) -> Key:
        shape = dict(zip(("tokens", "heads", "width"), q.shape, strict=True))
        shape |= {"tokens": len(q) // (rows.stride or 1), "page": keys.shape[1]}
        return "index_scores", {**shape, "dtype": q.dtype.name}


@dataclass(frozen=True)
class TopKSchedule:
    """How the top-k kernels are tiled.

    Attributes:
        block: Scores that share a peak. Larger blocks make for fewer rounds, and longer ones.
        rows: Rows of 128 scores in a grid step of the kernel that finds the peaks.
    """

    TOLERANCES: ClassVar[Tolerances] = {"tokens": ANY_SIZE, "keys": LIKE_SIZE}

    block: int = 8
    rows: int = 32

    def __post_init__(self) -> None:
        check_positive(self)
        if self.block not in (2, 4, 8, 16, 32, 64, 128):
            raise LingError(
                f"TopKSchedule's block is {self.block}; use a power of two from 2 to 128."
            )

    @staticmethod
    def key(scores: Array, k: int) -> Key:
        return "top_k", {"tokens": len(scores), "keys": scores.shape[1], "k": k}

    @classmethod
    def default(cls, scores: Array, k: int) -> "TopKSchedule":
        """Returns larger tiles for a longer list, so that peaks are about as many as candidates."""
        block = next((size for size in (8, 16) if scores.shape[1] <= k * size**2), 32)
        return cls(block, rows=32 if block == 8 else 64)


@dataclass(frozen=True)
class GatherSchedule:
    """How the kernel that attends to the chosen latents is tiled.

    Attributes:
        latents: Those that are gathered for one pair of matmuls.
        splits: Parallel parts of a token's latents. XLA merges their results.
    """

    TOLERANCES: ClassVar[Tolerances] = ANY_TOKENS_AND_HEADS

    latents: int = 128
    splits: int = 2

    def __post_init__(self) -> None:
        check_positive(self)

    @staticmethod
    def key(q: Array, starts: Array, pool: int, rank: int) -> Key:
        shape = dict(zip(("tokens", "heads", "width"), q.shape, strict=True))
        shape |= {"rank": rank, "budget": starts.shape[1] * pool - pool * (pool > 1), "pool": pool}
        return "mla_gathered", {**shape, "dtype": q.dtype.name}

    @classmethod
    def default(cls, q: Array) -> "GatherSchedule":
        return cls(splits=2 * max(1, VECTOR_CORES // 2 // len(q)))
