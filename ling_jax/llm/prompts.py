"""Defines the forms that a prompt can take, and encodes them as token ids."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ling_jax.chat.messages import Message, Tool
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.assets import Assets
from ling_jax.errors import LingError, PromptTooLong


@dataclass(frozen=True)
class Conversation:
    """A prompt that goes through the chat template. Messages and tools are as in OpenAI's API.

    Attributes:
        tool_choice: `auto`, `none`, `required`, or `{"function": {"name": ...}}` for one call.
        parallel_tool_calls: If false, the reply ends with its first call.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    enable_thinking: bool = True
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True


# A prompt is raw text, token ids or a conversation, which may be given as its messages alone.
Prompt = str | Sequence[int] | np.ndarray | Conversation | Sequence[Message]


def as_conversation(prompt: Any) -> Conversation | None:
    """Returns the prompt as a `Conversation`, or None if it is raw text or token ids."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return Conversation(prompt)
    return prompt if isinstance(prompt, Conversation) else None


@dataclass(frozen=True)
class PromptEncoder:
    """Turns prompts into token ids, and refuses those that the model cannot take."""

    name: str
    assets: Assets
    vocab_size: int
    max_model_len: int
    context_length: int
    cache_bytes: Callable[[int], int]  # on each device, for a sequence of so many tokens

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer. Reading this raises a `LingError` if there is none."""
        if not self.assets.tokenizer:
            raise LingError(f"{self.name} has no tokenizer.json. Add it, or work with token ids.")
        return self.assets.tokenizer

    def encode(self, prompt: Any, reply_room: int) -> list[int]:
        """Returns the prompt's ids, which must leave `reply_room` tokens of the context free.

        Raw text gets the special tokens that the tokenizer adds, such as BOS. A conversation gets
        only those that its template writes.
        """
        if conversation := as_conversation(prompt):
            prompt = self._encode_conversation(conversation)
        elif isinstance(prompt, str):
            self._check_characters(len(prompt))
            prompt = self.tokenizer.encode(prompt, add_special_tokens=True)
        ids = self._checked_ids(prompt)
        if len(ids) + reply_room > self.max_model_len:
            raise self._too_long(f"{len(ids):,} tokens", len(ids) + reply_room)
        return ids

    def _encode_conversation(self, conversation: Conversation) -> list[int]:
        tokenizer = self.tokenizer
        template = self.assets.template
        if not template:
            raise LingError(
                f"{self.name} has no chat template. Add chat_template.jinja, or use a raw prompt."
            )
        if conversation.enable_thinking not in (True, False):
            raise LingError("enable_thinking must be true or false.")
        options = {"enable_thinking": bool(conversation.enable_thinking)}
        tools = None if conversation.tool_choice == "none" else conversation.tools
        reserved = {*tokenizer.control_tokens.values(), *self.assets.chat_format.reserved_strings}
        try:
            pieces = template.render_apart(reserved, conversation.messages, tools, **options)
        except RecursionError:
            raise LingError("The messages or tools nest too deeply. Flatten them.") from None
        self._check_characters(sum(map(len, pieces)))
        return tokenizer.encode_pieces(pieces)

    def _check_characters(self, count: int) -> None:
        """Refuses what cannot possibly fit, without the wait to tokenize it."""
        if count > self.max_model_len * self.tokenizer.longest_token:
            fewest = math.ceil(count / self.tokenizer.longest_token)
            raise self._too_long(f"{count:,} characters", fewest)

    def _checked_ids(self, prompt: Any) -> list[int]:
        try:
            ids = np.asarray(prompt)
        except ValueError:
            ids = np.asarray(None)
        if ids.size == 0:
            raise LingError("The prompt is empty. Give it at least one token.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise LingError(
                f"A prompt is text, a list of token ids or a list of messages, not {prompt!r:.60}."
            )
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if outside.size:
            raise LingError(
                f"Token id {outside[0]} is not in {self.name}'s vocabulary. "
                f"Use ids from 0 to {self.vocab_size - 1}."
            )
        return ids.tolist()

    def _too_long(self, size: str, tokens: int) -> LingError:
        remedy = f"raise max_model_len (up to {self.context_length:,})"
        if tokens > self.context_length:
            remedy = (
                f"stretch the model's context of {self.context_length:,} with rope_scaling "
                "and raise max_model_len"
            )
        return PromptTooLong(
            f"The prompt has {size}, but it and its reply must fit in {self.max_model_len:,} "
            f"tokens. It needs at least {self.cache_bytes(tokens):,} bytes of cache on each "
            f"device. Shorten it, or {remedy}."
        )
