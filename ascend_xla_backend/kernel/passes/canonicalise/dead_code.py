"""Removes what nothing depends on."""

from collections import defaultdict
from typing import Any

from ascend_xla_backend.kernel.ir.tiles import EFFECTS, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program.control import (
    Control,
    Let,
    map_basic_blocks,
    map_regions,
    regions,
    variables_read,
    walk,
)
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import name_of


def prune(body: Body) -> Body:
    live: set[Op | str] = set()
    while True:  # a loop can read a variable above the line that sets it
        known = len(live)
        kept = _keep_live(body, live)
        if len(live) == known:
            return kept


def prune_stores(body: Body) -> Body:
    """Also removes stores that are overwritten unread, and those to scratch that nothing reads."""
    read = {x.operands[0].tensor for x in walk(body) if getattr(x, "name", None) == "load"}

    def prune_segment(segment: Body) -> Body:
        kept, overwritten = [], defaultdict[Tensor, set[Window]](set)
        for item in reversed(segment):
            window = item.operands[0] if item.name in ("load", "store") else None
            later = overwritten[window.tensor] if window else set()
            if window and item.name == "load":
                later -= {other for other in later if other.may_overlap(window)}
            elif window:
                if window in later or (
                    window.tensor not in read and window.tensor.role != "output"
                ):
                    continue
                later.add(window)
            kept.append(item)
        return tuple(reversed(kept))

    return prune(map_basic_blocks(body, prune_segment))


def _keep_live(body: Body, live: set[Op | str]) -> Body:
    kept = []
    for statement in reversed(body):
        if isinstance(statement, Control):
            statement = map_regions(statement, lambda region: _keep_live(region, live))
        if _is_needed(statement, live):
            kept.append(statement)
            live.update(variables_read(statement))
            live.update(statement.tiles if isinstance(statement, Op) else ())
    return tuple(reversed(kept))


def _is_needed(statement: Any, live: set[Op | str]) -> bool:
    if isinstance(statement, Control):
        return any(regions(statement))
    if isinstance(statement, Let):
        return name_of(statement.target) in live
    if isinstance(statement, Op):
        if statement.name == "extract":
            return name_of(statement.operands[0]) in live
        return statement.name in EFFECTS or statement in live
    return True
