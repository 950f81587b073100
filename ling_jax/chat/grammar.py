"""Finds the tokens that a grammar allows next. llguidance does the matching."""

import json
from collections.abc import Collection
from functools import cached_property
from types import SimpleNamespace

import llguidance
import numpy as np

from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.chat.tokenizer_config import SENTENCEPIECE_DECODERS
from ling_jax.errors import LingError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# llguidance recognises a SentencePiece vocabulary only by this form of its decoder.
_SENTENCEPIECE_DECODER = {"type": "Sequence", "decoders": SENTENCEPIECE_DECODERS}


class Vocabulary:
    """A model's tokens as bytes. They take a second to work out, so that is done on demand."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self.end_ids = sorted(token for token in end_ids if token < size)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token, by id."""
        size = max(self.size, max(self._tokenizer.known_ids) + 1)
        definition = self._tokenizer.definition
        if self._tokenizer.prepends_space:
            definition = json.dumps(json.loads(definition) | {"decoder": _SENTENCEPIECE_DECODER})
        try:
            read = llguidance.LLTokenizer(definition, size, eos_token=0, slices=[])
        except ValueError as error:
            raise LingError(f"This tokenizer's tokens cannot be read as bytes ({error}).") from None
        return [read.decode_bytes([token]) for token in range(self.size)]

    @cached_property
    def for_matching(self) -> llguidance.LLTokenizer:
        """The vocabulary in llguidance's form, with reply tags as text, as the parser sees them."""
        if not self.end_ids:
            raise LingError("This model has no end token, so a reply of a set form cannot end.")
        tokenizer = self._tokenizer
        unknown = set(range(self.size)) - tokenizer.known_ids
        special = {*tokenizer.control_tokens, *unknown, *self.end_ids}
        wrapped = _Encoder(
            encode=tokenizer.encode_continuation,
            tokens=self.token_bytes,
            special_token_ids=sorted(token for token in special if token < self.size),
            eos_token_id=self.end_ids[0],
            bos_token_id=None,
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped))


class _Encoder(SimpleNamespace):
    """A tokenizer in the shape that `llguidance.TokenizerWrapper` takes."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class Grammar:
    """Follows one reply through a Lark grammar. The sampler uses it as a `TokenFilter`."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self._vocabulary = vocabulary
        self._matcher = llguidance.LLMatcher(
            vocabulary.for_matching, source, log_level=0, limits=_LIMITS
        )
        self._check()

    def allowed(self) -> np.ndarray:
        """Returns a boolean mask [vocab] of the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(bool)
        allowed[self._vocabulary.end_ids] = self._matcher.is_accepting()
        return allowed

    def consume(self, token: int) -> None:
        """Moves past the token that was chosen."""
        if token not in self._vocabulary.end_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise LingError(f"The schema cannot be enforced ({reason:.300}). Simplify it.")
