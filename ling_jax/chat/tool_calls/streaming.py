"""Gives out a call's arguments as JSON text while the model is still writing them.

A stream only runs ahead of the parser, which decides what the call is once it has closed. So a
stream may stall wherever it is unsure, and `finish` then supplies the rest.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from ling_jax.chat.messages import Tool, function_of
from ling_jax.chat.schema import load_strict_json

_LONGEST_LOOKAHEAD = 1024  # a stream stalls if it cannot use this many characters
_PUNCTUATION = r'{}\[\],:"'
_JSON_TOKEN = re.compile(rf"[{_PUNCTUATION}]|[^\s{_PUNCTUATION}]+(?=[\s{_PUNCTUATION}])")
# The halves of a surrogate pair stay together.
_STRING_RUN = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))++'
)


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call. No `ToolCall` follows if it is cut short or proves malformed."""

    name: str
    id: str | None = None


@dataclass(frozen=True)
class ArgumentDelta:
    """A piece of the JSON text of the arguments of the call that started last."""

    text: str


def to_json(value: object) -> str:
    """Returns a value as the text that a client is given."""
    return json.dumps(value, ensure_ascii=False)


class ArgumentStream(ABC):
    """Follows the body of one call. A syntax says how to read it, in a subclass."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._start: CallStart | None = None
        self._held = ""
        self._sent: list[str] = []
        self._is_stalled = False

    def push(self, text: str) -> list[CallStart | ArgumentDelta]:
        """Takes more of the body, and returns what is now certain."""
        if self._is_stalled:
            return []
        self._held += text
        if self._start is None:
            self._start = self._read_head()
            names = (function_of(tool).get("name") for tool in self._tools)
            self._is_stalled = self._start is not None and self._start.name not in names
        pieces = []
        while self._start and not self._is_stalled and (piece := self._read_next()) is not None:
            pieces.append(piece)
        self._is_stalled |= len(self._held) > _LONGEST_LOOKAHEAD
        return self._send("".join(pieces))

    def finish(
        self, name: str, arguments: Mapping[str, JsonValue], call_id: str | None
    ) -> list[CallStart | ArgumentDelta]:
        """Takes the parsed call, and returns what completes the text that was given out."""
        self._start = CallStart(name, call_id)
        whole = to_json(arguments)
        sent = "".join(self._sent)
        return self._send(whole[len(sent) :] if whole.startswith(sent) else self._correct(whole))

    @abstractmethod
    def _read_head(self) -> CallStart | None:
        """Consumes the text before the arguments, once all of it is held."""

    @abstractmethod
    def _read_next(self) -> str | None:
        """Consumes some held text and returns its JSON, or returns None to wait for more."""

    @abstractmethod
    def _correct(self, whole: str) -> str:
        """Returns the ending of a call in which a later argument replaced an earlier one."""

    def _consume(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._held):
            self._held = self._held[match.end() :]
        return match

    def _send(self, text: str) -> list[CallStart | ArgumentDelta]:
        if not text or self._start is None:
            return []
        self._sent.append(text)
        delta = ArgumentDelta(text)
        return [self._start, delta] if len(self._sent) == 1 else [delta]


class JsonStream(ArgumentStream):
    """Streams arguments that are written as one JSON object, respaced as `to_json` would."""

    def __init__(self, tools: Sequence[Tool], head: re.Pattern[str]) -> None:
        """`head` matches up to the object, with the group `name`, and perhaps `id`."""
        super().__init__(tools)
        self._head = head
        self._depth = 0
        self._is_in_string = False

    def _read_head(self) -> CallStart | None:
        head = self._consume(self._head)
        return CallStart(head["name"], head.groupdict().get("id")) if head else None

    def _read_next(self) -> str | None:
        try:
            if self._is_in_string and not self._held.startswith('"'):
                run = self._consume(_STRING_RUN)
                return to_json(json.loads(f'"{run[0]}"'))[1:-1] if run else None
            self._held = self._held.lstrip()
            token = self._consume(_JSON_TOKEN)
            return self._respaced(token[0]) if token else None
        except ValueError:
            self._is_stalled = True
            return None

    def _respaced(self, token: str) -> str:
        if token in (",", ":"):
            return f"{token} "
        if token == '"':
            self._is_in_string = not self._is_in_string
        elif token in ("{", "["):
            self._depth += 1
        elif token in ("}", "]"):
            self._depth -= 1
            if self._depth == 0:  # only a call that proves well formed gets its last brace
                self._is_stalled = True
                return ""
        else:
            return to_json(load_strict_json(token))
        return token

    def _correct(self, whole: str) -> str:
        return "}"  # both keys have been sent, and a JSON reader keeps the later one too
