"""The metadata of a ragged batch: how a step's flat tokens divide into sequences."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MAX_DECODE_TOKENS = 8  # in a row: one, and its drafts


class TokenPlaces(NamedTuple):
    """Where each token of a step's flat arrays belongs. Each field is [tokens]."""

    row: Array
    offset: Array  # from the start of its row in this step
    is_real: Array  # false for padding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A ragged batch, with one row for each sequence in a step, in the order of their tokens.

    `starts` and `lengths` do the job of FlashAttention's `cu_seqlens`, but allow gaps.
    Slots are distinct. A row of length 0 is padding, and leaves its slot as it was.
    """

    starts: Array  # [rows] where its tokens begin in the flat arrays
    lengths: Array  # [rows] how many tokens it has in this step
    positions: Array  # [rows] how many it had before this step
    slots: Array  # [rows] where its recurrent state lives
    # When set, row r starts at r * stride, so flat arrays reshape to [rows, stride].
    stride: int | None = field(default=None, metadata={"static": True})
    whole: "Rows | None" = None  # the step's, if these are one sp rank's piece of them

    @classmethod
    def dense(cls, batch: int, time: int) -> "Rows":
        """Returns the rows of a [batch, time] array of new sequences, each in its own slot."""
        index = jnp.arange(batch, dtype=jnp.int32)
        return cls(index * time, jnp.full_like(index, time), jnp.zeros_like(index), index, time)

    @property
    def count(self) -> int:
        return self.starts.shape[0]

    @property
    def is_decode(self) -> bool:
        return self.stride is not None and self.stride <= MAX_DECODE_TOKENS

    @property
    def fresh(self) -> Array:
        """Marks the rows that begin a sequence, whose slots still hold another's state."""
        return (self.positions == 0) & (self.lengths > 0)

    def locate(self, tokens: int) -> TokenPlaces:
        """Finds the row of each of so many flat tokens."""
        index = jnp.arange(tokens, dtype=jnp.int32)
        row = jnp.sum(self.starts[1:] <= index[:, None], axis=1, dtype=jnp.int32)
        offset = index - self.starts[row]
        return TokenPlaces(row, offset, offset < self.lengths[row])

    def piece(self, first: Array | int, tokens: int) -> "Rows":
        """Cuts the batch to `tokens` flat tokens from `first` on. Other rows get length 0."""
        bounds = self.starts, self.starts + self.lengths
        starts, ends = (jnp.clip(x - first, 0, tokens) for x in bounds)
        earlier = jnp.clip(first - self.starts, 0, self.lengths)
        return Rows(starts, ends - starts, self.positions + earlier, self.slots)

    def gather(self, pool: Array) -> Array:
        """Returns each row's entry of a pool [slots, ...], or zeros for a fresh row."""
        return jnp.where(self.fresh.reshape(-1, *[1] * (pool.ndim - 1)), 0, pool[self.slots])


def enumerate_tiles(tiles_per_group: Array, most: int) -> tuple[Array, Array, Array]:
    """Numbers the tiles of several groups in one sequence of at most `most`.

    Returns their count, each tile's group and its index within that group. Entries past the
    count belong to the last group and go on counting.
    """
    ends = jnp.cumsum(tiles_per_group, dtype=jnp.int32)
    tile = jnp.arange(most, dtype=jnp.int32)
    group = jnp.sum(ends[:-1] <= tile[:, None], axis=1, dtype=jnp.int32)
    return ends[-1], group, tile - (ends - tiles_per_group)[group]
