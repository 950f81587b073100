"""Describes functions, classes and commands as plain data, as the release recorded them."""

import dataclasses
import inspect
import json

# Special methods that a caller can rely on. Those that come from `object` do not count.
PROTOCOLS = ("__call__", "__eq__", "__hash__", "__iter__", "__next__", "__str__")
# An option's type and range show in which of these values it takes.
PROBES = ("-1", "0", "1", "2", "20", "4096", "65535", "131072", "0.5", "text")


def _plain(value):
    """Returns a default as it reads back from JSON. Infinity becomes text."""
    return json.loads(json.dumps(value, default=repr), parse_constant=str)


def describe_parameters(function):
    """Returns the public parameters in order. A parameter is private if it starts with `_`."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name.lower()}
        if parameter.default is not parameter.empty:
            entry["default"] = _plain(parameter.default)
        if not parameter.name.startswith("_"):
            described.append(entry)
    return described


def describe_class(cls):
    """Returns what callers can use of a class. Its module is left out, so that it may move."""
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields = [name for name in fields if not name.startswith("_")]
    names = [name for name in dir(cls) if not name.startswith("_")]
    names += [x for x in PROTOCOLS if inspect.isfunction(getattr(cls, x, None))]
    methods = {}
    for name in names:
        member = getattr(cls, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            methods[name] = [x for x in describe_parameters(member) if x["name"] != "self"]
    described = {
        "kind": "class",
        "bases": [x.__name__ for x in cls.__mro__[:-1] if x.__module__ == "builtins"],
        "fields": fields,
        "attributes": sorted({*fields, *names} - methods.keys()),
        "methods": methods,
    }
    if inspect.isfunction(cls.__init__):
        described["parameters"] = describe_parameters(cls)
    return described


def describe(value):
    """Describes one name of an `__all__`."""
    if inspect.isclass(value):
        return describe_class(value)
    if callable(value):
        return {"kind": "function", "parameters": describe_parameters(value)}
    return {"kind": type(value).__name__}


def describe_command(command):
    """Describes each option under each of its spellings, and each argument under its position."""
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    options = [x for x in command.params if x.param_type_name == "option"]
    needed = ["x" for x in arguments if x.required]
    needed += [f"{x.opts[0]}=1" for x in options if x.required]

    def parse(*words):
        return command.make_context("command", [*needed, *words]).params

    def takes(word):
        try:
            parse(word)
        except Exception:  # the class of a usage error differs between versions of typer
            return False
        return True

    defaults = parse()

    def common(parameter):
        is_repeatable = parameter.multiple or parameter.nargs == -1
        entry = {"repeatable": is_repeatable, "variable": parameter.envvar}
        if not parameter.required:
            default = defaults[parameter.name]
            entry["default"] = _plain(list(default or ()) if is_repeatable else default)
        return entry

    described = {f"argument {n}": common(x) for n, x in enumerate(arguments, 1)}
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            if option.is_flag:
                described[flag] = common(option) | {"sets": parse(flag)[option.name]}
            else:
                taken = [value for value in PROBES if takes(f"{flag}={value}")]
                described[flag] = common(option) | {"takes": taken}
    return described
