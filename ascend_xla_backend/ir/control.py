"""Scalar statements and structured control flow, shared by the tile IR and the Program."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from ascend_xla_backend.errors import Source
from ascend_xla_backend.ir.memory import Window
from ascend_xla_backend.ir.scalars import Index, Real, Scalar, Sum, names_in, substitute

# Let, For, If and While, with tile operations or, once those have addresses, instructions.
Body = tuple[Any, ...]


@dataclass(frozen=True)
class Let:
    """Sets a variable. `load` reads one element of a window.

    Only loop carries and branch results are set more than once, and those are read by `copy` alone.
    """

    target: Sum | Real
    name: str
    operands: tuple[Scalar | Window, ...]
    source: Source | None = None


@dataclass(frozen=True)
class For:
    index: Sum
    start: Index
    stop: Index
    step: int
    body: Body


@dataclass(frozen=True)
class If:
    condition: Index
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class While:
    """Runs `head`, then leaves unless `condition` holds, then runs `body`, and repeats."""

    head: Body
    condition: Index
    body: Body


Control = For | If | While
_REGIONS = {For: ("body",), If: ("body", "otherwise"), While: ("head", "body")}
_SCALARS = {For: ("index", "start", "stop"), If: ("condition",), While: ("condition",)}


def regions(statement: object) -> list[Body]:
    return [getattr(statement, name) for name in _REGIONS.get(type(statement), ())]


def map_regions(statement: Control, change: Callable[[Body], Body]) -> Control:
    fields = {name: change(getattr(statement, name)) for name in _REGIONS[type(statement)]}
    return replace(statement, **fields)  # type: ignore[arg-type]


def walk(body: Body) -> Iterator[Any]:
    """Every statement, in program order."""
    for statement in body:
        yield statement
        for region in regions(statement):
            yield from walk(region)


def map_segments(body: Body, change: Callable[[Body], Body]) -> Body:
    """Rewrites each segment: a longest run of statements with no control flow."""
    changed: list[Any] = []
    for is_control, run in groupby(body, lambda statement: isinstance(statement, Control)):
        if is_control:
            changed += (map_regions(item, lambda b: map_segments(b, change)) for item in run)
        else:
            changed += change(tuple(run))
    return tuple(changed)


def segments(body: Body) -> Iterator[Body]:
    for is_control, run in groupby(body, lambda statement: isinstance(statement, Control)):
        if is_control:
            yield from (s for item in run for region in regions(item) for s in segments(region))
        else:
            yield tuple(run)


def operands_of(statement: Any) -> tuple[Any, ...]:
    if isinstance(statement, Control):
        return tuple(getattr(statement, name) for name in _SCALARS[type(statement)])
    return tuple(statement.operands)


def variables_read(statement: object) -> Iterator[str]:
    """Not counting the statements nested in it."""
    for operand in operands_of(statement):
        if isinstance(operand, Window):
            for part in (operand.offset, operand.row_room, operand.column_room):
                yield from names_in(part)
        else:
            yield from names_in(operand)


def substituted(operand: Any, replacements: Mapping[str, Any]) -> Any:
    if not isinstance(operand, Window):
        return substitute(operand, replacements)
    parts = ("offset", "row_room", "column_room")
    return replace(operand, **{x: substitute(getattr(operand, x), replacements) for x in parts})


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
