"""Finds the schedule that was tuned for a generated kernel, by a fingerprint of its loop nest."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.terms import FoldTerm, LoadTerm, MapTerm, TensorAccess, Term
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.tuning.space import Schedule
from ascend_xla_backend.tuning.store import tuned

KERNEL = "generated"  # the name of every generated kernel in a store
SHIPPED = Path(__file__).with_name("schedules.json")


def stored_choice(loops: Loops, chip: Chip) -> Sequence[int] | None:
    """Returns a kernel's schedule from the user's store, or else from the one that is shipped."""
    found = tuned(KERNEL, shape_of(loops, chip), chip, stores=[SHIPPED])
    choice = found.get("schedule") if found else None
    return tuple(choice) if isinstance(choice, tuple | list) else None


def shape_of(loops: Loops, chip: Chip) -> Schedule:
    """Returns a kernel's key in a store. Blocks suit one count of cores, so no other borrows it."""
    return {"fingerprint": fingerprint(loops), "groups": chip.groups}


def fingerprint(loops: Loops) -> str:
    """Digests a kernel's operations, types and sizes. Names, lines and constants are left out."""
    nest = loops.nest
    numbers = {term: number for number, term in enumerate(nest.terms)}

    def axes(own: Iterable[LoopAxis]) -> list[int]:
        return [loops.axes.index(axis) for axis in own]

    def place(access: TensorAccess) -> object:
        index = [(x.offset, [(*axes([axis]), n) for axis, n in x.strides]) for x in access.index]
        return access.dtype.name, access.shape, index

    def detail(term: Term) -> object:
        if isinstance(term, LoadTerm):
            return place(term.access)
        if isinstance(term, MapTerm):
            return term.function.name
        return term.reducer if isinstance(term, FoldTerm) else None

    parts: list[object] = [[x.size for x in loops.axes], axes(loops.tiled), axes(nest.parallel)]
    for term in nest.terms:
        parts += type(term).__name__, term.dtype.name, axes(term.axes), axes(term.bound)
        parts += detail(term), [numbers[x] for x in term.operands]
    parts += ((place(x.access), numbers[x.value]) for x in nest.all_stores)
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
