"""Reads what is needed of tools' JSON Schemas, which may be malformed in any way."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
MAX_ALTERNATIVES = 1024  # opening stops here, so that no schema can stall the engine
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
    """Its branches, with references and unions opened: each has at most one type or `const`."""
    found: list[Schema] = []
    pending, followed = [_joined(schema)], set()
    while pending and len(found) + len(pending) < MAX_ALTERNATIVES:
        one = pending.pop(0)
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in one), None)
        rest = {name: value for name, value in one.items() if name != key}
        if key == "$ref":
            if (reference := str(one[key])) not in followed:
                followed.add(reference)
                pending.append(_joined(rest, lookup(root, *reference.split("/")[1:])))
        elif key == "allOf":
            pending.append(_joined(rest, *listed(one, key)))
        elif key:
            pending += [_joined(rest, branch) for branch in listed(one, key)]
        elif values := [one["const"]] if "const" in one else listed(one, "enum"):
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            found += [{**one, "type": kind} for kind in listed(one, "type")] or [one]
    return found


def _joined(*parts: Any) -> dict[str, Any]:
    """One schema with all their keywords. Of two that have the same, the later counts."""
    joined: dict[str, Any] = {}
    for part in (part for part in parts if isinstance(part, Mapping)):
        properties: Any = lookup(part, "properties"), joined.get("properties")
        required = listed(joined, "required") + listed(part, "required")
        joined |= {**part, "required": required} if required else part
        if all(isinstance(x, Mapping) for x in properties):
            joined["properties"] = {**properties[1], **properties[0]}
    return joined
