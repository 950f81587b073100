"""Types the arguments of a call whose strings are written raw, by its tool's schema."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from ling_jax.chat.messages import Tool, function_of
from ling_jax.chat.misfit import MisfitMeter, OutOfFuel
from ling_jax.chat.schema import Schema, alternatives, load_strict_json, lookup, type_of

Spellings = Mapping[str, str]  # the JSON for each value that a syntax may write in its own way
_LINKING_KEYWORDS = frozenset({"if", "not", "dependentSchemas"})


class ArgumentReader:
    """Reads the arguments of one tool. Text such as `17` is a string or a number, as fits best."""

    def __init__(self, name: str, tools: Sequence[Tool], spellings: Spellings) -> None:
        functions = (x for x in map(function_of, tools) if x.get("name") == name)
        self._root = next(functions, {}).get("parameters")
        self._branches = alternatives(self._root, self._root)
        self._spellings = spellings

    @property
    def has_linked_types(self) -> bool:
        """Whether one argument's type may depend on the others, as it does in a union."""
        return len(self._branches) > 1 or any(x.keys() & _LINKING_KEYWORDS for x in self._branches)

    def is_string(self, key: str) -> bool:
        """Returns whether an argument is a string, whatever is written for it and the others."""
        return {str(option.get("type")) for option in self._options(key)} == {"string"}

    def read(self, written: Mapping[str, str]) -> dict[str, JsonValue]:
        """Returns the arguments' values. Each starts as its declared types suggest."""
        arguments: dict[str, JsonValue] = dict(written)
        other_readings: dict[str, JsonValue] = {}
        for key, text in written.items():
            try:
                value = load_strict_json(self._spellings.get(text.strip(), text))
            except ValueError:
                continue
            if _is_meant_as_text(value, self._options(key)):
                other_readings[key] = value
            else:
                arguments[key] = value
                other_readings[key] = text
        return self._best_fit(arguments, other_readings)

    def _options(self, key: str) -> list[Schema]:
        schemas = (
            lookup(branch, "properties", key) or branch.get("additionalProperties")
            for branch in self._branches
        )
        declared = (schema for schema in schemas if isinstance(schema, Mapping))
        return [option for schema in declared for option in alternatives(schema, self._root)]

    def _best_fit(
        self, arguments: dict[str, JsonValue], other_readings: Mapping[str, JsonValue]
    ) -> dict[str, JsonValue]:
        """Takes each other reading that brings the arguments closer to the whole schema."""
        meter = MisfitMeter(self._root)
        try:
            least = meter.measure(arguments, self._root) if other_readings else 0
            for key, value in other_readings.items():
                changed = arguments | {key: value}
                if least and (misfit := meter.measure(changed, self._root)) < least:
                    arguments = changed
                    least = misfit
        except (OutOfFuel, RecursionError):
            pass
        return arguments


def _is_meant_as_text(value: JsonValue, options: Sequence[Schema]) -> bool:
    """Returns whether the allowed types make a string of text that is also JSON."""
    types = {str(option.get("type")) for option in options}
    kind = type_of(value)
    is_allowed = kind in types or (type(value) is int and "integer" in types)
    return "string" in types and (kind == "string" or not is_allowed)
