"""Paged caches that are spread over the cp ranks. Queries go to them, and they never move.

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
from sharding.axes import SP, TP
from sharding.collectives import Group
from sharding.layout import Layout


class Places(NamedTuple):
    """Where new entries belong."""

    row: Array
    position: Array  # counted in entries, from the sequence's start
    real: Array


@dataclass(frozen=True)
class Context:
    """A step's sequences, as one rank sees their caches."""

    layout: Layout
    rows: Rows
    page_table: Array
    tokens: int  # this rank's

    @property
    def _by_head(self) -> Group:
        """cp takes all that it can from tp. These ranks have other heads of the same tokens."""
        return Group(self.layout, TP, math.gcd(self.layout.cp, self.layout.tp))

    @property
    def _by_token(self) -> Group:
        """The rest is from sp. These have other tokens in prefill, and the same in decode."""
        return Group(self.layout, SP, self.layout.cp // self._by_head.size)

    @property
    def rank(self) -> Array | int:
        return self._by_token.index() * self._by_head.size + self._by_head.index()

    def count_held(self, entries: Array, page_size: int) -> Array:
        """Of a sequence's first `entries`, those that are on this rank."""
        pages, rest = jnp.divmod(entries, self.layout.cp * page_size)
        return pages * page_size + jnp.clip(rest - self.rank * page_size, 0, page_size)

    def position_of(self, held: Array, page_size: int) -> Array:
        """In its sequence, of an entry that is numbered among this rank's."""
        page, within = jnp.divmod(held, page_size)
        return (page * self.layout.cp + self.rank) * page_size + within

    def gather_step(self, x: Array) -> Array:
        """x [tokens, ...] for the whole step."""
        return Group(self.layout, SP).all_gather(x) if self.rows.whole else x

    def append(self, pages: Array, entries: Array) -> Array:
        """Writes an entry [tokens, width] for each token, after those that its row already has."""
        entries, rows = self.gather_step(entries), self.rows.whole or self.rows
        row, offset, real = rows.locate(len(entries))
        return self.write(pages, entries, Places(row, rows.positions[row] + offset, real))

    def write(self, pages: Array, entries: Array, places: Places) -> Array:
        run, within = jnp.divmod(places.position, pages.shape[1])
        number, owner = jnp.divmod(run, self.layout.cp)
        is_own = places.real & (owner == self.rank)
        page = jnp.where(is_own, self.page_table[places.row, number], len(pages))
        return pages.at[page, within].set(to_storage(entries), mode="drop")

    @property
    def query_rows(self) -> Rows:
        """Those of `gather_tokens`."""
        if not (whole := self.rows.whole):
            return self.rows
        size = self._by_token.size
        group = Group(self.layout, SP).index() // size
        return whole.piece(group * size * self.tokens, size * self.tokens)

    def rows_over(self, pages: Array) -> Rows:
        """`query_rows`, with positions counted from the start of this rank's first page."""
        rows = self.query_rows
        return replace(rows, positions=rows.positions - self.rank * pages.shape[1])

    def gather_tokens(self, x: Array) -> Array:
        """x [tokens, ...] for every token that attends to this rank's entries."""
        return self._by_token.all_gather(x) if self.rows.whole else x

    def gather_queries(self, q: Array) -> Array:
        """The same for q [tokens, heads, width], with every head that does."""
        return self.gather_tokens(self._by_head.all_gather(q, axis=1))

    def gather_ranks(self, x: Array) -> Array:
        """[cp, ...]: each rank's x."""
        return self._by_token.all_gather(self._by_head.all_gather(x[None]))

    def merge(self, part: Array, log_sum: Array, wire: DTypeLike) -> Array:
        """The output for this rank's own tokens and heads, from each one's part for all queries."""
        if self.layout.cp == 1:
            return part
        share = jnp.exp(log_sum - jax.nn.logsumexp(self.gather_ranks(log_sum), axis=0))
        term = self._by_head.reduce_scatter((part * share[..., None]).astype(wire), axis=1)
        add = self._by_token.reduce_scatter if self.rows.whole else self._by_token.all_reduce
        return add(term).astype(jnp.float32)
