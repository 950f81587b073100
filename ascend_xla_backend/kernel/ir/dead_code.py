"""Dead code elimination and dead store elimination."""

from collections import defaultdict
from collections.abc import Iterable

from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.operations import EFFECTS, Kind, Op, operations
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    Control,
    Leaf,
    Let,
    M,
    Statement,
    map_regions,
    regions,
    variables_read,
    walk,
)
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import name_of


def remove_dead_code(body: Body[M], outputs: Iterable[str] = ()) -> Body[M]:
    """Removes the tiles, variables and control flow that no effect depends on, in any dialect.

    The variables named in `outputs` count as effects.
    """
    live: set[Op | str] = set(outputs)
    while True:  # a loop can read a variable above the line that sets it
        known = len(live)
        kept = _keep_live(body, live)
        if len(live) == known:
            return kept


def _keep_live(body: Body[M], live: set[Op | str]) -> Body[M]:
    kept: list[Statement[M]] = []
    for statement in reversed(body):
        if isinstance(statement, Control):
            statement = map_regions(statement, lambda region: _keep_live(region, live))
        if _is_needed(statement, live):
            kept.append(statement)
            live.update(variables_read(statement))
            if isinstance(statement, Op):
                live.update(statement.tiles)
    return tuple(reversed(kept))


def _is_needed(statement: Statement[Leaf], live: set[Op | str]) -> bool:
    if isinstance(statement, Op):
        if statement.kind is Kind.EXTRACT:
            return name_of(statement.target) in live
        return statement.kind in EFFECTS or statement in live
    if isinstance(statement, Let):
        return name_of(statement.target) in live
    if isinstance(statement, Control):
        return any(regions(statement))
    return True


def remove_dead_stores(body: Body[Op]) -> Body[Op]:
    """Removes stores that are overwritten unread, and stores to scratch that nothing loads."""
    loaded = _tensors_read(body)

    def remove_from(block: BasicBlock[Op]) -> Body[Op]:
        kept = []
        overwritten: dict[Tensor, set[Window]] = defaultdict(set)  # further on in the block
        for statement in reversed(block):
            if isinstance(statement, Op) and statement.kind is Kind.STORE:
                window = statement.window
                is_observed = window.tensor in loaded or window.tensor.role == "output"
                if window in overwritten[window.tensor] or not is_observed:
                    continue
                overwritten[window.tensor].add(window)
            else:
                for window in (x for x in statement.operands if isinstance(x, Window)):
                    later = overwritten[window.tensor]
                    later -= {other for other in later if other.may_overlap(window)}
            kept.append(statement)
        return tuple(reversed(kept))

    body = remove_dead_code(map_fenced_blocks(body, remove_from))
    # A removed store may have been all that needed another array.
    unread = loaded - _tensors_read(body)
    is_done = not any(op.window.tensor in unread for op in operations(body, Kind.STORE))
    return body if is_done else remove_dead_stores(body)


def _tensors_read(body: Body[Op]) -> set[Tensor]:
    lets = (statement for statement in walk(body) if isinstance(statement, Let))
    readers: list[Let | Op] = [*lets, *operations(body, Kind.LOAD, Kind.STORE_ADD, Kind.PRINT)]
    return {x.tensor for reader in readers for x in reader.operands if isinstance(x, Window)}
