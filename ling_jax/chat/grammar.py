"""Finds the tokens that a grammar allows next. llguidance does the matching."""

import copy
from collections.abc import Collection
from functools import cached_property, lru_cache
from types import SimpleNamespace

import llguidance
import numpy as np

from ling_jax.chat.base_tokenizer import BaseTokenizer
from ling_jax.errors import LingError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 8


class Vocabulary:
    """A model's tokens as bytes. They take a second to work out, so that is done on demand."""

    def __init__(
        self,
        tokenizer: BaseTokenizer,
        size: int,
        end_ids: Collection[int],
        marker_ids: Collection[int] = (),
    ) -> None:
        self._marker_ids = marker_ids
        self._tokenizer = tokenizer
        self.size = size
        self.end_ids = sorted(token for token in end_ids if token < size)
        self._compiled = lru_cache(_KEPT_GRAMMARS)(lambda source: Grammar(self, source))

    def compile(self, source: str) -> "Grammar":
        """Returns a grammar at its start. One that was used lately is not compiled again."""
        return self._compiled(source).copy()

    def check(self, source: str) -> None:
        """Raises a `LingError` if a grammar cannot be enforced. It is quicker than `compile`."""
        if error := llguidance.LLMatcher.validate_grammar(
            source, self.for_matching, limits=_LIMITS
        ):
            raise _unenforceable(error)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token, by id."""
        return self._tokenizer.token_bytes(self.size)

    @cached_property
    def for_matching(self) -> llguidance.LLTokenizer:
        """The vocabulary in llguidance's form, where every reply tag but a marker is text."""
        if not self.end_ids:
            raise LingError("This model has no end token, so a reply of a set form cannot end.")
        tokenizer = self._tokenizer
        unknown = set(range(self.size)) - tokenizer.known_ids
        special = {*tokenizer.control_tokens, *unknown, *self.end_ids, *self._marker_ids}

        def encode(text: str) -> list[int]:
            """Text that a grammar forces may spell a special token, and must still be text."""
            ids = tokenizer.encode_continuation(text)
            return ids if special.isdisjoint(ids) else tokenizer.encode_plain(text)

        wrapped = _Encoder(
            encode=encode,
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

    def copy(self) -> "Grammar":
        """Returns a grammar that goes on from the same place, for another reply."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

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
            raise _unenforceable(self._matcher.get_error())


def _unenforceable(error: str) -> LingError:
    """Keeps the first line of llguidance's message, and the line that explains a bad regex."""
    first, *others = error.strip().split("\n")
    reason = " ".join(
        [first, *(x.removeprefix("error: ") for x in others if x.startswith("error: "))]
    )
    return LingError(f"The schema or grammar cannot be enforced ({reason:.300}). Simplify it.")
