"""Writes a conversation's prompt, with the format's own renderer or the checkpoint's template."""

import re
from dataclasses import replace

from ling_jax.chat.base_tokenizer import BaseTokenizer
from ling_jax.chat.format import ChatFormat
from ling_jax.chat.messages import ImagePart, check_tools, normalise_messages
from ling_jax.chat.request import ChatRequest, Segment, refuse_image
from ling_jax.chat.template import ChatTemplate
from ling_jax.errors import LingError

_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


def write_prompt(
    request: ChatRequest,
    chat_format: ChatFormat,
    template: ChatTemplate | None,
    tokenizer: BaseTokenizer,
) -> list[Segment]:
    """Returns the prompt's segments. `template` may be None only if the format has a renderer.

    Each image is written as the format's placeholder, which has one padding token.
    """
    placeholder = chat_format.image_placeholder
    measure_image = request.measure_image if placeholder else refuse_image

    def write_image(part: ImagePart) -> str:
        width, height = measure_image(part)
        return placeholder.format(width=width, height=height)

    check_tools(request.tools)
    _check_effort(request.effort, chat_format)
    thinking = chat_format.thinks_by_default if request.thinking is None else request.thinking
    messages = normalise_messages(request.messages)
    if chat_format.renderer:
        checked = replace(request, messages=messages, thinking=thinking)
        segments = chat_format.renderer(checked, write_image)
        _check_special_tokens(segments, tokenizer)
        return segments

    assert template
    if chat_format.prepare_history:
        messages = chat_format.prepare_history(messages)
    reserved = {
        *tokenizer.control_tokens.values(),
        *chat_format.reserved_strings,
        *_SPECIAL_TOKEN.findall(placeholder),
    }
    tools = None if request.tool_choice == "none" else request.tools
    options = {} if thinking is None else {"enable_thinking": thinking}
    pieces = template.render_apart(reserved, messages, tools, write_image, options)
    return [Segment(piece, is_markup=True) for piece in pieces]


def _check_special_tokens(segments: list[Segment], tokenizer: BaseTokenizer) -> None:
    """Refuses a tokenizer that would spell a renderer's markup out as ordinary text."""
    markup = "".join({segment.text for segment in segments if segment.is_markup})
    if missing := [x for x in _SPECIAL_TOKEN.findall(markup) if x not in tokenizer.vocabulary]:
        raise LingError(
            f"The tokenizer has no {min(missing)}, which this model's prompts need. "
            "Fetch its tokenizer_config.json again."
        )


def _check_effort(effort: str | None, chat_format: ChatFormat) -> None:
    if effort is None or effort in chat_format.efforts:
        return
    fix = "This model's thinking is either on or off, so leave it out"
    if chat_format.efforts:
        fix = f"Give one of {', '.join(chat_format.efforts)}"
    raise LingError(f"`reasoning_effort` is {effort!r:.60}. {fix}.")
