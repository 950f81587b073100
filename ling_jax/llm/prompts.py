"""Defines the forms that a prompt can take, and encodes them as token ids."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from ling_jax.chat.base_tokenizer import BaseTokenizer
from ling_jax.chat.messages import ImagePart, Message, Tool
from ling_jax.chat.prompt import write_prompt
from ling_jax.chat.request import ChatRequest, ImageMeasurer
from ling_jax.chat.schema import Schema
from ling_jax.checkpoint.assets import Assets
from ling_jax.errors import LingError, PromptTooLong
from ling_jax.images.reading import ImageSource, OpenedImage, open_images
from ling_jax.llm.images import (
    EncodedPrompt,
    FittedImage,
    ImagePlacer,
    image_parts,
    listed_sources,
    source_of,
)


class Thinking(IntEnum):
    """The default of `enable_thinking`. It equals `True`, which programs have read there."""

    MODEL_DEFAULT = 1


@dataclass(frozen=True)
class Conversation:
    """A prompt that goes through the chat template. Messages and tools are as in OpenAI's API.

    Attributes:
        enable_thinking: By default the model's own choice, which is true for most.
        tool_choice: `auto`, `none`, `required`, or `{"function": {"name": ...}}` for one call.
        parallel_tool_calls: If false, the reply ends with its first call.
        reasoning_effort: From `none`, which turns thinking off, through `minimal`, `low`, `medium`,
            `high` and `xhigh` to `max`. For a model that has no such levels, the rest turn it on.
        add_generation_prompt: If false, the prompt does not start the assistant's turn.
        continue_final_message: The reply goes on with the last message, whose turn is left open.
        chat_template_kwargs: More variables for the chat template.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    enable_thinking: bool | Thinking = Thinking.MODEL_DEFAULT
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, object] | None = None


@dataclass(frozen=True)
class ImagePrompt:
    """Raw text or token ids, with images. A conversation has its images in its messages instead.

    Attributes:
        prompt: Text has one placeholder token for each image. Ids have one for each of its tokens.
        images: Each is a uint8 array [height, width, 3], a Pillow image, or a PNG, JPEG or WebP
            file's path, bytes or `data:` URL.
    """

    prompt: str | Sequence[int] | np.ndarray
    images: Sequence[ImageSource]


# A prompt is raw text, token ids or a conversation, which may be given as its messages alone.
Prompt = str | Sequence[int] | np.ndarray | ImagePrompt | Conversation | Sequence[Message]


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
    image_placer: ImagePlacer | None = None  # if the model has a vision tower

    @property
    def tokenizer(self) -> BaseTokenizer:
        """The checkpoint's tokenizer. Reading this raises a `LingError` if there is none."""
        if not self.assets.tokenizer:
            file = "tiktoken.model" if self.assets.chat_format.split_pattern else "tokenizer.json"
            raise LingError(f"{self.name} has no {file}. Add it, or work with token ids.")
        return self.assets.tokenizer

    def encode(self, prompt: object, reply_room: int, schema: Schema | None = None) -> list[int]:
        """Returns the ids that `prepare` gives."""
        return self.prepare(prompt, reply_room, schema).token_ids

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of raw text, which may be empty."""
        self._check_characters(len(text))
        return self.tokenizer.encode(text, add_special_tokens)

    def prepare(self, prompt: Any, reply_room: int, schema: Schema | None = None) -> EncodedPrompt:
        """Returns the prompt's ids and images, which must leave `reply_room` of the context free.

        Raw text gets the special tokens that the tokenizer adds, such as BOS. A conversation gets
        only those that its template writes. Some formats also write the reply's `schema` there.
        """
        images: list[FittedImage] = []
        if isinstance(prompt, ImagePrompt):
            if as_conversation(prompt.prompt):
                raise LingError("A conversation takes images as parts of its messages. Move them.")
            if sources := listed_sources(prompt.images):
                images = [self._placer.fit(x) for x in self._open(sources, self._placer)]
            prompt = prompt.prompt
        is_text = True
        if conversation := as_conversation(prompt):
            prompt, images = self._encode_conversation(conversation, schema)
        elif isinstance(prompt, str):
            prompt = self.encode_text(prompt)
        else:
            is_text = False
        ids = self._checked_ids(prompt)
        if images and is_text:
            ids = self._placer.repeat_placeholders(ids, images)
        if len(ids) + reply_room > self.max_model_len:
            raise self._too_long(f"{len(ids):,} tokens", len(ids) + reply_room)
        return self._placer.place(ids, images) if images else EncodedPrompt(ids)

    @property
    def _placer(self) -> ImagePlacer:
        if not self.image_placer:
            raise LingError(
                f"{self.name} reads only text, as no vision tower is loaded for it. Leave the "
                "images out."
            )
        return self.image_placer

    def _open(self, sources: Iterable[ImageSource], placer: ImagePlacer) -> list[OpenedImage]:
        """Refuses images that are past a limit or the context, before any of them is decoded."""
        opened = open_images(list(sources))
        tokens = placer.count_tokens(opened)
        if tokens > self.max_model_len:
            raise self._too_long(f"images of {tokens:,} tokens", tokens)
        return opened

    def _encode_conversation(
        self, conversation: Conversation, schema: Schema | None
    ) -> tuple[list[int], list[FittedImage]]:
        """Returns a conversation's ids, with one placeholder for each image, and those images."""
        count = len(conversation.messages) if isinstance(conversation.messages, Sequence) else 0
        if count > self.max_model_len:  # each takes a token at least
            raise self._too_long(f"{count:,} messages", count)
        parts = image_parts(conversation.messages)
        opened = self._open(map(source_of, parts), self._placer) if parts else []
        by_part = dict(zip(map(id, parts), opened, strict=True))
        images = []

        def measure_image(part: ImagePart) -> tuple[int, int]:
            image = self._placer.fit(by_part[id(part)])
            images.append(image)
            return image.size

        return self._write_conversation(conversation, schema, measure_image), images

    def _write_conversation(
        self, conversation: Conversation, schema: Schema | None, measure_image: ImageMeasurer
    ) -> list[int]:
        tokenizer = self.tokenizer
        template = self.assets.template
        chat_format = self.assets.chat_format
        if not template and not chat_format.renderer:
            raise LingError(
                f"{self.name} has no chat template. Add chat_template.jinja, or use a raw prompt."
            )
        thinking = conversation.enable_thinking
        if thinking not in (True, False):
            raise LingError("enable_thinking must be true or false.")
        request = ChatRequest(
            conversation.messages,
            conversation.tools,
            conversation.tool_choice,
            None if thinking is Thinking.MODEL_DEFAULT else bool(thinking),
            conversation.reasoning_effort,
            schema,
            measure_image,
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            conversation.chat_template_kwargs or {},
        )
        try:
            segments = write_prompt(request, chat_format, template, tokenizer)
        except RecursionError:
            raise LingError("The messages or tools nest too deeply. Flatten them.") from None
        self._check_characters(sum(len(segment.text) for segment in segments))
        return tokenizer.encode_segments(segments)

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
