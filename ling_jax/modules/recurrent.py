"""What the linear attentions share: a state for each sequence, and a way to undo drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from ling_jax.kernels import sequence_parallel
from ling_jax.kernels.delta_rule.api import recur
from ling_jax.kernels.delta_rule.inputs import Inputs
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import StatefulModule
from ling_jax.modules.cache import CacheSpec, Leaf, per_sequence
from ling_jax.modules.step import Step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrentCache(Generic[Leaf]):
    """What a linear attention keeps for each sequence.

    Attributes:
        states: [slots, heads, key, value].
        histories: The last inputs of each convolution, [slots, width - 1, channels].
        replay: The last speculative step's projections, [slots, 1 + drafts, channels].
    """

    states: Leaf
    histories: tuple[Leaf, ...] = ()
    replay: tuple[Leaf, ...] = ()


def replay_specs(drafts: int, widths: Sequence[int]) -> tuple[CacheSpec, ...]:
    """Declares the replay buffers for projections of these widths, which are split by head."""
    if not drafts:
        return ()
    return tuple(per_sequence((None, 1 + drafts), ("heads", x), content="replay") for x in widths)


def by_head(x: Array, width: int) -> Array:
    return rearrange(x, "t (head d) -> t head d", d=width)


class RecurrentModule(StatefulModule[RecurrentCache[Array]]):
    """A token mixer whose memory is a state of fixed size.

    A subclass implements `scan`, and its `forward` calls `scan_or_verify`.
    """

    splits_sequences = True

    def scan(
        self, projections: Sequence[Array], rows: Rows, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        """Runs all that is recurrent, from arrays [tokens, channels] to [tokens, heads, value]."""
        raise NotImplementedError(f"{type(self).__name__} must implement scan.")

    def scan_or_verify(
        self, projections: Sequence[Array], step: Step, cache: RecurrentCache[Array]
    ) -> tuple[Array, RecurrentCache[Array]]:
        """Calls `scan`, on a scratch copy of the rows' states if the step has drafts.

        A state cannot be rolled back, and a token's projections are far smaller than a state is.
        So those are recorded, for `commit` to replay.
        """
        rows = step.rows
        if not step.is_speculative:
            return self.scan(projections, rows, cache)
        scratch = jax.tree.map(lambda pool: pool[rows.slots], replace(cache, replay=()))
        scratch_rows = replace(rows, slots=jnp.arange(rows.count, dtype=jnp.int32))
        o, _ = self.scan(projections, scratch_rows, scratch)
        replay = tuple(
            pool.at[rows.slots].set(x.reshape(rows.count, -1, x.shape[1]), unique_indices=True)
            for pool, x in zip(cache.replay, projections, strict=True)
        )
        return o, replace(cache, replay=replay)

    def commit(self, rows: Rows, cache: RecurrentCache[Array]) -> RecurrentCache[Array]:
        """Replays the accepted tokens of the last speculative step onto the real states."""
        replayed = [rearrange(x[rows.slots], "row t c -> (row t) c") for x in cache.replay]
        _, cache = self.scan(replayed, rows, cache)
        return cache

    def recur(
        self, inputs: Inputs, states: Array, rows: Rows, lower_bound: float | None = None
    ) -> tuple[Array, Array]:
        """Runs the recurrence on this module's backend, and across its sp ranks."""
        kernel = partial(recur, lower_bound=lower_bound, backend=self.backend, dtype=self.dtype)
        return sequence_parallel.recur(self.partitioning.ranks, kernel, inputs, states, rows)
