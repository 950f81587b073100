"""Schedules, which are keyword arguments with plain values, and spaces of them."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any, TypeAlias

import numpy as np

from ascend_xla_backend.errors import AscendError

MAX_SCHEDULES = 10_000

Plain: TypeAlias = "int | float | str | tuple[Plain, ...] | None"  # what a store can hold
Keywords = Mapping[str, Any]  # for a user's function, whose parameters may have any type
Schedule = dict[str, Any]  # keywords whose values are Plain
Space = Mapping[str, Iterable[Any]] | Iterable[Keywords]


def schedules_in(space: Space) -> list[Schedule]:
    """Lists a space's distinct schedules. A mapping stands for every combination of its options."""
    if isinstance(space, Mapping):
        for name, options in space.items():
            if isinstance(options, str) or not isinstance(options, Iterable):
                raise AscendError(
                    f"`{name}` in the space is {options!r}.", fix="Give a list of options."
                )
        names = list(space)
        choices = (islice(x, MAX_SCHEDULES + 1) for x in space.values())
        space = (dict(zip(names, choice, strict=True)) for choice in product(*choices))
    listed = [plain(schedule) for schedule in islice(space, MAX_SCHEDULES + 1)]
    if not 0 < len(listed) <= MAX_SCHEDULES:
        raise AscendError(
            f"A space must have from 1 to {MAX_SCHEDULES:,} schedules.", fix="Resize it."
        )
    return list({json.dumps(x, sort_keys=True): x for x in listed}.values())


def plain(values: Keywords) -> Schedule:
    """Returns keywords as they will be after a trip through JSON. A list reads back as a tuple."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise AscendError(
            f"{values!r} is not a dict of names.", fix="Give one such as {'rows': 64}."
        )
    return {name: plain_value(name, value) for name, value in values.items()}


def plain_value(name: str, value: Any) -> Plain:
    """Returns one value as `plain` does, or refuses it by its `name`."""
    if isinstance(value, list | tuple):
        return tuple(plain_value(name, x) for x in value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is not None and not isinstance(value, int | float | str):
        raise AscendError(
            f"`{name}` is {value!r}, which cannot be stored.",
            fix="Use numbers, text or tuples of them.",
        )
    return value


def describe(values: Keywords) -> str:
    """Formats keywords as `a=1 b=2`."""
    return " ".join(f"{name}={value}".replace(" ", "") for name, value in values.items())
