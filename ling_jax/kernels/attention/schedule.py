"""Tile choices for the paged attention kernel."""

from dataclasses import dataclass

from ling_jax.kernels.pallas import check_positive


@dataclass(frozen=True)
class AttentionSchedule:
    """`query_rows` caps a tile's (token, head) pairs, though it has every head of a token."""

    query_rows: int = 128

    def __post_init__(self) -> None:
        check_positive(self)
