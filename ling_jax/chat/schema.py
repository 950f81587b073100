"""Reads what is needed of tools' JSON Schemas, which may be malformed in any way."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def listed(schema: Any, key: str) -> list[Any]:
    value = lookup(schema, key)
    return list(value) if isinstance(value, list | tuple) else []


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def alternatives(schema: Any, root: Any) -> list[Schema]:
    """Schemas that each have one `const`, one `type` or neither, with unions and references opened.

    A branch inherits the keywords beside it. The parts of an `allOf` count as alternatives.
    """
    found: list[Schema] = []
    pending, followed = [schema if isinstance(schema, Mapping) else {}], set()
    while pending:
        one = pending.pop(0)
        rest = {k: v for k, v in one.items() if k not in ("anyOf", "oneOf", "allOf", "$ref")}
        branches = [x for key in ("anyOf", "oneOf", "allOf") for x in listed(one, key)]
        if isinstance(reference := one.get("$ref"), str):
            if reference in followed:
                continue
            followed.add(reference)
            branches.append(lookup(root, *reference.split("/")[1:]))
        if branches:
            pending += [{**rest, **x} if isinstance(x, Mapping) else rest for x in branches]
        elif values := [one["const"]] if "const" in one else listed(one, "enum"):
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            found += [{**rest, "type": kind} for kind in listed(one, "type")] or [rest]
    return found
