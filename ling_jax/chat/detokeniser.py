"""Turns tokens into text as they arrive, giving out only what can no longer change."""

from collections.abc import Sequence

from ling_jax.chat.base_tokenizer import BaseTokenizer

# A window of tokens that grows past twice this is cut back to it. It holds 3 characters whole.
_WINDOW = 16
_UNDECIDED = 3  # SentencePiece shows a U+FFFD for each byte of a character that is incomplete


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """Returns the length of the longest end of `text` that could grow into a marker."""
    lengths = (
        length
        for marker in markers
        for length in range(1, min(len(marker), len(text) + 1))
        if text.endswith(marker[:length])
    )
    return max(lengths, default=0)


class Detokeniser:
    """An incremental decoder that ends the text at the first stop string.

    It holds back a character whose bytes are incomplete, and text that may start a stop string.
    """

    def __init__(
        self,
        tokenizer: BaseTokenizer,
        stops: Sequence[str] = (),
        continues_text: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`continues_text` says that the tokens follow other text, so a leading space is kept.

        A stop string that is complete within the first `min_tokens` does not end the text.
        """
        self._protected_tokens = min_tokens
        self._tokenizer = tokenizer
        self.stops = stops
        # SentencePiece decoders drop the space that starts a text. So new tokens are decoded in a
        # window that begins with context: tokens whose text has been taken, or a stand-in for them.
        self._window = tokenizer.stand_in_ids if continues_text else ()
        self._context_length = len(self._window)
        self._taken = len(tokenizer.decode_window(self._window))  # characters of the window's text
        self._held = ""
        self.decoded_length = 0  # in characters, with those that are held back
        self.stop_string: str | None = None  # the one that ended the text

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self.stop_string is not None

    def push(self, token: int) -> str:
        """Takes a token, and returns the text that has become final."""
        self._protected_tokens -= 1
        if token in self._tokenizer.control_tokens or token not in self._tokenizer.known_ids:
            return ""
        self._window += (token,)
        text = self._tokenizer.decode_window(self._window)
        complete = max(len(text.rstrip("\ufffd")), len(text) - _UNDECIDED)
        new = text[self._taken : complete]
        self.decoded_length += len(new)
        self._taken = max(self._taken, complete)
        if new and complete == len(text):
            self._shorten_window(len(self._window) - self._context_length, untaken=0)
        elif len(self._window) > 2 * _WINDOW:
            self._shorten_window(_WINDOW, untaken=max(0, len(text) - self._taken))
        return self._release(new, is_last=False)

    def finish(self) -> str:
        """Returns the text that was held back."""
        if self.stopped:
            return ""
        rest = self._tokenizer.decode_window(self._window)[self._taken :]
        return self._release(rest, is_last=True)

    def _shorten_window(self, length: int, untaken: int) -> None:
        """Keeps the last `length` tokens, whose last `untaken` characters are yet to be given."""
        self._window = self._window[-length:]
        # A cut after a window that ends inside a character would split that character.
        self._context_length = 0 if untaken else length
        self._taken = max(0, len(self._tokenizer.decode_window(self._window)) - untaken)

    def _release(self, new: str, is_last: bool) -> str:
        if not self.stops:
            return new
        text = self._held + new
        found = [
            (at + len(stop), at, stop)
            for stop in (self.stops if self._protected_tokens < 0 else ())
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            # The stop string that ends first wins, however the text was cut into tokens.
            _, start, self.stop_string = min(found)
            return text[:start]
        undecided = 0 if is_last else unfinished_length(text, self.stops)
        ready = len(text) - undecided
        self._held = text[ready:]
        return text[:ready]
