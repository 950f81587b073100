"""Chooses one reply's tokens. It remembers only that reply, so batching cannot change it."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Protocol

import numpy as np

from ling_jax.engine.distribution import sample
from ling_jax.engine.drawing import Method, method_for
from ling_jax.errors import LingError
from ling_jax.sampling import SamplingParams


class TokenFilter(Protocol):
    """Restricts a reply's tokens, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """Returns a boolean mask [vocab] of the tokens that may come next."""

    def consume(self, token: int) -> None:
        """Moves past the token that was chosen."""


class Sampler:
    """Applies the bias, the penalties and the filter to logits, and then draws a token.

    Attributes:
        method: How a device can draw the tokens instead, if they need nothing of the host.
    """

    def __init__(
        self,
        params: SamplingParams,
        random: np.random.Generator,
        prompt: list[int],
        forbidden_ids: np.ndarray,
        token_filter: TokenFilter | None = None,
        stop_ids: Collection[int] = (),
    ) -> None:
        """`stop_ids` are held back until the reply has `params.min_tokens`."""
        self._stop_ids = stop_ids
        self._tokens_owed = params.min_tokens
        self.params = params
        self._random = random
        self._forbidden_ids = forbidden_ids
        self._filter = token_filter
        self._prompt_ids = np.unique(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()
        self.method: Method | None = None
        if not (token_filter or _needs_host(params)):
            self.method = method_for(params)

    def key(self, position: int) -> tuple[int, int]:
        """Returns the key with which a device draws the token at a position."""
        return self._number, position

    @cached_property
    def _number(self) -> int:
        return int(self._random.integers(2**32))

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
        if self._tokens_owed > 0:
            logits = self._without_stop_ids(logits)
            self._tokens_owed -= 1
        token = sample(logits, self.params, self._random)
        if self._filter:
            self._filter.consume(token)
        self._counts[token] += 1
        return token

    def _without_stop_ids(self, logits: np.ndarray) -> np.ndarray:
        """Masks the stop ids, unless a grammar has ended and so allows nothing else."""
        masked = logits.copy()
        masked[[token for token in self._stop_ids if token < logits.size]] = -np.inf
        return masked if masked.max() > -np.inf else logits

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


def _needs_host(params: SamplingParams) -> bool:
    """A seed names a stream of NumPy's generator, which gives the same reply in every release."""
    is_penalised = params.presence_penalty or params.frequency_penalty
    is_altered = is_penalised or params.repetition_penalty != 1 or params.logit_bias
    is_seeded = params.temperature and params.seed is not None
    return bool(is_altered or is_seeded or params.min_tokens or params.logprobs is not None)
