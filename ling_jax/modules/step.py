"""The inputs of one forward pass: its tokens, and where each sequence's caches are."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
        image_features: [tokens, hidden], which replace the embeddings where `is_image` [tokens].
        axis_positions: [tokens, 3], each token's time, row and column, where images have those.
    """

    token_ids: Array
    rows: Rows
    page_table: Array
    is_speculative: bool = field(default=False, metadata={"static": True})
    image_features: Array | None = None
    is_image: Array | None = None
    axis_positions: Array | None = None

    @property
    def positions(self) -> Array:
        """Each token's place in its own sequence, as [tokens]."""
        row, offset, _ = self.rows.locate(self.token_ids.shape[0])
        return self.rows.positions[row] + offset

    @property
    def rotary_positions(self) -> Array:
        """What `Rope` turns each token by."""
        return self.positions if self.axis_positions is None else self.axis_positions

    def map_tokens(self, function: Callable[[Array], Array]) -> "Step":
        """Applies a function to each of the arrays that have an entry for every token."""
        names = "token_ids", "image_features", "is_image", "axis_positions"
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **jax.tree.map(function, arrays))


class Patches(NamedTuple):
    """One image as a tower takes it. Padding may follow its patches.

    Attributes:
        values: [patches, 3 * patch_size²], with the patches of a token together.
        places: [patches, 2], each patch's row and column.
        grid: [2], the image's rows and columns of patches.
    """

    values: Array
    places: Array
    grid: Array


def dense_step(token_ids: Array, partitioning: Partitioning) -> tuple[Step, CacheSize]:
    """Returns the step of [batch, time] new sequences, and the size of the caches that it needs."""
    batch, time = token_ids.shape
    page_size = PAGE_SIZE * partitioning.layout.cp
    pages = batch * -(-time // page_size)
    rows = Rows.dense(batch, time)
    page_table = jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1)
    return Step(token_ids.reshape(-1), rows, page_table), CacheSize(batch, pages, page_size)
