"""Follows a reply token by token, and turns it into pieces of text and parsed parts."""

from typing import NamedTuple

from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.markers import MarkerTracker
from ling_jax.chat.reply import Part, ReplyParser, Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.sampling import TokenLogprobs


class Piece(NamedTuple):
    """What one token adds to a reply. The last piece has no token, only what was held back."""

    text: str
    parts: list[Part]
    logprobs: TokenLogprobs | None = None


class ReplyDecoder:
    """Detokenises and parses one reply.

    With no detokeniser the pieces have no text, and with no parser all their text is content.
    """

    def __init__(
        self,
        detokeniser: Detokeniser | None,
        parser: ReplyParser | None,
        stops_after_call: bool,
        markers: MarkerTracker | None = None,
    ) -> None:
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0
        self._detokeniser = detokeniser
        self._parser = parser
        self._markers = markers
        self._stops_after_call = stops_after_call

    @property
    def has_text(self) -> bool:
        """Whether the pieces have text, which needs a tokenizer."""
        return self._detokeniser is not None

    @property
    def can_stop(self) -> bool:
        """Whether the text may end the reply, so that each token should be pushed promptly."""
        return self._stops_after_call or bool(self._detokeniser and self._detokeniser.stops)

    @property
    def is_reasoning(self) -> bool:
        """Whether the reply so far ends inside its reasoning."""
        return self._parser is not None and self._parser.section == "reasoning"

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._detokeniser.stop_string if self._detokeniser else None

    def push(self, token: int, logprobs: TokenLogprobs | None) -> bool:
        """Adds a token's piece. Returns whether a stop string or a tool call ends the reply."""
        self.reasoning_tokens += self.is_reasoning
        text = self._detokeniser.push(token) if self._detokeniser else ""
        if self._markers and self._detokeniser:
            self._markers.note(token, self._detokeniser.decoded_length)
        parts = self._parse(text)
        self.pieces.append(Piece(text, parts, logprobs))
        if self._detokeniser and self._detokeniser.stopped:
            return True
        return self._stops_after_call and any(isinstance(part, ToolCall) for part in parts)

    def finish(self) -> None:
        """Adds the last piece."""
        text = self._detokeniser.finish() if self._detokeniser else ""
        parts = self._parse(text)
        if self._parser:
            parts += self._parser.finish()
        calls = [place for place, part in enumerate(parts) if isinstance(part, ToolCall)]
        if calls and self._stops_after_call:  # calls in open reasoning are all returned at the end
            del parts[calls[0] + 1 :]
        self.pieces.append(Piece(text, parts))

    def _parse(self, text: str) -> list[Part]:
        if not text:
            return []
        if self._parser is None:
            return [Text("content", text)]
        return self._parser.push(self._markers.disguise(text) if self._markers else text)
