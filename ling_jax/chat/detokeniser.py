"""Turns tokens into text as they arrive, giving out only what can no longer change."""

from collections.abc import Sequence

from ling_jax.chat.tokenizer import Tokenizer


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that could grow into one of `markers`."""
    lengths = (
        length
        for marker in markers
        for length in range(1, min(len(marker), len(text) + 1))
        if text.endswith(marker[:length])
    )
    return max(lengths, default=0)


class Detokeniser:
    """Holds back a character whose bytes are incomplete, and what may be the start of a stop."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Some decoders treat the first token specially, so the window starts with settled ones.
        self._window: list[int] = []
        self._settled = 0  # tokens at the start of the window
        self._decoded = 0  # characters of the window's text that have been taken
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip("\ufffd")
        new, self._decoded = whole[self._decoded :], max(self._decoded, len(whole))
        if whole == text and new:
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._decoded = len(self._tokenizer.decode(self._window))
        return self._release(new, last=False)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._window)[self._decoded :], last=True)

    def _release(self, new: str, last: bool) -> str:
        text = self._held + new
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:  # the first to be completed, which does not depend on how the text was cut
            self.stopped = True
            return text[: min(found)[1]]
        safe = len(text) - (0 if last else unfinished_length(text, self._stops))
        self._held = text[safe:]
        return text[:safe]
