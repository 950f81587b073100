"""Renders a checkpoint's Jinja chat template in a sandbox, with Hugging Face's settings."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.errors import LingError
from ling_jax.files import parse_json

Message = Mapping[str, Any]  # as in OpenAI's chat API
Tool = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
_SEAMS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # noncharacters, reserved for such uses


class ChatTemplate:
    def __init__(
        self, source: str, origin: str, variables: Mapping[str, str] | None = None
    ) -> None:
        """`variables` are the names that a template may use besides, such as `eos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables or {},
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        self._origin = origin
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LingError(
                f"{origin}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}). Correct it, or fetch the file again."
            ) from None

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Any
    ) -> str:
        """`options` are template variables, such as `enable_thinking`."""
        options.setdefault("add_generation_prompt", True)
        checked = _normalise(messages)
        check_tools(tools)
        try:
            return self._template.render(messages=checked, tools=tools, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise LingError(
                f"The chat template of {self._origin} rejected these messages: {error}"
            ) from None

    def render_apart(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Any,
    ) -> list[str]:
        """Pieces to tokenize apart, cut so that a control token quoted in a message stays text.

        Otherwise a message could end its own turn and write one for another role.
        """
        controls = sorted({*tokenizer.control_tokens.values(), "<role>", "</role>", "<|role_end|>"})
        given = _normalise(messages), tools
        text = json.dumps(given, ensure_ascii=False, default=str, skipkeys=True)
        seam = next((mark for mark in _SEAMS if mark not in text), None)
        if seam is None:
            raise LingError("The messages use every Unicode noncharacter. Remove some.")

        def seamed(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {seamed(key): seamed(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [seamed(item) for item in value]
            for control in controls if isinstance(value, str) else ():
                value = value.replace(control, control[:1] + seam + control[1:])
            return value

        return self.render(*seamed(given), **options).split(seam)


def _normalise(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies of the messages as templates need them: text content, and arguments as a mapping."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise LingError('Messages must be a list such as [{"role": "user", "content": "Hi"}].')
    normal = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise LingError(f"Message {number} needs a `role`: one of {', '.join(ROLES)}.")
        content, calls = message.get("content"), message.get("tool_calls") or []
        if content is None and message["role"] == "assistant":
            content = ""
        if isinstance(content, list | tuple):
            content = "".join(_part_text(part, number) for part in content)
        if not isinstance(content, str):
            raise LingError(f"The `content` of message {number} must be a string, or text parts.")
        if not isinstance(calls, Sequence):
            raise LingError(f"The `tool_calls` of message {number} must be a list.")
        normal.append({**message, "content": content})
        if calls:
            normal[-1]["tool_calls"] = [_normalise_call(call, number) for call in calls]
    return normal


def _part_text(part: Any, number: int) -> str:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    if not is_text or not isinstance(part.get("text"), str):
        raise LingError(
            f"Message {number} has a part that is not text, and Ling reads only text. "
            'Give parts such as {"type": "text", "text": "Hi"}.'
        )
    return part["text"]


def _normalise_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LingError(f"A tool call in message {number} has no function `name`.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"the tool call's arguments in message {number}")
    if not isinstance(arguments, Mapping):
        raise LingError(f"The tool call's `arguments` in message {number} must be a JSON object.")
    return {**call, "function": {**function, "arguments": arguments}}


def function_of(tool: Tool) -> Mapping[str, Any]:
    """A tool may be given as its function alone."""
    return tool.get("function", tool)


def check_tools(tools: Any) -> None:
    if tools is not None and (isinstance(tools, str) or not isinstance(tools, Sequence)):
        raise LingError("Tools must be a list, as in OpenAI's chat API.")
    for number, tool in enumerate(tools or (), 1):
        function = function_of(tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise LingError(f"Tool {number} has no function `name`.")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes neither HTML nor Unicode."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
