"""Tells a marker token in a reply from ordinary tokens that spell the same text.

A model that quotes its user's `<|close|>` writes ordinary tokens, which must not end an element.
So in the text that the parser sees, every `<` but those that start a marker token is disguised.
"""

from collections import deque
from collections.abc import Mapping

_DISGUISE = "\ud800"  # half of a surrogate pair, which decoded text never holds


class MarkerTracker:
    """Follows where in one reply's text the marker tokens start."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        self._markers = markers
        self._starts: deque[int] = deque()
        self._position = 0  # in the reply, of the next text to disguise

    def note(self, token: int, decoded_length: int) -> None:
        """Takes a token, and the number of characters that the reply has with it."""
        if marker := self._markers.get(token):
            self._starts.append(decoded_length - len(marker))

    def disguise(self, text: str) -> str:
        """Returns the reply's next text as the parser should see it."""
        characters = list(text.replace("<", _DISGUISE))
        end = self._position + len(text)
        while self._starts and self._starts[0] < end:
            characters[self._starts.popleft() - self._position] = "<"
        self._position = end
        return "".join(characters)


def undisguised(text: str) -> str:
    """Returns text that the parser saw as the model wrote it."""
    return text.replace(_DISGUISE, "<")
