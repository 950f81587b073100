"""Renaming variables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ascend_xla_backend.program.control import Control, For, If, Let, While, map_regions
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import substitute_scalar

Body = tuple[Any, ...]
_SCALARS = {For: ("index", "start", "stop"), If: ("condition",), While: ("condition",)}


def substituted(operand: Any, replacements: Mapping[str, Any]) -> Any:
    if isinstance(operand, Window):
        return operand.substituted(replacements)
    return substitute_scalar(operand, replacements)


def rename(body: Body, replacements: Mapping[str, Any]) -> Body:
    """Replaces variables, where they are set and where they are read."""
    scalar = partial(substituted, replacements=replacements)

    def statement(item: Any) -> Any:
        if isinstance(item, Control):
            fields = {name: scalar(getattr(item, name)) for name in _SCALARS[type(item)]}
            return map_regions(replace(item, **fields), lambda b: rename(b, replacements))
        item = replace(item, operands=tuple(map(scalar, item.operands)))
        return replace(item, target=scalar(item.target)) if isinstance(item, Let) else item

    return tuple(map(statement, body))
