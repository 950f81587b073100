"""Streams arguments that come one by one: a string as it is written, and any other value whole."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import JsonValue

from ling_jax.chat.detokeniser import unfinished_length
from ling_jax.chat.markers import undisguised
from ling_jax.chat.messages import Tool
from ling_jax.chat.tool_calls.raw_values import ArgumentReader, Spellings
from ling_jax.chat.tool_calls.streaming import ArgumentStream, CallStart, to_json


@dataclass(frozen=True)
class ValueEnding:
    """What ends a value. A raw string may quote its closing tag, so what follows that counts too.

    Attributes:
        closings: The ways to write the closing tag, each a suffix of the one before.
        next_key: The tag that starts another argument. If it is empty, any closing tag counts.
        last: What follows the last argument, inside the call's body.
    """

    closings: tuple[str, ...]
    next_key: str = ""
    last: str = ""

    def find(self, text: str) -> tuple[int, int | None]:
        """Returns how much of `text` is certainly value, and where its closing tag ends, if so."""
        for closing in re.finditer("|".join(map(re.escape, self.closings)), text):
            following = text[closing.end() :].strip()
            if following.startswith(self.next_key):
                return closing.start(), closing.end()
            if self.next_key.startswith(following) or self.last.startswith(following):
                return closing.start(), None
        return len(text) - unfinished_length(text, self.closings), None


class RawStream(ArgumentStream):
    """Streams the arguments of a syntax that writes a key and then a value for each."""

    def __init__(self, tools: Sequence[Tool], ending: ValueEnding) -> None:
        super().__init__(tools)
        self._ending = ending
        self._keys: set[str] = set()
        self._key: str | None = None  # of the value that is being read
        self._is_string = False
        self._value: list[str] = []

    @abstractmethod
    def _read_key(self) -> tuple[str, bool] | None:
        """Consumes the text before a value. Returns its key, and whether it must be a string."""

    @abstractmethod
    def _read_value(self, key: str, text: str) -> JsonValue:
        """Returns a value that need not be a string. It may stall the stream instead."""

    def _read_next(self) -> str | None:
        if self._key is None:
            return self._open_argument()
        length, end = self._ending.find(self._held)
        text = undisguised(self._held[:length])
        self._held = self._held[length if end is None else end :]
        if self._is_string:
            written = to_json(text)[1:-1]
            if end is None:
                return written or None
            self._key = None
            return f'{written}"'
        self._value.append(text)
        if end is None:
            return None
        value = self._read_value(self._key, "".join(self._value))
        if self._is_stalled:
            return None
        self._key = None
        return to_json(value)

    def _open_argument(self) -> str | None:
        found = self._read_key()
        if found is None:
            return None
        key, self._is_string = found
        if key in self._keys:
            self._is_stalled = True
            return None
        separator = ", " if self._keys else "{"
        quote = '"' if self._is_string else ""
        self._keys.add(key)
        self._key = key
        self._value = []
        return f"{separator}{to_json(key)}: {quote}"

    def _correct(self, whole: str) -> str:
        """Ends the open value, and repeats every argument. A JSON reader keeps the later ones."""
        ending = '"' if self._is_string else "null"
        return f"{'' if self._key is None else ending}, {whole[1:]}"


class SchemaTypedStream(RawStream):
    """A `RawStream` for a syntax in which only the tool's schema gives a value's type."""

    def __init__(
        self,
        tools: Sequence[Tool],
        head: re.Pattern[str],
        key: re.Pattern[str],
        ending: ValueEnding,
        spellings: Spellings,
    ) -> None:
        """`head` has the group `name`, and `key` has the group `key` and ends at the value."""
        super().__init__(tools, ending)
        self._head = head
        self._key_pattern = key
        self._spellings = spellings

    @cached_property
    def _reader(self) -> ArgumentReader:
        assert self._start
        return ArgumentReader(self._start.name, self._tools, self._spellings)

    def _read_head(self) -> CallStart | None:
        head = self._consume(self._head)
        return CallStart(head["name"].strip()) if head else None

    def _read_key(self) -> tuple[str, bool] | None:
        match = self._consume(self._key_pattern)
        if match is None:
            return None
        key = match["key"].strip()
        return key, self._reader.is_string(key)

    def _read_value(self, key: str, text: str) -> JsonValue:
        self._is_stalled = self._reader.has_linked_types  # a later argument may change this one
        return self._reader.read({key: text})[key]
