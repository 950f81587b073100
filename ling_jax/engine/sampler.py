"""Chooses one reply's tokens. It remembers only that reply, so batching cannot change it."""

from collections import Counter

import numpy as np

from ling_jax.chat.grammar import Grammar
from ling_jax.errors import LingError
from ling_jax.sampling import SamplingParams, sample


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        random: np.random.Generator,
        prompt: list[int],
        forbidden_ids: np.ndarray,
        grammar: Grammar | None = None,
    ) -> None:
        self.params, self._random = params, random
        self._forbidden_ids, self._grammar = forbidden_ids, grammar
        self._prompt_ids = np.unique(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()

    def choose(self, logits: np.ndarray) -> int:
        """The next token, from finite logits [vocab]."""
        logits = logits.copy()
        if bias := self.params.logit_bias:
            logits[list(bias)] += list(bias.values())
        self._penalise(logits)
        logits[self._forbidden_ids] = -np.inf
        if self._grammar:
            logits[~self._grammar.allowed()] = -np.inf
            if logits.max() == -np.inf:
                raise LingError("No token can continue the reply in the form that was asked for.")
        token = sample(logits, self.params, self._random)
        if self._grammar:
            self._grammar.consume(token)
        self._counts[token] += 1
        return token

    def _penalise(self, logits: np.ndarray) -> None:
        params, counts = self.params, self._counts
        if self._prompt_ids is not None:
            seen = np.union1d(self._prompt_ids, np.fromiter(counts, np.int64))
            factor = params.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if params.presence_penalty or params.frequency_penalty:
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= params.presence_penalty + params.frequency_penalty * times
