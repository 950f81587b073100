"""Validates the files that users write against pydantic models, and explains what is wrong.

A file's schema is a `Table`. Each field's `description` completes the sentence "Give ...".
"""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ling_common.errors import UserError

Location = tuple[str | int, ...]  # keys and list positions, from the top of a file


class Table(BaseModel):
    """A table of keys in a file. An unknown key is refused, since it is probably misspelt."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


_Schema = TypeVar("_Schema", bound=Table)


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Either may be written as 4 or as 4.0, but not as text or a boolean.
Number = Annotated[float, Strict()]
Whole = Annotated[int, Strict(), BeforeValidator(_int_if_whole)]


def number_from(least: float, most: float) -> FieldInfo:
    """Bounds a `Number`, as in `Annotated[Number, number_from(0, 1)]`."""
    return Field(ge=least, le=most, description=f"a number from {least:g} to {most:,.0f}")


def whole_from(least: int, most: int) -> FieldInfo:
    """Bounds a `Whole`, as in `Annotated[Whole, whole_from(1, 8)]`."""
    return Field(ge=least, le=most, description=f"a whole number from {least} to {most:,}")


@dataclass(frozen=True)
class Violation:
    """The first thing in a file that its schema refuses."""

    kind: Literal["missing", "unknown", "invalid"]
    location: Location  # of the key. It is empty if the whole file is not a table
    found: str  # the value as a message shows it, or "missing"
    wanted: str
    known_keys: tuple[str, ...]  # of the table that holds the key

    @property
    def key(self) -> str:
        return str(self.location[-1])[:40] if self.location else ""

    @property
    def fix(self) -> str:
        if self.kind != "unknown":
            return f"Give {self.wanted}."
        if close := difflib.get_close_matches(self.key.lower(), self.known_keys, 1):
            return f"Write `{close[0]}`."
        return f"Use {', '.join(self.known_keys)}."


def validate(
    schema: type[_Schema], data: object, explain: Callable[[Violation], UserError]
) -> _Schema:
    """Parses `data` by a schema, or raises the error that `explain` makes of its first fault."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the real cause.
        first = min(error.errors(), key=lambda x: x["type"] != "extra_forbidden")
        raise explain(_violation(schema, data, first)) from None


def is_format(found: object, version: int) -> bool:
    """Whether a file's `format` key names this version, as 1, 1.0 or "1" name version 1."""
    return str(found) in (f"{version}", f"{version}.0")


def _violation(schema: type[Table], data: object, details: ErrorDetails) -> Violation:
    """Follows pydantic's location down to the innermost key. A list of numbers is one value."""
    table: type[Table] | None = schema
    location: Location = ()
    known_keys: tuple[str, ...] = ()
    wanted = "a table of keys"
    steps = list(details["loc"])
    while table and steps and isinstance(data, dict):
        key = str(steps.pop(0))
        location += (key,)
        known_keys = tuple(table.model_fields)
        if key not in known_keys:
            return Violation("unknown", location, "", "", known_keys)
        field = table.model_fields[key]
        wanted = field.description or details["msg"]
        if key not in data:
            return Violation("missing", location, "missing", wanted, known_keys)
        data = data[key]
        table = _table_in(field.annotation)
        is_collection = get_origin(field.annotation) in (list, dict)
        if table and is_collection and steps:
            step = steps.pop(0)
            location += (step,)
            wanted = "a table of keys"
            data = _item(data, step)
    return Violation("invalid", location, f"{data!r:.80}", wanted, known_keys)


def _item(collection: object, step: str | int) -> object:
    if isinstance(collection, list):
        return collection[int(step)]
    return collection.get(step) if isinstance(collection, dict) else None


def _table_in(annotation: object) -> type[Table] | None:
    """Returns the table that a field holds: alone, optionally, or in a list or a dict."""
    for candidate in (annotation, *get_args(annotation)):
        if not get_args(candidate) and isinstance(candidate, type) and issubclass(candidate, Table):
            return candidate
    return None
