"""Chooses one reply's tokens. It remembers only that reply, so batching cannot change it."""

from collections import Counter
from typing import Protocol

import numpy as np

from ling_jax.engine.distribution import sample
from ling_jax.errors import LingError
from ling_jax.sampling import SamplingParams


class TokenFilter(Protocol):
    """Restricts a reply's tokens, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """Returns a boolean mask [vocab] of the tokens that may come next."""

    def consume(self, token: int) -> None:
        """Moves past the token that was chosen."""


class Sampler:
    """Applies the bias, the penalties and the filter to logits, and then draws a token."""

    def __init__(
        self,
        params: SamplingParams,
        random: np.random.Generator,
        prompt: list[int],
        forbidden_ids: np.ndarray,
        token_filter: TokenFilter | None = None,
    ) -> None:
        self.params = params
        self._random = random
        self._forbidden_ids = forbidden_ids
        self._filter = token_filter
        self._prompt_ids = np.unique(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()

    def choose(self, logits: np.ndarray) -> int:
        """Returns the next token, given finite logits [vocab]."""
        logits = logits.copy()
        if bias := self.params.logit_bias:
            logits[list(bias)] += list(bias.values())
        self._penalise(logits)
        logits[self._forbidden_ids] = -np.inf
        if self._filter:
            logits[~self._filter.allowed()] = -np.inf
            if logits.max() == -np.inf:
                raise LingError("No token can continue the reply in the form that was asked for.")
        token = sample(logits, self.params, self._random)
        if self._filter:
            self._filter.consume(token)
        self._counts[token] += 1
        return token

    def _penalise(self, logits: np.ndarray) -> None:
        params = self.params
        counts = self._counts
        if self._prompt_ids is not None:
            seen = np.union1d(self._prompt_ids, np.fromiter(counts, np.int64))
            factor = params.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if params.presence_penalty or params.frequency_penalty:
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= params.presence_penalty + params.frequency_penalty * times
