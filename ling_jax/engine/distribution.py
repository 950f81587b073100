"""Draws a token from logits, and computes log-probabilities, without sorting the vocabulary."""

import numpy as np

from ling_jax.sampling import SamplingParams, TokenLogprobs

_BLOCK = 512  # the vocabulary is searched in blocks of this many tokens


def sample(logits: np.ndarray, params: SamplingParams, random: np.random.Generator) -> int:
    """Draws one token from logits [vocab], in which forbidden tokens are at minus infinity."""
    if not params.temperature:
        return int(logits.argmax())
    tokens = None
    if params.top_k and 0 < params.top_k < logits.size:
        tokens = np.sort(_largest(logits, params.top_k))
        logits = logits[tokens]
    weights = _weights(logits, params.temperature)
    if params.min_p:
        weights *= weights >= params.min_p

    # Top-p is done by rejection. A draw is accepted unless the likelier tokens reach top_p
    # without it, and in that case the next draw is among those tokens alone.
    index, total = _draw(weights, random)
    share = params.top_p or 1
    while share < 1 and weights[index] <= (1 - share) * total:
        weights *= logits > logits[index]
        if float(weights.sum()) < share * total:
            break
        index, _ = _draw(weights, random)
    return index if tokens is None else int(tokens[index])


def token_logprobs(logits: np.ndarray, token: int, top: int) -> TokenLogprobs:
    """Returns the log-probabilities of `token` and of the `top` likeliest tokens."""
    normaliser = float(logits.max() + np.log(_weights(logits, 1).sum()))
    likeliest = {int(other): float(logits[other]) - normaliser for other in _largest(logits, top)}
    rank = 1 + int(np.count_nonzero(logits > logits[token]))
    return TokenLogprobs(token, float(logits[token]) - normaliser, likeliest, rank)


def _weights(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Returns each token's probability as a fraction of the largest."""
    weights = logits - logits.max()
    with np.errstate(over="ignore"):
        weights *= 1 / max(temperature, 1e-30)
    return np.exp(weights, out=weights)


def _draw(weights: np.ndarray, random: np.random.Generator) -> tuple[int, float]:
    """Returns a drawn index and the weights' total. To avoid a long sum, it draws a block first."""

    def pick(values: np.ndarray) -> tuple[int, float]:
        running = values.cumsum(dtype=np.float64)
        threshold = (1 - random.random()) * running[-1]
        return int(running.searchsorted(threshold)), float(running[-1])

    block, total = pick(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)))
    start = block * _BLOCK
    offset, _ = pick(weights[start : start + _BLOCK])
    return start + offset, total


def _largest(logits: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest logits, the largest first."""
    # None of them can be below the `count`th largest of the blocks' maxima.
    peaks = np.sort(np.maximum.reduceat(logits, np.arange(0, logits.size, _BLOCK)))
    floor = peaks[-max(count, 1)] if count <= peaks.size else np.sort(logits)[-count:][0]
    candidates = np.flatnonzero(logits >= floor)
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
