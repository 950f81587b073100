"""Types the arguments of a call whose strings are written raw, by its tool's schema."""

from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from ling_jax.chat.messages import Tool, function_of
from ling_jax.chat.schema import Schema, alternatives, load_strict_json, lookup, type_of

Spellings = Mapping[str, str]  # the JSON for each value that a syntax may write in its own way


def read_arguments(
    written: Mapping[str, str], name: str, tools: Sequence[Tool], spellings: Spellings
) -> dict[str, JsonValue]:
    """Returns the values of the arguments that were written for the tool called `name`."""
    functions = (function for function in map(function_of, tools) if function.get("name") == name)
    root = next(functions, {}).get("parameters")

    def options_of(branch: Schema, key: str) -> list[Schema]:
        schema = lookup(branch, "properties", key) or branch.get("additionalProperties")
        return alternatives(schema, root)

    def fits_constants(branch: Schema) -> bool:
        for key, text in written.items():
            options = options_of(branch, key)
            if options and all("const" in option for option in options):
                constants = [option["const"] for option in options]
                if _read_value(text, options, spellings) not in constants:
                    return False
        return True

    # In a union, an argument with a constant value says which branch types the others.
    branches = alternatives(root, root)
    branches = [branch for branch in branches if fits_constants(branch)] or branches
    arguments = {}
    for key, text in written.items():
        options = [option for branch in branches for option in options_of(branch, key)]
        arguments[key] = _read_value(text, options, spellings)
    return arguments


def _read_value(text: str, options: Sequence[Schema], spellings: Spellings) -> JsonValue:
    """Reads a value as JSON, unless it is not JSON or the allowed types make it a string."""
    try:
        value = load_strict_json(spellings.get(text.strip(), text))
    except ValueError:
        return text
    types = {str(option.get("type")) for option in options}
    kind = type_of(value)
    is_allowed = kind in types or (type(value) is int and "integer" in types)
    if "string" in types and (kind == "string" or not is_allowed):
        return text
    return value
