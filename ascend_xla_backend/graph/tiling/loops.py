"""Analyses a nest's loop axes: their order in a block, which can be tiled, and their blocks."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod

from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.builder import NARROW
from ascend_xla_backend.graph.ir.masks import Mask
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    ChooseTerm,
    DotTerm,
    FoldTerm,
    LoadTerm,
    LookupTerm,
    LoopNest,
    ReduceTerm,
    Term,
    distinct,
    softmax_maximum,
    topological_order,
)
from ascend_xla_backend.program.dtypes import ceil_div, round_up


@dataclass(frozen=True)
class BlockRun:
    """`count` blocks of `size`, from `start`, that can share their code."""

    start: int
    size: int
    count: int


@dataclass(frozen=True)
class Loops:
    """What tiling and code generation need to know about a nest's axes."""

    nest: LoopNest

    @cached_property
    def axes(self) -> tuple[LoopAxis, ...]:
        """Every axis. The last are those along which most of the data is adjacent in memory."""
        nest = self.nest
        accesses = [x.access for x in nest.all_stores] + [x.access for x in nest.terms_of(LoadTerm)]
        last: Counter[LoopAxis] = Counter()  # the elements of the accesses that have each axis last
        second: Counter[LoopAxis] = Counter()
        for own in (axes_of(access.index) for access in accesses):
            for weights, axis in zip((last, second), reversed(own), strict=False):
                weights[axis] += prod(x.size for x in own)
        axes = distinct(
            *(axes_of(x.index) for x in accesses), *(x.axes + x.bound for x in nest.terms)
        )
        axes = distinct(axes, *(update.axes for update in nest.updates))
        axes = distinct(axes, [nest.recurrence.time] if nest.recurrence else [])
        return tuple(sorted(axes, key=lambda x: (last[x], x not in nest.parallel, second[x])))

    @cached_property
    def tiled(self) -> tuple[LoopAxis, ...]:
        """The axes that a schedule gives a block size: the parallel ones, and any that can loop."""
        nest = self.nest
        if nest.recurrence:
            return tuple(axis for axis in self.axes if axis in nest.parallel)
        whole = {a for x in nest.terms_of(AlongTerm) for a in (*x.bound, x.result_axis)}
        whole.update(axis for term in nest.terms_of(LookupTerm) for axis in term.bound)
        looped = {axis for store in nest.stores for axis in store.axes}
        for term in nest.terms:  # the compiler cuts up the depth of a matmul of stored arrays
            looped.update(self.ordered(term.bound)[: -1 if _is_direct(term) else None])
        return tuple(axis for axis in self.axes if axis in looped - whole)

    @cached_property
    def regular(self) -> set[LoopAxis]:
        """The parallel axes along which all steps run the same code on contiguous blocks."""
        indices = (x for load in self.nest.terms_of(LoadTerm) for x in load.access.index)
        strided = {axis for x in indices for axis, stride in x.strides if stride > 1}
        # Nothing would stop a block that is found by its address from passing the array's end.
        addressed = {axis for update in self.nest.updates for axis in update.axes}
        for access in (load.access for load in self.nest.terms_of(LoadTerm)):
            addressed.update(access.rows, axes_of(access.index[d] for d, _ in access.starts))
        return {axis for axis in self.nest.parallel if not self.edges(axis)} - strided - addressed

    @cached_property
    def online_sums(self) -> dict[FoldTerm, ReduceTerm]:
        """Each sum of exp(x - max(x)), with its maximum. One loop can find both."""
        found = {}
        for term in self.nest.terms_of(FoldTerm):
            if term.reducer != "sum" or any(map(self.edges, term.axes)):
                continue
            for weights in term.operands:
                others = topological_order(x for x in term.operands if x is not weights)
                maximum = softmax_maximum(weights, term.bound)
                if (
                    maximum
                    and maximum not in others
                    and len(set(term.operands)) == len(term.operands)
                ):
                    found[term] = maximum
        return found

    @cached_property
    def uneven(self) -> tuple[LoopAxis, LoopAxis] | None:
        """A parallel axis along which steps skip more or less of a reduced one, and that one."""
        for fold in self.nest.terms_of(FoldTerm):
            for axis in fold.bound:
                steering = Mask.of(fold, axis, fold in self.online_sums.values()).steering
                if found := self.ordered(tuple(steering.intersection(self.nest.parallel))):
                    return found[-1], axis
        return None

    @cached_property
    def on_vector_cores(self) -> list[Term]:
        """The terms that the vector cores compute.

        The cube loads its own factors, and can narrow and store its results.
        """
        nest = self.nest
        values = [store.value for store in nest.all_stores]
        values = [x.operands[0] if x.is_map("convert") and x.dtype in NARROW else x for x in values]
        if not (nest.recurrence or nest.updates) and all(map(_is_direct, values)):
            return []
        used = {x for term in nest.terms if not isinstance(term, DotTerm) for x in term.operands}
        return [x for x in nest.terms if not isinstance(x, LoadTerm) or x in used or x in values]

    def ordered(self, axes: tuple[LoopAxis, ...]) -> tuple[LoopAxis, ...]:
        """Sorts some axes into the order that they have in a block."""
        return tuple(axis for axis in self.axes if axis in axes)

    def edges(self, axis: LoopAxis) -> set[int]:
        """Returns the positions at which a concatenation passes from one part to the next."""
        ends = set()
        for term in self.nest.terms_of(ChooseTerm):
            if term.axis == axis:
                ends |= {end for part in term.ranges for end in (part.start, part.stop)}
        return ends - {0, axis.size}

    def runs(self, axis: LoopAxis, size: int) -> list[BlockRun]:
        """Splits an axis into runs of blocks of `size`.

        A short last block is a run by itself, as is a block that an edge passes through.
        """
        marks = {0, axis.size}
        for edge in (*self.edges(axis), axis.size):
            marks |= {edge // size * size, min(round_up(edge, size), axis.size)}
        spans = pairwise(sorted(marks))
        return [
            BlockRun(low, min(size, high - low), ceil_div(high - low, size)) for low, high in spans
        ]


def _is_direct(term: Term) -> bool:
    """Whether a term is a matmul of two stored arrays, which needs no vector core."""
    return isinstance(term, DotTerm) and all(isinstance(x, LoadTerm) for x in term.operands)
