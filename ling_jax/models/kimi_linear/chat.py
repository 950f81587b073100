"""Kimi-Linear's chat format, which is taken to be Kimi K2's. Tool calls have ids and a section."""

from ling_jax.chat.format import ChatFormat
from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.chat.tool_calls.sections import CALL_TAGS, with_native_call_ids

# These classes leave out Han characters, which form words of their own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The makers' pattern for splitting text before byte-pair encoding.
SPLIT_PATTERN = "|".join(
    (
        r"[\p{Han}]+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)
_TURN_TAGS = ("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>")

CHAT_FORMAT = ChatFormat(
    end_tokens=("<|im_end|>",),
    reserved_strings=(*_TURN_TAGS, *CALL_TAGS),
    reply_tags=("<think>", "</think>", *CALL_TAGS),
    reasoning=REASONING_PARSERS["kimi_k2"],
    tool_syntax=TOOL_CALL_PARSERS["kimi_k2"],
    prepare_history=with_native_call_ids,
    split_pattern=SPLIT_PATTERN,
)
