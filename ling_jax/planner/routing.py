"""Estimates how long a step waits for the rank whose experts have the most work."""

from functools import lru_cache

import numpy as np

_DRAWS = 200
_TOKENS_IN_ONE_READ = 128  # an expert multiplies about so many in the time that its weights take


@lru_cache(maxsize=256)
def busiest_rank(tokens: int, experts: int, top_k: int, ranks: int, skew: float) -> float:
    """Returns the busiest rank's work, over the mean rank's under even routing.

    A profile gives the latter. Popular experts lie on ranks at random, as without load balancing.
    """
    uneven = _rank_work(tokens, experts, top_k, ranks, skew)
    even = _rank_work(tokens, experts, top_k, ranks, 0.0)
    return float(uneven.max(axis=1).mean() / even.mean())


def _rank_work(tokens: int, experts: int, top_k: int, ranks: int, skew: float) -> np.ndarray:
    """Returns each rank's work [draw, rank], in reads of one expert's weights."""
    random = np.random.default_rng(0)
    chosen = random.multinomial(tokens * top_k, _popularity(experts, top_k, skew), _DRAWS)
    work = np.where(chosen > 0, np.maximum(1, chosen / _TOKENS_IN_ONE_READ), 0)
    return random.permuted(work, axis=1).reshape(_DRAWS, ranks, -1).sum(axis=2)


def _popularity(experts: int, top_k: int, skew: float) -> np.ndarray:
    """Follows Zipf's law, except that a token chooses no expert twice."""
    shares = np.arange(1, experts + 1) ** -float(skew)
    for capped in range(top_k):
        shares[capped:] *= (1 - capped / top_k) / shares[capped:].sum()
        if shares[capped] <= 1 / top_k:
            break
        shares[capped] = 1 / top_k
    return shares / shares.sum()
