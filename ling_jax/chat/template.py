"""Renders a checkpoint's Jinja chat template in a sandbox, with Hugging Face's settings."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue

from ling_jax.chat.messages import ImagePart, Message, Tool, check_tools, normalise_messages
from ling_jax.chat.request import ImageWriter, refuse_image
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
        self,
        source: str,
        origin: str,
        variables: Mapping[str, str] | None = None,
        source_for_tools: str | None = None,
    ) -> None:
        """`origin` names the file in errors. `variables` are extra names, such as `eos_token`.

        Some checkpoints have a second template, named `tool_use`, for conversations with tools.
        """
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
            self._template_for_tools = (
                environment.from_string(source_for_tools) if source_for_tools else self._template
            )
        except jinja2.TemplateSyntaxError as error:
            raise LingError(
                f"{origin}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}). Correct it, or fetch the file again."
            ) from None

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Any
    ) -> str:
        """Returns the prompt's text. `options` are variables such as `enable_thinking`."""
        checked = normalise_messages(messages)
        check_tools(tools)
        [text] = self.render_apart((), checked, tools, refuse_image, options)
        return text

    def render_apart(
        self,
        reserved: Collection[str],
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        write_image: ImageWriter,
        options: Mapping[str, object],
        is_last_open: bool = False,
    ) -> list[str]:
        """Renders normalised messages as pieces, cut inside each reserved string that they quote.

        When the pieces are tokenized one by one, a quoted control token stays plain text.
        Otherwise a message could end its own turn and write one for another role.

        If `is_last_open`, the text ends with the last message's content.
        """
        given = [messages, tools, options]
        quoted = json.dumps(given, ensure_ascii=False, default=str, skipkeys=True)
        unused = [mark for mark in _SEPARATORS if mark not in quoted]
        if len(unused) < 2:
            raise LingError("The messages use every Unicode noncharacter. Remove some.")
        separator, end_mark = unused[:2]
        # This matches the first character of each reserved string, even where two overlap.
        starts = (f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in sorted(reserved) if x)
        reserved_start = re.compile("|".join(starts) or "(?!)")

        def marked(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {marked(key): marked(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [marked(item) for item in value]
            if isinstance(value, str):
                return reserved_start.sub(rf"\g<0>{separator}", value)
            return value

        def content(parts: Sequence[str | ImagePart]) -> str:
            """Text parts are joined before they are marked, as together they may spell a token."""
            pieces = []
            for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
                written = "".join(x if isinstance(x, str) else write_image(x) for x in run)
                pieces.append(marked(written) if is_text else written)
            return "".join(pieces)

        turns = [
            marked({**message, "content": ""}) | {"content": content(message["content"])}
            for message in messages
        ]
        if is_last_open:
            turns[-1]["content"] += f"{end_mark} "
        variables = {"add_generation_prompt": True, "documents": None, **marked(options)}
        variables |= {"messages": turns, "tools": marked(tools)}
        template = self._template if tools is None else self._template_for_tools
        try:
            text = template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise LingError(
                f"The chat template of {self._origin} rejected these messages: {error}"
            ) from None
        return (self._cut_at(end_mark, text) if is_last_open else text).split(separator)

    def _cut_at(self, mark: str, text: str) -> str:
        """Returns the text before a mark. The space after the mark shows if the template trims."""
        before, found, after = text.partition(mark)
        if not found:
            raise LingError(
                f"The chat template of {self._origin} leaves out the last message's content, so "
                "that cannot be continued. Leave out continue_final_message."
            )
        return before if after.startswith(" ") else before.rstrip()


def _to_json(
    value: JsonValue, ensure_ascii: bool = False, indent: int | None = None, **options: Any
) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes neither HTML nor Unicode."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
