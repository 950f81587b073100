"""Draws tokens on the device, so that a step brings back one integer for each row of logits.

The distribution is that of `distribution.sample`. A row's token depends only on its own logits,
settings and key, and so not on the rest of its batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ling_jax.sampling import SamplingParams

Method = Literal["greedy", "top_k", "whole"]  # the last draws from the whole vocabulary
MAX_TOP_K = 64
NOT_FINITE = -1  # is drawn from a row with any logit that is not finite
_BLOCK = 256  # the whole vocabulary is searched in blocks of this many tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """Each row's sampling parameters, as [rows].

    Attributes:
        top_k: 1 for a greedy row, and 0 for one that draws from the whole vocabulary.
        key: [rows, 2], a Threefry key of a reply's own number and the token's position.
    """

    inverse_temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    key: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws:
    """What a pass draws. A method that no row uses is not compiled, and greedy rows need none."""

    settings: Settings | None = None
    has_top_k: bool = field(default=False, metadata={"static": True})
    has_whole: bool = field(default=False, metadata={"static": True})


class Draw(NamedTuple):
    """What one row of logits asks for."""

    row: int
    params: SamplingParams
    key: tuple[int, int]


def method_for(params: SamplingParams) -> Method | None:
    """Returns the method that can draw with a temperature and a top-k, if there is one."""
    if not params.temperature:
        return "greedy"
    top_k = params.top_k or 0
    if top_k > MAX_TOP_K:
        return None
    return "top_k" if top_k > 0 else "whole"


def pack_draws(draws: Sequence[Draw], rows: int) -> Draws:
    """Returns the arrays for that many rows of logits. A row with no draw is greedy."""
    sampled = [each for each in draws if each.params.temperature]
    if not sampled:
        return Draws()
    inverse_temperature, top_p = np.ones((2, rows), np.float32)
    top_k = np.ones(rows, np.int32)
    min_p = np.zeros(rows, np.float32)
    keys = np.zeros((rows, 2), np.uint32)
    for row, params, key in sampled:
        inverse_temperature[row] = 1 / max(params.temperature or 0, 1e-30)
        top_k[row] = max(params.top_k or 0, 0)
        top_p[row] = params.top_p or 1
        min_p[row] = params.min_p
        keys[row] = key
    methods = {method_for(each.params) for each in sampled}
    arrays = cast(list[Array], [inverse_temperature, top_k, top_p, min_p, keys])
    return Draws(Settings(*arrays), "top_k" in methods, "whole" in methods)


def every_kind(methods: Sequence[Method], rows: int) -> Iterator[Draws]:
    """Yields draws for each program that these methods can need."""
    settings = pack_draws([Draw(0, SamplingParams(temperature=1, top_k=1), (0, 0))], rows).settings
    yield Draws()
    yield Draws(settings, has_top_k=True)
    if "whole" in methods:
        yield Draws(settings, has_whole=True)
        yield Draws(settings, has_top_k=True, has_whole=True)


def draw(logits: Array, forbidden: Array, draws: Draws) -> Array:
    """Returns a token for each row of logits [rows, vocab], and none of `forbidden` [1, vocab]."""
    allowed = jnp.where(forbidden, -jnp.inf, logits)
    if draws.settings and draws.has_top_k:
        best, best_tokens = lax.top_k(allowed, min(MAX_TOP_K, allowed.shape[-1]))
        tokens = jax.vmap(_from_top_k)(best, best_tokens, draws.settings)
    else:
        tokens = allowed.argmax(-1).astype(jnp.int32)
    if draws.settings and draws.has_whole:
        drawn = jax.vmap(_from_whole)(allowed, draws.settings)
        tokens = jnp.where(draws.settings.top_k == 0, drawn, tokens)
    return jnp.where(jnp.isfinite(logits).all(-1), tokens, NOT_FINITE)


def _from_top_k(best: Array, best_tokens: Array, settings: Settings) -> Array:
    """Draws one of a row's highest logits, which are in descending order."""
    rank = jnp.arange(len(best))
    weights = jnp.where(rank < settings.top_k, _weights(best, settings), 0)
    likelier = weights.cumsum() - weights
    is_in_nucleus = (rank == 0) | (likelier < settings.top_p * weights.sum())
    return best_tokens[_pick(_key(settings), jnp.where(is_in_nucleus, weights, 0))]


def _from_whole(logits: Array, settings: Settings) -> Array:
    """Draws from a row by rejection, which applies top-p without sorting.

    A draw is accepted unless the likelier tokens reach top_p without it, and in that case the
    next draw is among those tokens alone. Each draw picks a block, and then a token in it.
    """
    weights = _weights(logits, settings)
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    totals = blocks.sum(-1)
    nucleus = settings.top_p * totals.sum()

    def attempt(last: _Attempt) -> _Attempt:
        key, block_key, token_key = jax.random.split(last.key, 3)
        block = _pick(block_key, last.likelier)
        own = blocks[block]
        offset = _pick(token_key, jnp.where(own > last.weight, own, 0))
        likelier = jnp.where(blocks > own[offset], blocks, 0).sum(-1)
        return _Attempt(block * _BLOCK + offset, own[offset], likelier, key)

    def is_rejected(last: _Attempt) -> Array:
        likelier = last.likelier.sum()
        return (likelier >= nucleus) & (likelier > 0)  # a tiny top_p is 0 in float32

    nothing = _Attempt(jnp.int32(0), jnp.float32(0), totals, _key(settings))
    return lax.while_loop(is_rejected, attempt, nothing).token


class _Attempt(NamedTuple):
    """A drawn token and its weight. `likelier` [blocks] sums the weights that are greater."""

    token: Array
    weight: Array
    likelier: Array
    key: Array


def _weights(logits: Array, settings: Settings) -> Array:
    """Returns each token's probability as a fraction of the largest, or 0 if it is under min_p."""
    weights = jnp.exp((logits - logits.max()) * settings.inverse_temperature)
    return jnp.where(weights >= settings.min_p, weights, 0)


def _key(settings: Settings) -> Array:
    return jax.random.wrap_key_data(settings.key, impl="threefry2x32")


def _pick(key: Array, weights: Array) -> Array:
    """Draws an index in proportion to its weight."""
    return jax.random.categorical(key, jnp.log(weights)).astype(jnp.int32)
