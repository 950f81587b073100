"""Reads what is needed of tools' JSON Schemas, which may be malformed in any way."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import JsonValue

Schema = Mapping[str, Any]
MAX_ALTERNATIVES = 1024  # expansion stops here, so that no schema can stall the engine
_CONTAINERS = frozenset({dict, list})
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def load_strict_json(text: str) -> Any:
    """Parses JSON. It raises `ValueError` for NaN, infinity and excessive nesting too."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("The JSON nests too deeply.") from None
    return value


def levels(value: object) -> Iterator[list[Any]]:
    """Yields the objects and arrays of parsed JSON, one level of nesting at a time."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    while level:
        yield level
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in contents for item in items if type(item) in _CONTAINERS]


def lookup(value: Any, *path: str) -> Any:
    """Follows keys through nested mappings. Returns None if a step is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def listed(schema: Any, key: str) -> list[Any]:
    """Returns the list that a schema has under `key`, or an empty list."""
    value = lookup(schema, key)
    return list(value) if isinstance(value, list | tuple) else []


def type_of(value: JsonValue) -> str:
    """Returns the JSON Schema type of a value. Integers count as numbers."""
    return _TYPES.get(type(value), "number")


def alternatives(schema: Any, root: Any) -> list[Schema]:
    """Expands references and unions into schemas that each have at most one type or `const`."""
    found: list[Schema] = []
    pending = [_merge(schema)]
    followed = set()  # references, which may form a cycle
    while pending and len(found) + len(pending) < MAX_ALTERNATIVES:
        one = pending.pop(0)
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in one), None)
        rest = {name: value for name, value in one.items() if name != key}
        if key == "$ref":
            reference = str(one[key])
            if reference not in followed:
                followed.add(reference)
                pending.append(_merge(rest, lookup(root, *reference.split("/")[1:])))
        elif key == "allOf":
            pending.append(_merge(rest, *listed(one, key)))
        elif key:
            pending += [_merge(rest, branch) for branch in listed(one, key)[:MAX_ALTERNATIVES]]
        elif values := [one["const"]] if "const" in one else listed(one, "enum"):
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            found += [{**one, "type": kind} for kind in listed(one, "type")] or [one]
    return found


def _merge(*parts: Any) -> dict[str, Any]:
    """Returns one schema with the keywords of all. Where two conflict, the later one counts."""
    joined: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    required = []
    for part in (part for part in parts if isinstance(part, Mapping)):
        joined.update(part)
        required += listed(part, "required")
        if isinstance(declared := part.get("properties"), Mapping):
            properties.update(declared)
    if required:
        joined["required"] = required
    if properties:
        joined["properties"] = properties
    return joined
