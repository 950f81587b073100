"""Which tokens may come next in a reply of a set form. llguidance does the matching."""

from collections.abc import Collection
from functools import cached_property
from types import SimpleNamespace

import llguidance
import numpy as np

from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.errors import LingError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary:
    """Each token's bytes. They take a second to work out for a real model, so only on demand."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Collection[int]) -> None:
        self._tokenizer, self.size = tokenizer, size
        self.end_ids = sorted(token for token in end_ids if token < size)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        size = max(self.size, max(self._tokenizer.known_ids) + 1)
        try:
            read = llguidance.LLTokenizer(self._tokenizer.definition, size, eos_token=0, slices=[])
        except ValueError as error:
            raise LingError(f"This tokenizer's tokens cannot be read as bytes ({error}).") from None
        return [read.decode_bytes([token]) for token in range(self.size)]

    @cached_property
    def for_matching(self) -> llguidance.LLTokenizer:
        """Left to itself, llguidance takes tags for control tokens. To the parser they are text."""
        if not self.end_ids:
            raise LingError("This model has no end token, so a reply of a set form cannot end.")
        tokenizer = self._tokenizer
        unknown = set(range(self.size)) - tokenizer.known_ids
        special = {*tokenizer.control_tokens, *unknown, *self.end_ids}
        wrapped = _Encoder(
            encode=tokenizer.encode,
            tokens=self.token_bytes,
            special_token_ids=sorted(token for token in special if token < self.size),
            eos_token_id=self.end_ids[0],
            bos_token_id=None,
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped))


class _Encoder(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class Grammar:
    """Follows one reply through a grammar in llguidance's dialect of Lark."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self._vocabulary = vocabulary
        self._matcher = llguidance.LLMatcher(
            vocabulary.for_matching, source, log_level=0, limits=_LIMITS
        )
        self._check()

    def allowed(self) -> np.ndarray:
        """[vocab] of bool."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(bool)
        allowed[self._vocabulary.end_ids] = self._matcher.is_accepting()
        return allowed

    def consume(self, token: int) -> None:
        if token not in self._vocabulary.end_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise LingError(f"The schema cannot be enforced ({reason:.300}). Simplify it.")
