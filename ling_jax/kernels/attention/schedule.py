"""Tile choices for the paged attention kernel."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jax import Array

from ling_jax.kernels.pallas import check_positive
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import ANY_TOKENS_AND_HEADS, Tolerances


@dataclass(frozen=True)
class AttentionSchedule:
    """How the attention kernel is tiled.

    Attributes:
        query_rows: The most (token, head) pairs in a matmul. A token's heads that share a key-value
            head always stay together.
        pages: Pages in a grid step, where none of them needs a mask.
        splits: Parallel parts of the context, for when tiles are few. Their results are merged
            afterwards. There are no more than a page table has pages.
    """

    TOLERANCES: ClassVar[Tolerances] = ANY_TOKENS_AND_HEADS

    query_rows: int = 128
    pages: int = 1
    splits: int = 1

    def __post_init__(self) -> None:
        check_positive(self)


def tuning_key(q: Array, pages: Array, rows: Rows, rank: int) -> tuple[str, dict[str, Any]]:
    """Returns the latent kernel's name and the shape under which its tuned schedule is stored."""
    sizes = dict(zip(("tokens", "heads", "width"), q.shape, strict=True))
    shape = {**sizes, "rank": rank, "page": pages.shape[1], "dtype": q.dtype.name}
    return (
        ("mla_decode", shape | {"tokens": rows.count}) if rows.is_decode else ("mla_prefill", shape)
    )
