"""The inputs of one forward pass: its tokens, and where each sequence's caches are."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.rows import Rows
from ling_jax.modules.cache import PAGE_SIZE, CacheSize
from sharding.partitioning import Partitioning


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """A ragged batch of tokens.

    Attributes:
        token_ids: [tokens], every row's tokens end to end, then padding.
        rows: Where each sequence's tokens are, how many it had before, and its state's slot.
        page_table: [rows, pages], each row's pages in order.
        is_speculative: Its rows end in drafts, so recurrent states must stay as they were until
            `commit` is told how many were accepted.
    """

    token_ids: Array
    rows: Rows
    page_table: Array
    is_speculative: bool = field(default=False, metadata={"static": True})

    @property
    def positions(self) -> Array:
        """Each token's place in its own sequence, as [tokens]."""
        row, offset, _ = self.rows.locate(self.token_ids.shape[0])
        return self.rows.positions[row] + offset


def dense_step(token_ids: Array, partitioning: Partitioning) -> tuple[Step, CacheSize]:
    """Returns the step of [batch, time] new sequences, and the size of the caches that it needs."""
    batch, time = token_ids.shape
    page_size = PAGE_SIZE * partitioning.layout.cp
    pages = batch * -(-time // page_size)
    rows = Rows.dense(batch, time)
    page_table = jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1)
    return Step(token_ids.reshape(-1), rows, page_table), CacheSize(batch, pages, page_size)
