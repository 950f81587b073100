"""What a sequence does with its logits: sample the next token, or keep them all."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.engine.sequence import FinishReason, Sequence
from ling_jax.sampling import SamplingParams, sample


@dataclass(eq=False, kw_only=True)
class Scoring(Sequence):
    """Its tokens are all given. It keeps the logits after each, or else the MTP layer's."""

    drafts: bool = False
    logits: list[np.ndarray] = field(default_factory=list)  # a row for each token


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    params: SamplingParams
    stop_ids: frozenset[int]
    detokeniser: Detokeniser | None
    random: np.random.Generator
    pieces: deque[str] = field(default_factory=deque)  # text that has not been read yet
    # On the engine's clock: when it was submitted, then when each token was chosen.
    times: list[float] = field(default_factory=list)

    def advance(self, logits: np.ndarray, forbidden: np.ndarray) -> None:
        """Appends a token, chosen by `logits` from all but the `forbidden` ids."""
        if not np.isfinite(logits).all():
            return self._finish("error")
        logits = logits.copy()
        logits[forbidden] = -np.inf
        token = sample(logits, self.params, self.random)
        if token in self.stop_ids:
            return self._finish("stop")
        self.token_ids.append(token)
        if self.detokeniser:
            self.pieces.append(self.detokeniser.push(token))
            if self.detokeniser.stopped:
                return self._finish("stop")
        if len(self.token_ids) >= self.max_length:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        if self.detokeniser:
            self.pieces.append(self.detokeniser.finish())
        self.finish_reason = reason
