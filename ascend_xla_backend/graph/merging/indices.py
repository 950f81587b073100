"""Finds the launches that compute what controls later addresses, branches and loops.

The checker and the timing model have no tensor data, so they run these launches, whole, to learn
those values. Merging must leave them cheap to run.
"""

from collections.abc import Callable
from typing import NamedTuple

from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.steps import (
    Buffer,
    Launch,
    Step,
    Steps,
    reads,
    regions,
    walk,
    writes,
)


class IndexLaunches(NamedTuple):
    """The launches that lead to control.

    Attributes:
        exact: Those that depend on no floating-point argument, such as a page table's arithmetic.
        from_data: Those that make integers from data, as a router does.
    """

    exact: set[Step]
    from_data: set[Step]


def index_launches(
    steps: Steps, controlling: Callable[[Launch], frozenset[Buffer]]
) -> IndexLaunches:
    """Returns a backward slice from the buffers that control something. It stops at float data."""
    every = list(walk(steps))
    data: set[Buffer] = set()
    for step in every:
        given = (x for x in reads(step) if x.role in ("argument", "donated"))
        data.update(x for x in given if x.dtype in FLOATS)
        if not data.isdisjoint(reads(step)):
            data.update(writes(step))

    needed: set[Buffer] = set()
    for step in every:
        if isinstance(step, Launch):
            needed |= controlling(step)
        elif regions(step):
            needed.update(reads(step))
    found: set[Step] = set()
    known = -1
    while len(needed) > known:  # a loop's head needs what its body writes
        known = len(needed)
        for step in reversed(every):
            if not needed.isdisjoint(writes(step)):
                found.add(step)
                needed.update(x for x in reads(step) if x not in data or x.dtype not in FLOATS)
    exact = {step for step in found if data.isdisjoint(reads(step))}
    return IndexLaunches(exact, found - exact)
