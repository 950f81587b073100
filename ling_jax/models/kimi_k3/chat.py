"""Kimi K3's chat format. Prompts and replies are nested elements, and there is no template."""

from ling_jax.chat.elements import MARKERS, closing_tag, opening_tag
from ling_jax.chat.format import ChatFormat, Frame
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.models.kimi_k3.prompt import END_OF_MESSAGE, render
from ling_jax.models.kimi_linear.chat import SPLIT_PATTERN

CHAT_FORMAT = ChatFormat(
    end_tokens=(END_OF_MESSAGE,),
    reply_tags=MARKERS,
    markers=MARKERS,
    reasoning=REASONING_PARSERS["kimi_k3"],
    tool_syntax=TOOL_CALL_PARSERS["kimi_k3"],
    frame=Frame(opening_tag("response"), closing_tag("response"), closing_tag("message")),
    efforts=("low", "medium", "high", "max"),
    renderer=render,
    image_placeholder=(
        "<|media_begin|>image {width}x{height}<|media_content|><|media_pad|><|media_end|>"
    ),
    split_pattern=SPLIT_PATTERN,
)
