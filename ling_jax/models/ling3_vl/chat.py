"""Ling-3.0's chat format, with images."""

from dataclasses import replace

from ling_jax.models.ling3 import chat

CHAT_FORMAT = replace(
    chat.CHAT_FORMAT, image_placeholder="<|vision_start|><|image_pad|><|vision_end|>\n"
)
