"""The ways in which models mark reasoning and tool calls, under the names that vLLM gives them.

A family's `ChatFormat` takes one of each.
"""

from collections.abc import Mapping

from ling_jax.chat.elements import closing_tag, opening_tag
from ling_jax.chat.format import Reasoning
from ling_jax.chat.tool_calls.elements import ElementSyntax
from ling_jax.chat.tool_calls.json_object import JsonSyntax
from ling_jax.chat.tool_calls.key_value import KeyValueSyntax
from ling_jax.chat.tool_calls.sections import SectionSyntax
from ling_jax.chat.tool_calls.syntax import ToolSyntax
from ling_jax.chat.tool_calls.xml import XmlSyntax

TOOL_CALL_PARSERS: Mapping[str, ToolSyntax] = {
    "hermes": JsonSyntax(),
    "kimi_k2": SectionSyntax(),
    "kimi_k3": ElementSyntax(),
    "ling3": KeyValueSyntax(),
    "qwen3_coder": XmlSyntax(),
    "qwen3_xml": XmlSyntax(),
}

REASONING_PARSERS: Mapping[str, Reasoning] = {
    "deepseek_r1": Reasoning(opened_by_model=True),
    "kimi_k2": Reasoning(opened_by_model=True, ended_by_call=True),
    "kimi_k3": Reasoning(opening_tag("think"), closing_tag("think"), ended_by_call=True),
    "ling3": Reasoning(ended_by_call=True),
    "qwen3": Reasoning(opened_by_model=True, ended_by_call=True),
}
