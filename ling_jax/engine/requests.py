"""The kinds of sequence: one samples its next tokens, one keeps its logits, and one does both."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np

from ling_jax.engine import drawing
from ling_jax.engine.distribution import token_logprobs
from ling_jax.engine.sampler import Sampler
from ling_jax.engine.sequence import Sequence
from ling_jax.engine.speculation import Prediction, verify_drafts
from ling_jax.errors import LingError
from ling_jax.sampling import TokenLogprobs

logger = logging.getLogger(__name__)
NOT_FINITE = "The model's logits were not finite. Its weights may be damaged: run --self-check."


@dataclass(eq=False, kw_only=True)
class Scoring(Sequence):
    """A sequence whose tokens are all given. It keeps the logits that follow each token."""

    uses_prefix_cache: ClassVar[bool] = False

    of_mtp: bool = False  # keep the multi-token prediction (MTP) layer's logits instead
    logits: list[np.ndarray] = field(default_factory=list)  # a row for each token

    @property
    def wants_logits(self) -> bool:
        """Whether the next pass must compute the logits after each of its tokens."""
        return True

    def keep(self, start: int, logits: np.ndarray) -> None:
        """Stores the logits [token, vocab] of the tokens from position `start` on."""
        self.logits[start:] = logits
        if len(self.logits) == len(self.token_ids):
            self.finish_reason = "length"


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    """A sequence that grows by sampled tokens until it stops.

    Another thread may read it as it runs. It has every token by the time that it stops or
    reaches its length, and a token's log-probabilities come before the token.
    """

    prompt_length: int
    sampler: Sampler
    stop_ids: frozenset[int]
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of the reply, if asked for
    # These are on the engine's clock: when it was submitted, then when each token was chosen.
    times: list[float] = field(default_factory=list)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    error: str | None = None
    stop_id: int | None = None  # the one that ended the reply
    stop_logprobs: TokenLogprobs | None = None
    started: float | None = None  # when its first step began, if a server has noted that
    on_progress: Callable[[], None] | None = None  # called after each of its passes, or failure

    @property
    def reply_length(self) -> int:
        """The number of tokens generated so far."""
        return len(self.token_ids) - self.prompt_length

    def advance(self, start: int, fed: int, predictions: list[Prediction], now: float) -> int:
        """Takes the result of a pass that was fed `fed` tokens, and returns how many to keep.

        Args:
            start: The position of the first of them.
            predictions: One after the last token that is not a draft, and one after each draft.
        """
        kept = self._advance(start, fed, predictions, now)
        self._report_progress()
        return kept

    def fail(self, reason: str) -> None:
        """Ends the reply with an error."""
        self.error = reason
        self.finish_reason = "error"
        self._report_progress()

    def _advance(self, start: int, fed: int, predictions: list[Prediction], now: float) -> int:
        drafts = self.drafts
        self.drafts = []
        certain = fed - len(drafts)
        if start + certain > len(self.token_ids):  # the pass ran ahead, past the reply's end
            return 0
        if not all(map(_is_finite, predictions[: 1 + len(drafts)])):
            if drafts:  # one of them may be the cause, so the token is fed again alone
                return 0
            self.fail(NOT_FINITE)
        if start + certain < len(self.token_ids):  # the next token is already known
            return certain
        self.drafted_tokens += len(drafts)
        accepted = verify_drafts(drafts, predictions, partial(self._emit, now=now))
        self.accepted_tokens += accepted
        return certain + accepted

    def _report_progress(self) -> None:
        if report := self.on_progress:
            report()

    def _emit(self, prediction: Prediction, now: float) -> int | None:
        """Appends a sampled token, if any, and returns it. A fault ends only this sequence.

        A cancelled sequence still takes its token, which the next pass may already have been fed.
        """
        if self.finish_reason not in (None, "cancelled"):
            return None
        self.times.append(now)
        try:
            return self._append_token(prediction)
        except LingError as error:
            self.fail(str(error))
        except Exception as error:
            logger.exception("A reply failed.")
            self.fail(f"Choosing a token failed with {type(error).__name__}.")
        return None

    def _append_token(self, prediction: Prediction) -> int | None:
        if len(self.token_ids) >= self.max_length:  # no token was asked for
            self.finish_reason = "length"
            return None
        token, logprobs = self._choose(prediction)
        if token in self.stop_ids:
            self.stop_id = token
            self.stop_logprobs = logprobs
            self.finish_reason = "stop"
            return None
        if logprobs:
            self.logprobs.append(logprobs)
        self.token_ids.append(token)
        if len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"
        return token

    def _choose(self, prediction: Prediction) -> tuple[int, TokenLogprobs | None]:
        if isinstance(prediction, int):
            return prediction, None
        token = self.sampler.choose(prediction)
        top = self.sampler.params.logprobs
        return token, None if top is None else token_logprobs(prediction, token, top)


@dataclass(eq=False, kw_only=True)
class ScoredGeneration(Generation, Scoring):
    """A generation that also finds the log-probability of each prompt token after the first."""

    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def wants_logits(self) -> bool:
        return len(self.prompt_logprobs) < self.prompt_length - 1

    def keep(self, start: int, logits: np.ndarray) -> None:
        """Scores the tokens that the rows predict. After a preemption, some are already scored."""
        first = len(self.prompt_logprobs)
        rows = logits[first - start : max(0, self.prompt_length - 1 - start)]
        if not np.isfinite(rows).all():
            self.fail(NOT_FINITE)
        if self.finish_reason:
            return
        top = self.sampler.params.prompt_logprobs or 0
        for position, row in enumerate(rows, first + 1):
            self.prompt_logprobs.append(token_logprobs(row, self.token_ids[position], top))


def _is_finite(prediction: Prediction) -> bool:
    if isinstance(prediction, int):
        return prediction != drawing.NOT_FINITE
    return bool(np.isfinite(prediction).all())
