"""The rungs, from the simplest up. Each adds one thing to those that it needs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.selftest import compiled, instructions
from ascend_xla_backend.selftest.cases import Case


@dataclass(frozen=True)
class Rung:
    """One test of a card.

    Attributes:
        tries: What it adds, and so what its failure points at.
        needs: The rungs after whose failure it would say nothing new.
    """

    name: str
    tries: str
    make_case: Callable[[Chip], Case] | None
    needs: tuple[str, ...] = ("copy",)
    devices: int = 1
    uses_graphs: bool = False


CARD = Rung("card", "opening the card, and copying to it and back", None, needs=())
COPY = Rung("copy", "CANN's compiler, a launch, a load and a store", instructions.copy, ("card",))
_MIXED = ("cube", "arithmetic", "conversions", "pipeline")
_WHOLE = ("groups", "reductions", "broadcasts", "float32_cube")
LADDER = (
    CARD,
    COPY,
    Rung("arithmetic", "float32 arithmetic on a vector core", instructions.arithmetic),
    Rung("masks", "comparisons, and selection by a mask", instructions.masks),
    Rung("integers", "int32 arithmetic, bitwise operations and shifts", instructions.integers),
    Rung("conversions", "conversions, which must round and saturate", instructions.conversions),
    Rung("reductions", "sums and maxima of rows and columns", instructions.reductions),
    Rung("broadcasts", "broadcasts and a transpose", instructions.broadcasts),
    Rung("pipeline", "flags between pipes, a loop and an edge", compiled.pipeline, ("arithmetic",)),
    Rung(
        "scalars",
        "addresses that are read from memory and from a tile",
        compiled.scalars,
        ("pipeline", "conversions"),
    ),
    Rung("cube", "products on the cube core alone", instructions.cube),
    Rung("float32_cube", "the padding of K in float32", instructions.float32_cube, ("cube",)),
    Rung("flags", "signals between the cube and the vector cores", compiled.flags, _MIXED),
    Rung("groups", "every core group at once", compiled.groups, ("flags",)),
    Rung("scaled_store", "the layout of the Fixpipe's scale", instructions.scaled_store, ("cube",)),
    Rung("int4", "packing and unpacking 4-bit integers", instructions.int4, ("conversions",)),
    Rung("sort", "sorting and merging, and the order of ties", instructions.sort),
    Rung("gather", "gathers and a scatter", instructions.gather),
    Rung("atomic_add", "a store that adds", instructions.atomic_add),
    Rung("prefetch", "a prefetch into L2", instructions.prefetch),
    Rung("function", "several launches that share temporaries", compiled.function, _WHOLE),
    Rung("conditions", "a loop between launches", compiled.conditions, ("function",)),
    Rung("graph", "capturing and replaying a graph", compiled.function, ("function",), 1, True),
    Rung("collectives", "HCCL's collectives", compiled.collectives, ("pipeline",), compiled.RANKS),
)
RUNGS = {rung.name: rung for rung in LADDER}


def choose(names: Collection[str], skipped: Collection[str] = ()) -> list[Rung]:
    """Returns the named rungs in the ladder's order, or else all. The first is always there."""
    if unknown := {*names, *skipped} - RUNGS.keys():
        raise AscendError(
            f"There is no rung {min(unknown)!r:.40}.", fix=f"Choose from {', '.join(RUNGS)}."
        )
    chosen = {CARD.name} | ({*(names or RUNGS)} - {*skipped})
    return [rung for rung in LADDER if rung.name in chosen]


def all_needs(rung: Rung) -> set[str]:
    """Returns the names of the rungs that it needs, and of those that they need."""
    return {*rung.needs}.union(*(all_needs(RUNGS[name]) for name in rung.needs))
