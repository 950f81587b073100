"""How a step's flat tokens divide into sequences."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

MAX_DECODE_TOKENS = 8  # in a row: one, and its drafts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """One entry for each sequence in a step, in the order of their tokens.

    Slots are distinct. A row of length 0 is padding, and leaves its slot as it was.
    """

    starts: Array  # [rows] where its tokens begin in the flat arrays
    lengths: Array  # [rows] how many tokens it has in this step
    positions: Array  # [rows] how many it had before this step
    slots: Array  # [rows] where its recurrent state lives
    # When set, row r starts at r * stride, so flat arrays reshape to [rows, stride].
    stride: int | None = field(default=None, metadata={"static": True})
    whole: "Rows | None" = None  # the step's, if these are one sp rank's piece of them

    @property
    def count(self) -> int:
        return self.starts.shape[0]

    @property
    def is_decode(self) -> bool:
        return self.stride is not None and self.stride <= MAX_DECODE_TOKENS

    @property
    def fresh(self) -> Array:
        """Rows that begin a sequence: whatever their slot holds belongs to someone else."""
        return (self.positions == 0) & (self.lengths > 0)

    def locate(self, tokens: int) -> tuple[Array, Array, Array]:
        """For each flat token: its row, its offset in that row, and whether it is real."""
        index = jnp.arange(tokens, dtype=jnp.int32)
        row = jnp.sum(self.starts[1:] <= index[:, None], axis=1, dtype=jnp.int32)
        offset = index - self.starts[row]
        return row, offset, offset < self.lengths[row]

    def piece(self, first: Array | int, tokens: int) -> "Rows":
        """What lies in so many flat tokens from `first` on. A row outside them has length 0."""
        bounds = self.starts, self.starts + self.lengths
        starts, ends = (jnp.clip(x - first, 0, tokens) for x in bounds)
        earlier = jnp.clip(first - self.starts, 0, self.lengths)
        return Rows(starts, ends - starts, self.positions + earlier, self.slots)

    def gather(self, pool: Array) -> Array:
        """Each row's entry of a pool [slots, ...], or zeros for a fresh row."""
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
