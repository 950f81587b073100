"""Compares an interface with the released one. It may grow, but it may not break."""

POSITIONAL = ("positional_only", "positional_or_keyword")
KEYWORD = ("positional_or_keyword", "keyword_only")
VARIADIC = ("var_positional", "var_keyword")


def _missing(what, old, new):
    return [f"the {what} {name} is gone" for name in old if name not in new]


def _default_breaks(name, old, new):
    if "default" not in old:
        return []
    if "default" not in new:
        return [f"{name} is now required"]
    if new["default"] != old["default"]:
        return [f"the default of {name} was {old['default']!r}, and is {new['default']!r}"]
    return []


def parameter_breaks(old, new):
    """Lists the ways in which a call that fitted the `old` parameters can fail or change."""
    breaks = _missing(
        "parameter", [x["kind"] for x in old if x["kind"] in VARIADIC], [x["kind"] for x in new]
    )
    old_order, new_order = ([x["name"] for x in y if x["kind"] in POSITIONAL] for y in (old, new))
    has_varargs = any(x["kind"] == "var_positional" for x in old)
    if old_order != (new_order if has_varargs else new_order[: len(old_order)]):
        breaks.append(f"the positional parameters were {old_order}, and are {new_order}")

    before, now = ({x["name"]: x for x in y if x["kind"] not in VARIADIC} for y in (old, new))
    breaks += _missing("parameter", before, now)
    for name, parameter in now.items():
        if name in before:
            breaks += _default_breaks(name, before[name], parameter)
            if before[name]["kind"] in KEYWORD and parameter["kind"] not in KEYWORD:
                breaks.append(f"{name} can no longer be passed by name")
        elif "default" not in parameter:
            breaks.append(f"the new parameter {name} is required")
    return breaks


def python_breaks(old, new):
    """Lists the breaks in a function or a class, given two results of `describe`."""
    if old["kind"] != new["kind"]:
        return [f"it was a {old['kind']}, and is a {new['kind']}"]
    breaks = []
    if "parameters" in old:
        breaks += parameter_breaks(old["parameters"], new.get("parameters", []))
    if old["kind"] == "class":
        breaks += _missing("base class", old["bases"], new["bases"])
        breaks += _missing("field", old["fields"], new["fields"])
        breaks += _missing("attribute", old["attributes"], new["attributes"])
        breaks += _missing("method", old["methods"], new["methods"])
        for name in sorted(old["methods"].keys() & new["methods"].keys()):
            found = parameter_breaks(old["methods"][name], new["methods"][name])
            breaks += [f"{name}: {text}" for text in found]
    return breaks


def command_breaks(old, new):
    """Lists the breaks in a command, given two results of `describe_command`."""
    breaks = _missing("option", old, new)
    for name, now in new.items():
        if name not in old:
            if "default" not in now:
                breaks.append(f"the new option {name} is required")
            continue
        before = old[name]
        breaks += _default_breaks(name, before, now)
        breaks += _missing(f"{name} value", before.get("takes", ()), now.get("takes", ()))
        if before.get("sets") != now.get("sets"):
            breaks.append(f"{name} is no longer the same switch")
        if before["repeatable"] and not now["repeatable"]:
            breaks.append(f"{name} can no longer be repeated")
        if before["variable"] not in (None, now["variable"]):
            breaks.append(f"{name} no longer reads {before['variable']}")
    return breaks


def _json_paths(value, path="$"):
    """Yields the path of every value, and again with its type unless the value is null."""
    yield path
    if value is not None:
        yield f"{path} as {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _json_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _json_paths(item, f"{path}[]")


def json_breaks(old, new):
    """Lists the keys of `old` that `new` lacks, or holds with another type. Values may differ."""
    return _missing("key", sorted(set(_json_paths(old))), set(_json_paths(new)))


def only_keys_of(old, new):
    """Returns `new` without the keys that were added since `old`, to compare their values."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_keys_of(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        return [only_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new
