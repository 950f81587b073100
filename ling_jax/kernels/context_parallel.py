"""Context parallelism (cp): paged caches that stay on their ranks, while queries go to them.

A sequence's page holds cp runs of tokens, one on each rank under the same page number. So the
scheduler sees only larger pages, and a rank's kernels see only its own. With cp = 1, it has all.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import to_storage
from sharding.collectives import Group
from sharding.layout import Layout


class Places(NamedTuple):
    """The row and the position of each new cache entry."""

    row: Array
    position: Array  # counted in entries, from the sequence's start
    real: Array


@dataclass(frozen=True)
class Context:
    """A step's sequences, as one rank sees their caches.

    Attributes:
        tokens: The number of this rank's tokens.
        sharing: How many consecutive tp ranks would cache the same entries. By default all do.
    """

    layout: Layout
    rows: Rows
    page_table: Array
    tokens: int
    sharing: int | None = None

    @property
    def _by_head(self) -> Group:
        """The cp ranks along tp, which have other heads of the same tokens. cp takes tp first."""
        size = math.gcd(self.layout.cp, self.sharing or self.layout.tp)
        return Group(self.layout, self.layout.degree_axes("tp"), size)

    @property
    def _by_token(self) -> Group:
        """The cp ranks along sp, which have other tokens in prefill and the same in decode."""
        return replace(self._sp_ranks, run=self.layout.cp // self._by_head.size)

    @property
    def _sp_ranks(self) -> Group:
        return Group(self.layout, self.layout.degree_axes("sp"))

    @property
    def rank(self) -> Array | int:
        return self._by_token.index() * self._by_head.size + self._by_head.index()

    def count_held(self, entries: Array, page_size: int) -> Array:
        """Counts how many of a sequence's first `entries` are on this rank."""
        pages, rest = jnp.divmod(entries, self.layout.cp * page_size)
        return pages * page_size + jnp.clip(rest - self.rank * page_size, 0, page_size)

    def position_of(self, held: Array, page_size: int) -> Array:
        """Returns the position in its sequence of an entry that is numbered among this rank's."""
        page, within = jnp.divmod(held, page_size)
        return (page * self.layout.cp + self.rank) * page_size + within

    def gather_step(self, x: Array) -> Array:
        """Gathers x [tokens, ...] for the whole step from the sp ranks."""
        return self._sp_ranks.all_gather(x) if self.rows.whole else x

    def append(self, pages: Array, entries: Array) -> Array:
        """Writes an entry [tokens, ...] for each token, after those that its row already has."""
        entries, rows = self.gather_step(entries), self.rows.whole or self.rows
        row, offset, real = rows.locate(len(entries))
        return self.write(pages, entries, Places(row, rows.positions[row] + offset, real))

    def write(self, pages: Array, entries: Array, places: Places) -> Array:
        run, within = jnp.divmod(places.position, pages.shape[1])
        number, owner = jnp.divmod(run, self.layout.cp)
        is_own = places.real & (owner == self.rank)
        page = jnp.where(is_own, self.page_table[places.row, number], len(pages))
        stored = entries if entries.dtype == pages.dtype else to_storage(entries)
        return pages.at[page, within].set(stored, mode="drop", unique_indices=True)

    @property
    def query_rows(self) -> Rows:
        """The ragged batch of the tokens that `gather_tokens` returns."""
        if not (whole := self.rows.whole):
            return self.rows
        size = self._by_token.size
        group = self._sp_ranks.index() // size
        return whole.piece(group * size * self.tokens, size * self.tokens)

    def rows_over(self, pages: Array) -> Rows:
        """Returns `query_rows`, with positions counted from the start of this rank's first page."""
        rows = self.query_rows
        return replace(rows, positions=rows.positions - self.rank * pages.shape[1])

    def gather_tokens(self, x: Array) -> Array:
        """Gathers x [tokens, ...] for every token that attends to this rank's entries."""
        return self._by_token.all_gather(x) if self.rows.whole else x

    def gather_queries(self, q: Array) -> Array:
        """Gathers q [tokens, heads, width] for every token and head that attends to them."""
        return self.gather_tokens(self._by_head.all_gather(q, axis=1))

    def gather_ranks(self, x: Array) -> Array:
        """Stacks every cp rank's x, as [cp, ...]."""
        return self._by_token.all_gather(self._by_head.all_gather(x[None]))

    def merge(self, part: Array, log_sum: Array, wire: DTypeLike) -> Array:
        """Merges every rank's part for all queries into the output for this rank's queries."""
        if self.layout.cp == 1:
            return part
        share = jnp.exp(log_sum - jax.nn.logsumexp(self.gather_ranks(log_sum), axis=0))
        weighted = (part * share[..., None]).astype(wire)
        partial_sum = self._by_head.reduce_scatter(weighted, axis=1)
        add = self._by_token.reduce_scatter if self.rows.whole else self._by_token.all_reduce
        return add(partial_sum).astype(jnp.float32)
