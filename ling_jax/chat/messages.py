"""Checks messages and tools, which have the shapes of OpenAI's chat API."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from ling_jax.chat.schema import levels, load_strict_json
from ling_jax.errors import LingError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]
Function = Mapping[str, Any]  # a tool's name, description and parameters
ToolChoice = str | Mapping[str, object]
ImagePart = Mapping[str, object]  # a part of a message's content, as the user gave it

ROLES = ("system", "user", "assistant", "tool")
IMAGE_TYPES = ("image_url", "image")
_DEEPEST_ARGUMENTS = 64


def normalise_messages(messages: Sequence[Message]) -> list[Message]:
    """Returns checked copies, whose arguments are mappings.

    The content of each is a list of parts, each of which is a string or an `ImagePart`.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise LingError('Messages must be a list such as [{"role": "user", "content": "Hi"}].')
    return [_normalise_message(message, number) for number, message in enumerate(messages, 1)]


def function_of(tool: Tool) -> Function:
    """Returns a tool's function. A tool may also be given as its function alone."""
    return tool.get("function", tool)


def check_tools(tools: Any) -> None:
    """Raises a `LingError` unless `tools` is None or a list of tools that have names."""
    if tools is not None and (isinstance(tools, str) or not isinstance(tools, Sequence)):
        raise LingError("Tools must be a list, as in OpenAI's chat API.")
    for number, tool in enumerate(tools or (), 1):
        function = function_of(tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise LingError(f"Tool {number} has no function `name`.")


def _normalise_message(message: Message, number: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise LingError(f"Message {number} needs a `role`: one of {', '.join(ROLES)}.")
    content = message.get("content")
    if content is None and (message["role"] in ("assistant", "tool") or message.get("tools")):
        content = ""
    if isinstance(content, str):
        parts: list[str | ImagePart] = [content]
    elif isinstance(content, list | tuple):
        parts = [_normalise_part(part, number) for part in content]
    else:
        raise LingError(f"The `content` of message {number} must be a string, or text parts.")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, Sequence):
        raise LingError(f"The `tool_calls` of message {number} must be a list.")
    # Templates test whether a key is present, and clients send null or [] for one that is not.
    normalised = {key: value for key, value in message.items() if value is not None}
    normalised["content"] = parts
    normalised.pop("tool_calls", None)
    if calls:
        normalised["tool_calls"] = [_normalise_call(call, number) for call in calls]
    return normalised


def _normalise_part(part: object, number: int) -> str | ImagePart:
    if isinstance(part, Mapping):
        if part.get("type") in IMAGE_TYPES:
            return part
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            return part["text"]
        if part.get("type") == "refusal" and isinstance(part.get("refusal"), str):
            return part["refusal"]
    raise LingError(
        f"Message {number} has a part that is neither text nor an image. "
        'Give parts such as {"type": "text", "text": "Hi"}.'
    )


def _normalise_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LingError(f"A tool call in message {number} has no function `name`.")
    return {**call, "function": {**function, "arguments": _readable(function.get("arguments"))}}


def _readable(arguments: object) -> Mapping[str, Any]:
    """Returns an earlier call's arguments, or none if they are not a usable JSON object.

    A model wrote them, and its client sends them again with every later turn. To refuse them
    would end that conversation for good.
    """
    try:
        if isinstance(arguments, str):
            arguments = load_strict_json(arguments)
        is_too_deep = any(islice(levels(arguments), _DEEPEST_ARGUMENTS, None))
        if is_too_deep or not isinstance(arguments, Mapping):
            return {}
        # Half of a surrogate pair cannot be tokenized, and raises a `ValueError` here.
        json.dumps(arguments, ensure_ascii=False, default=str, skipkeys=True).encode()
    except ValueError:
        return {}
    return arguments
