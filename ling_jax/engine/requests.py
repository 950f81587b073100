"""What a sequence does with its logits: sample the next token, or keep them all."""

import logging
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.reply import ReplyParser, Text, ToolCall
from ling_jax.engine.sampler import Sampler
from ling_jax.engine.sequence import FinishReason, Sequence
from ling_jax.errors import LingError
from ling_jax.sampling import TokenLogprobs, token_logprobs

logger = logging.getLogger(__name__)
NOT_FINITE = "The model's logits were not finite. Its weights may be damaged: run --self-check."


@dataclass(eq=False, kw_only=True)
class Scoring(Sequence):
    """Its tokens are all given. It keeps the logits after each, or else the MTP layer's."""

    uses_prefix_cache: ClassVar[bool] = False

    of_mtp: bool = False
    logits: list[np.ndarray] = field(default_factory=list)  # a row for each token

    def keep(self, start: int, logits: np.ndarray) -> None:
        self.logits[start:] = logits
        if len(self.logits) == len(self.token_ids):
            self.finish_reason = "length"


class Piece(NamedTuple):
    """What one token adds to a reply. The last piece has no token: it is what was held back."""

    text: str
    parts: list[Text | ToolCall]
    logprobs: TokenLogprobs | None = None


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    """Another thread may read it as it runs: `pieces` is whole before `finish_reason` is set."""

    prompt_length: int
    sampler: Sampler
    stop_ids: frozenset[int]
    detokeniser: Detokeniser | None
    parser: ReplyParser | None
    stops_after_call: bool = False
    pieces: list[Piece] = field(default_factory=list)
    # On the engine's clock: when it was submitted, then when each token was chosen.
    times: list[float] = field(default_factory=list)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    error: str | None = None

    def advance(self, fed: int, logits: np.ndarray, now: float) -> int:
        """Takes the logits after the `fed` tokens of a pass, and says how many of those stand.

        `logits` has a row for the last real token, and one for each draft. A token is sampled just
        as it would be with no draft, and the draft stands if it is that token. So drafts change
        neither the distribution nor a seed's reply.
        """
        drafts, self.drafts = self.drafts, []
        real = fed - len(drafts)
        if not np.isfinite(logits[: 1 + len(drafts)]).all():
            if drafts:  # one of them may be the cause, so the token is fed again alone
                return 0
            self.fail(NOT_FINITE)
        if self.computed + real < len(self.token_ids):
            return real
        self.drafted_tokens += len(drafts)
        for accepted, draft in enumerate([*drafts, None]):
            if self.finish_reason or self._try_token(logits[accepted], now) != draft:
                break
        self.accepted_tokens += accepted
        return real + accepted

    def fail(self, reason: str) -> None:
        self.error, self.finish_reason = reason, "error"

    def _try_token(self, logits: np.ndarray, now: float) -> int | None:
        """The token that was appended, if any. A fault here must not reach other sequences."""
        self.times.append(now)
        try:
            return self._add_token(logits)
        except LingError as error:
            self.fail(str(error))
        except Exception as error:
            logger.exception("A reply failed.")
            self.fail(f"Choosing a token failed with {type(error).__name__}.")
        return None

    def _add_token(self, logits: np.ndarray) -> int | None:
        token, top = self.sampler.choose(logits), self.sampler.params.logprobs
        if token in self.stop_ids:
            self._finish("stop")
            return None
        self.token_ids.append(token)
        text = self.detokeniser.push(token) if self.detokeniser else ""
        parts = self._parse(text)
        logprobs = None if top is None else token_logprobs(logits, token, top)
        self.pieces.append(Piece(text, parts, logprobs))
        has_called = self.stops_after_call and any(isinstance(x, ToolCall) for x in parts)
        if has_called or (self.detokeniser and self.detokeniser.stopped):
            self._finish("stop")
        elif len(self.token_ids) >= self.max_length:
            self._finish("length")
        return token

    def _parse(self, text: str) -> list[Text | ToolCall]:
        if not text:
            return []
        return self.parser.push(text) if self.parser else [Text("content", text)]

    def _finish(self, reason: FinishReason) -> None:
        text = self.detokeniser.finish() if self.detokeniser else ""
        parts = self._parse(text) + (self.parser.finish() if self.parser else [])
        self.pieces.append(Piece(text, parts))
        self.finish_reason = reason
