"""Renders a checkpoint's Jinja chat template in a sandbox, with Hugging Face's settings."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue

from ling_jax.chat.messages import Message, Tool, check_tools, normalise_messages
from ling_jax.errors import LingError

# Unicode reserves these noncharacters for a program's internal use.
_SEPARATORS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class _GenerationTag(Extension):
    """Renders a `{% generation %}` block as its body. The tag only marks text for training."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class ChatTemplate:
    """A compiled chat template, which turns messages and tools into the text of a prompt."""

    def __init__(
        self, source: str, origin: str, variables: Mapping[str, str] | None = None
    ) -> None:
        """`origin` names the file in errors. `variables` are extra names, such as `eos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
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
        """Returns the prompt's text. `options` are variables such as `enable_thinking`."""
        options.setdefault("add_generation_prompt", True)
        options.setdefault("documents", None)
        checked = normalise_messages(messages)
        check_tools(tools)
        try:
            return self._template.render(messages=checked, tools=tools, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise LingError(
                f"The chat template of {self._origin} rejected these messages: {error}"
            ) from None

    def render_apart(
        self,
        reserved: Collection[str],
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Any,
    ) -> list[str]:
        """Renders the prompt as pieces, cut inside each reserved string that a message quotes.

        When the pieces are tokenized one by one, a quoted control token stays plain text.
        Otherwise a message could end its own turn and write one for another role.
        """
        checked = normalise_messages(messages)
        text = json.dumps([checked, tools], ensure_ascii=False, default=str, skipkeys=True)
        separator = next((mark for mark in _SEPARATORS if mark not in text), None)
        if separator is None:
            raise LingError("The messages use every Unicode noncharacter. Remove some.")
        ordered = sorted(reserved)

        def marked(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {marked(key): marked(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [marked(item) for item in value]
            if isinstance(value, str):
                for string in ordered:
                    value = value.replace(string, string[:1] + separator + string[1:])
            return value

        return self.render(marked(checked), marked(tools), **options).split(separator)


def _to_json(value: JsonValue, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes neither HTML nor Unicode."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
