"""What every tokenizer offers, whichever file it was read from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

from ling_jax.chat.request import Segment
from ling_jax.errors import LingError

_CACHED_WINDOWS = 2**14


class BaseTokenizer(ABC):
    """Turns text into token ids, and ids into text in which control tokens are hidden.

    Attributes:
        vocabulary: Token ids by their spelling. It holds at least every special token.
        known_ids: The ids that stand for a token.
        longest_token: A bound on the number of characters in a token.
        control_tokens: The tokens that structure a conversation and are never shown, by id.
    """

    vocabulary: dict[str, int]
    known_ids: frozenset[int]
    longest_token: int
    control_tokens: dict[int, str]

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns the text's ids. `add_special_tokens` adds those that frame a text, like BOS."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Returns the ids of text in which no special token is recognised."""

    @abstractmethod
    def decode_all(self, token_ids: Sequence[int]) -> str:
        """Returns the text of every token. Bytes that are not valid UTF-8 become U+FFFD."""

    @abstractmethod
    def token_bytes(self, count: int) -> list[bytes]:
        """Returns the bytes of each of the first `count` ids."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text without control tokens."""
        return self.decode_all([token for token in token_ids if token not in self.control_tokens])

    @cached_property
    def decode_window(self) -> Callable[[tuple[int, ...]], str]:
        """`decode` for the few tokens that a streamed reply needs at a time, which often recur."""
        return lru_cache(_CACHED_WINDOWS)(self.decode)

    @cached_property
    def stand_in_ids(self) -> tuple[int, ...]:
        """A short text, which stands for whatever came before a reply."""
        return tuple(self.encode("a"))

    def spelling(self, token: int) -> str:
        """Returns a token as its vocabulary spells it, or else as text."""
        return self._spellings.get(token) or self.decode_all([token])

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.vocabulary.items()}

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of text that follows other text."""
        return self.encode(text)

    def encode_segments(self, segments: Sequence[Segment]) -> list[int]:
        """Returns the ids of a prompt's segments. No token spans two of them."""
        ids: list[int] = []
        for number, (text, is_markup) in enumerate(segments):
            if not is_markup:
                ids += self.encode_plain(text)
            elif number == 0:
                ids += self.encode(text)
            else:
                ids += self.encode_continuation(text)
        return ids


def as_utf8(text: str) -> bytes:
    """Returns the text's bytes, or raises a `LingError` if it holds half of a surrogate pair."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise LingError(
            f"The text is not valid Unicode at character {error.start}. Pass it as UTF-8."
        ) from None
