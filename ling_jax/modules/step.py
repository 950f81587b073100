"""What one forward pass is given: tokens, where each row stands, and the caches."""

from dataclasses import dataclass, field

import jax
from jax import Array

from ling_jax.kernels.rows import Rows

PAGE_SIZE = 128  # the tokens in a rank's page


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    token_ids: Array  # [tokens], every row's tokens end to end, then padding
    rows: Rows
    page_table: Array  # [rows, pages] each row's latent pages, in order
    # Its rows end in drafts. So recurrent states stay as they were, until `Ling.commit`.
    is_tentative: bool = field(default=False, metadata={"static": True})

    @property
    def positions(self) -> Array:
        """[tokens] each token's place in its own sequence."""
        row, offset, _ = self.rows.locate(self.token_ids.shape[0])
        return self.rows.positions[row] + offset


@dataclass(frozen=True)
class CacheSize:
    """Of one data-parallel replica, whose steps number slots and pages from 0."""

    slots: int
    pages: int
    page_size: int = PAGE_SIZE  # in tokens, of which each cp rank holds an equal run
    drafts: int = 0  # the most in a row of a tentative step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KdaCache:
    states: Array  # [slots, heads, key, value] float32
    # q, k and v before their convolutions: [slots, width - 1, heads d]
    histories: tuple[Array, ...]
    # The last tentative step's projections, [slots, 1 + drafts, ...]. Empty without drafts.
    journal: tuple[Array, ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlaCache:
    pages: Array  # [pages, page size, latent + rotary]
    index_keys: Array | None = None  # a sparse layer's: [pages, page size / pool, width]
    # If those are pooled, the last few tokens' keys and gates, in a ring: [slots, tokens, 2 width]
    recent: Array | None = None


LayerCache = KdaCache | MlaCache
