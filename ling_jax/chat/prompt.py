"""Writes a conversation's prompt, with the format's own renderer or the checkpoint's template."""

import re
from dataclasses import replace

from ling_jax.chat.base_tokenizer import BaseTokenizer
from ling_jax.chat.format import ChatFormat
from ling_jax.chat.messages import ImagePart, check_tools, normalise_messages
from ling_jax.chat.request import ChatRequest, Segment, refuse_image
from ling_jax.chat.template import ChatTemplate
from ling_jax.errors import LingError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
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
    effort = _nearest_effort(request.effort, chat_format)
    thinking = request.thinking
    if thinking is None:
        thinking = chat_format.thinks_by_default if effort is None else request.effort != "none"
    messages = normalise_messages(request.messages)
    if request.continue_final_message and "tool_calls" in messages[-1]:
        raise LingError("A message with tool calls cannot be continued. Add the calls' results.")
    if chat_format.renderer:
        checked = replace(request, messages=messages, thinking=thinking, effort=effort)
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
    is_open = request.continue_final_message
    settings = {
        "enable_thinking": thinking,
        "reasoning_effort": effort,
        "add_generation_prompt": request.add_generation_prompt and not is_open,
    }
    options = {**request.variables, **{key: x for key, x in settings.items() if x is not None}}
    pieces = template.render_apart(reserved, messages, tools, write_image, options, is_open)
    return [Segment(piece, is_markup=True) for piece in pieces]


def _check_special_tokens(segments: list[Segment], tokenizer: BaseTokenizer) -> None:
    """Refuses a tokenizer that would spell a renderer's markup out as ordinary text."""
    markup = "".join({segment.text for segment in segments if segment.is_markup})
    if missing := [x for x in _SPECIAL_TOKEN.findall(markup) if x not in tokenizer.vocabulary]:
        raise LingError(
            f"The tokenizer has no {min(missing)}, which this model's prompts need. "
            "Fetch its tokenizer_config.json again."
        )


def _nearest_effort(effort: str | None, chat_format: ChatFormat) -> str | None:
    """Returns the format's lowest level that is at least `effort`, if it has levels."""
    if effort is None:
        return None
    if effort not in EFFORTS:
        raise LingError(f"`reasoning_effort` is {effort!r:.60}. Give one of {', '.join(EFFORTS)}.")
    at_least = EFFORTS[EFFORTS.index(effort) :]
    return next((level for level in at_least if level in chat_format.efforts), effort)
