"""Three ways to apply the decay between the tokens of a chunk.

With G the running sum of the log decay, a chunk needs sum_d x_id k_jd exp(G_id - G_jd) for j <= i.
For a matmul to do that sum, the exponential must be split into a factor for i and one for j. The
obvious split, exp(G_i) exp(-G_j), overflows. And once G is large, a difference of two running sums
has lost the small decays that follow a large one.
"""

from collections.abc import Sequence
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.pallas import dot

# float32's exp is 0 from -104 down, so raising a log decay to this changes no result. It keeps
# sums finite, so that a matmul can mask them by zeros.
_UNDERFLOWED = -256.0


class Decay(Protocol):
    """A chunk's decays. An axis of `key` channels has length 1 if the gate is a scalar."""

    def scores(self, lefts: Sequence[Array], k: Array, dtype: DTypeLike) -> list[Array]:
        """Returns sum_d x_id k_jd exp(G_id - G_jd) for each x in `lefts`, which are q and then k.

        They are meaningful for j < i, and q's also for j = i.
        """

    def since_start(self) -> tuple[Array, Array]:
        """Returns exp G as [chunk, key], and G_last as [1, key]."""

    def until_end(self, total: Array) -> Array:
        """Returns exp(G_last - G) as [chunk, key], given G_last."""


def coordinates(size: int) -> tuple[Array, Array]:
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    return row, column


def joins(row: Array, column: Array, width: int) -> Array:
    """Marks the blocks below the diagonal that join two diagonal blocks of `width` into one."""
    return (column < row) & ((row ^ column) >= width) & ((row ^ column) < 2 * width)


def finite(g: Array) -> Array:
    """Returns a log decay that has the same effect as `g`, and is never -inf."""
    return jnp.maximum(g.astype(jnp.float32), _UNDERFLOWED)


def _sums(over: Array, g: Array) -> Array:
    """Row i of the result sums the rows of `g` that row i of `over` marks."""
    return dot(over.astype(jnp.float32), g, jnp.float32)


class BoundedDecay:
    """Splits the exponent at the first row of each band of tokens.

    One factor grows along the band, so the gate must have a bound. No output depends on a later
    token, even in its rounding.
    """

    def __init__(self, g: Array, band: int) -> None:
        row, column = coordinates(len(g))
        self.running = _sums(column <= row, g)
        self.band = band

    def scores(self, lefts: Sequence[Array], k: Array, dtype: DTypeLike) -> list[Array]:
        size, band, running = len(k), self.band, self.running
        bands = []
        for start in range(0, size, band):
            end = start + band
            anchor = running[start : start + 1]
            decay = jnp.exp(running[start:end] - anchor)
            left = jnp.concatenate([x[start:end] * decay for x in lefts])
            right = k[:end] * jnp.exp(anchor - running[:end])
            scores = dot(left, right, dtype, contracted=(1, 1))
            if end < size:
                later = jnp.zeros((len(left), size - end), jnp.float32)
                scores = jnp.concatenate([scores, later], 1)
            bands.append([scores[n : n + band] for n in range(0, len(left), band)])
        return [jnp.concatenate(each) for each in zip(*bands, strict=True)]

    def since_start(self) -> tuple[Array, Array]:
        return jnp.exp(self.running), self.running[len(self.running) - 1 :]

    def until_end(self, total: Array) -> Array:
        return jnp.exp(total - self.running)


class _SummedDecay:
    """Sums each exponent over just the tokens that it spans, so nothing cancels or grows."""

    def __init__(self, g: Array) -> None:
        self.g = finite(g)
        self.row, self.column = coordinates(len(g))


class UnboundedDecay(_SummedDecay):
    """Halves the chunk again and again, and splits the exponent where the halves meet.

    Each pair j < i lies across exactly one such cut. Both of its factors then decay away from the
    cut, so neither is above 1, whatever the gate. All the cuts of one level share a matmul.
    """

    def scores(self, lefts: Sequence[Array], k: Array, dtype: DTypeLike) -> list[Array]:
        row, column, size = self.row, self.column, len(k)
        scores = [(x * k).sum(axis=1, keepdims=True) for x in lefts[:1]] + [jnp.float32(0)]
        for level in range(size.bit_length() - 1):
            width = 2**level
            is_after_cut = (row & width) != 0
            toward_cut = ((row ^ column) < width) & ((column <= row) == is_after_cut)
            decay = jnp.exp(_sums(toward_cut, self.g))
            decayed = [(x * decay).astype(dtype) for x in lefts]
            across = joins(row, column, width)
            scores = [
                jnp.where(across, dot(x, decayed[-1], dtype, contracted=(1, 1)), others)
                for x, others in zip(decayed, scores, strict=True)
            ]
        return scores

    def since_start(self) -> tuple[Array, Array]:
        running = _sums(self.column <= self.row, self.g)
        return jnp.exp(running), running[len(running) - 1 :]

    def until_end(self, total: Array) -> Array:
        return jnp.exp(_sums(self.column > self.row, self.g))


class ScalarDecay(_SummedDecay):
    """With one decay for all channels, the exponential comes out of the sum, and needs no split."""

    def __init__(self, g: Array) -> None:
        super().__init__(g)
        after_column = jnp.where(self.column < self.row, self.g, 0.0)
        self.between = jnp.exp(_sums(self.column <= self.row, after_column))

    def scores(self, lefts: Sequence[Array], k: Array, dtype: DTypeLike) -> list[Array]:
        return [dot(x, k, dtype, contracted=(1, 1)) * self.between for x in lefts]

    def since_start(self) -> tuple[Array, Array]:
        return jnp.exp(self.g[:1]) * self.between[:, :1], self.g.sum(axis=0, keepdims=True)

    def until_end(self, total: Array) -> Array:
        return self.between[len(self.between) - 1 :].T
