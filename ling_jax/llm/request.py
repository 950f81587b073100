"""Follows a generation from outside the engine, and turns its tokens into a reply."""

import logging
import threading

from ling_jax.chat.decoder import ReplyDecoder
from ling_jax.engine.requests import Generation
from ling_jax.engine.sequence import FinishReason
from ling_jax.errors import LingError

logger = logging.getLogger(__name__)


class Request:
    """One reply in the making. The engine runs `generation`, and its text collects in `decoder`.

    The engine knows nothing of text, so it may run some tokens past a stop string or a last tool
    call. The attributes here describe the reply without them, as far as it has been decoded.

    Attributes:
        reply_length: The number of its tokens.
        finish_reason: It is set once the decoder has its last piece.
        error: What went wrong, if the reason is `error`.
        stop_id: The stop id that ended it, if one did.
    """

    def __init__(self, generation: Generation, decoder: ReplyDecoder) -> None:
        self.generation = generation
        self.decoder = decoder
        self.reply_length = 0
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.stop_id: int | None = None
        self._lock = threading.Lock()

    @property
    def token_ids(self) -> list[int]:
        """The reply's tokens."""
        start = self.generation.prompt_length
        return self.generation.token_ids[start : start + self.reply_length]

    def decode(self) -> None:
        """Catches up with the generation, from any thread. A fault ends only this reply."""
        with self._lock:
            try:
                if not self.finish_reason:
                    self._decode()
            except LingError as error:
                self._end("error", str(error))
            except Exception as error:
                logger.exception("A reply failed.")
                self._end("error", f"Decoding a token failed with {type(error).__name__}.")

    def cancel(self) -> None:
        """Ends the reply where it has been decoded to, unless it has ended already."""
        if not self.finish_reason:
            self._end("cancelled")

    def _decode(self) -> None:
        generation = self.generation
        reason = generation.finish_reason  # read before the tokens, or the last could be lost
        for token in generation.token_ids[generation.prompt_length + self.reply_length :]:
            logprobs = generation.logprobs[self.reply_length] if generation.logprobs else None
            self.reply_length += 1
            if self.decoder.push(token, logprobs):
                self.decoder.finish()
                self._end("stop")
                return
        if reason in ("stop", "length"):
            self.stop_id = generation.stop_id
            self.decoder.finish()
        if reason:
            self._end(reason, generation.error if reason == "error" else None)

    def _end(self, reason: FinishReason, error: str | None = None) -> None:
        self.error = error
        self.finish_reason = reason
        self.generation.cancel()
        self.generation.on_progress = None  # it makes a cycle of references
