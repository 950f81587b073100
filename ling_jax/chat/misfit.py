"""Measures how far a value is from fitting a JSON Schema, to choose between readings of a text.

This runs on the engine's thread with a client's schema. So unlike a validator, it takes malformed
schemas, does a bounded amount of work, and matches patterns in linear time.
"""

import operator
from collections.abc import Iterator, Mapping
from functools import lru_cache

from pydantic import JsonValue
from pydantic_core import SchemaError, SchemaValidator, core_schema

from ling_jax.chat.schema import Schema, listed, lookup, type_of

_FUEL = 20_000  # the subschemas that one meter may visit
_LONGEST_PATTERN = 1000
# Another reading can mend a wrong type, so the branch of a union is chosen by its other keywords.
_WRONG_TYPE = 1
_WRONG_VALUE = 1000
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_LENGTHS = {"minLength": operator.ge, "maxLength": operator.le}


class OutOfFuel(Exception):
    """The schema takes too long to follow."""


class MisfitMeter:
    """Measures values against the subschemas of `root`."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._fuel = _FUEL

    def measure(self, value: JsonValue, schema: object) -> int:
        """Returns 0 if the value fits, and more for each keyword that it breaks."""
        self._spend()
        if not isinstance(schema, Mapping):
            return _WRONG_VALUE if schema is False else 0
        if not _has_type(value, schema):
            return _WRONG_TYPE
        broken = sum(not holds for holds in _assertions(value, schema))
        nested = sum(self._of_combinations(value, schema)) + sum(self._of_members(value, schema))
        return broken * _WRONG_VALUE + nested

    def _spend(self) -> None:
        self._fuel -= 1
        if self._fuel < 0:
            raise OutOfFuel

    def _of_combinations(self, value: JsonValue, schema: Schema) -> Iterator[int]:
        if isinstance(reference := schema.get("$ref"), str):
            yield self.measure(value, lookup(self._root, *reference.split("/")[1:]))
        for part in listed(schema, "allOf"):
            yield self.measure(value, part)
        for key in ("anyOf", "oneOf"):
            yield min((self.measure(value, branch) for branch in listed(schema, key)), default=0)
        if "if" in schema:
            holds = not self.measure(value, schema["if"])
            yield self.measure(value, schema.get("then" if holds else "else"))
        if "not" in schema and not self.measure(value, schema["not"]):
            yield _WRONG_VALUE

    def _of_members(self, value: JsonValue, schema: Schema) -> Iterator[int]:
        if isinstance(value, list) and "items" in schema:
            yield from (self.measure(item, schema["items"]) for item in value)
        if not isinstance(value, dict):
            return
        patterns = schema.get("patternProperties")
        for key, member in value.items():
            declared = lookup(schema, "properties", key)
            schemas = [] if declared is None else [declared]
            for pattern, patterned in patterns.items() if isinstance(patterns, Mapping) else ():
                self._spend()
                if _matches(pattern, key):
                    schemas.append(patterned)
            for one in schemas or [schema.get("additionalProperties")]:
                yield self.measure(member, one)
            if dependent := lookup(schema, "dependentSchemas", key):
                yield self.measure(value, dependent)


def _has_type(value: JsonValue, schema: Schema) -> bool:
    declared = schema.get("type")
    types = [declared] if isinstance(declared, str) else listed(schema, "type")
    is_integer = type(value) is int or (type(value) is float and value.is_integer())
    return not types or type_of(value) in types or (is_integer and "integer" in types)


def _assertions(value: JsonValue, schema: Schema) -> Iterator[bool]:
    """Yields whether the value meets each keyword that needs no subschema."""
    if allowed := [schema["const"]] if "const" in schema else listed(schema, "enum"):
        yield any(value == one and type_of(value) == type_of(one) for one in allowed)
    if isinstance(value, dict):
        yield all(str(key) in value for key in listed(schema, "required"))
    elif isinstance(value, str):
        for key, holds in _LENGTHS.items():
            yield type_of(schema.get(key)) != "number" or holds(len(value), schema[key])
        yield "pattern" not in schema or _matches(str(schema["pattern"]), value) is not False
    elif isinstance(value, int | float) and not isinstance(value, bool):
        for key, holds in _BOUNDS.items():
            yield type_of(schema.get(key)) != "number" or holds(value, schema[key])


def _matches(pattern: str, text: str) -> bool | None:
    """Returns whether a pattern occurs in the text, or None if it needs backtracking."""
    matcher = _compile(pattern) if len(pattern) <= _LONGEST_PATTERN else None
    return matcher.isinstance_python(text) if matcher else None


@lru_cache(maxsize=64)
def _compile(pattern: str) -> SchemaValidator | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except (SchemaError, UnicodeError):
        return None
