"""Turns tokens into text as they arrive, giving out only what can no longer change."""

from collections.abc import Sequence

from ling_jax.chat.base_tokenizer import BaseTokenizer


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
        self, tokenizer: BaseTokenizer, stops: Sequence[str] = (), continues_text: bool = False
    ) -> None:
        """`continues_text` says that the tokens follow other text, so a leading space is kept."""
        self._tokenizer = tokenizer
        self._stops = stops
        # SentencePiece decoders drop the space that starts a text. So new tokens are decoded in a
        # window that begins with context: tokens whose text has been taken, or a stand-in for them.
        self._window = tokenizer.encode("a") if continues_text else []
        self._context_length = len(self._window)
        self._taken = len(tokenizer.decode(self._window))  # characters of the window's text
        self._held = ""
        self.decoded_length = 0  # in characters, with those that are held back
        self.stopped = False

    def push(self, token: int) -> str:
        """Takes a token, and returns the text that has become final."""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        complete = text.rstrip("\ufffd")
        new = complete[self._taken :]
        self.decoded_length += len(new)
        self._taken = max(self._taken, len(complete))
        if new and complete == text:
            self._window = self._window[self._context_length :]
            self._context_length = len(self._window)
            self._taken = len(self._tokenizer.decode(self._window))
        return self._release(new, is_last=False)

    def finish(self) -> str:
        """Returns the text that was held back."""
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._window)[self._taken :]
        return self._release(rest, is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        text = self._held + new
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            # The stop string that ends first wins, however the text was cut into tokens.
            _, start = min(found)
            self.stopped = True
            return text[:start]
        undecided = 0 if is_last else unfinished_length(text, self._stops)
        ready = len(text) - undecided
        self._held = text[ready:]
        return text[:ready]
