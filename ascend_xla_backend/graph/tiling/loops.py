"""A kernel's axes: their order in a block, which may be cut, and the runs of blocks along them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod

from ascend_xla_backend.graph.ir.affine import Axis, axes_of
from ascend_xla_backend.graph.ir.builder import NARROW
from ascend_xla_backend.graph.ir.terms import Nest, Term, below, distinct, peak_of


@dataclass(frozen=True)
class Run:
    """`count` blocks of `size`, from `start`, that can share their code."""

    start: int
    size: int
    count: int


@dataclass(frozen=True)
class Loops:
    nest: Nest

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The last are those along which most of the data is adjacent in memory."""
        nest = self.nest
        accesses = [x.access for x in nest.all_stores] + [x.attribute for x in nest.of_kind("load")]
        last, second = Counter[Axis](), Counter[Axis]()
        for own in (axes_of(access.index) for access in accesses):
            for weights, axis in zip((last, second), reversed(own), strict=False):
                weights[axis] += prod(x.size for x in own)
        axes = distinct(
            *(axes_of(x.index) for x in accesses), *(x.axes + x.bound for x in nest.terms)
        )
        axes = distinct(axes, [nest.recurrence.time] if nest.recurrence else [])
        return tuple(sorted(axes, key=lambda x: (last[x], x not in nest.parallel, second[x])))

    @cached_property
    def tiled(self) -> tuple[Axis, ...]:
        """Those that a schedule gives a block size: the parallel ones, and any that can loop."""
        nest = self.nest
        if nest.recurrence:
            return tuple(axis for axis in self.axes if axis in nest.parallel)
        whole = {a for x in nest.of_kind("along") for a in (*x.bound, x.attribute[1])}
        looped = {axis for store in nest.stores for axis in axes_of(store.access.index)}
        for term in nest.terms:  # the compiler cuts up the depth of a matmul of stored arrays
            looped.update(self.ordered(term.bound)[: -1 if _is_direct(term) else None])
        return tuple(axis for axis in self.axes if axis in looped - whole)

    @cached_property
    def regular(self) -> set[Axis]:
        """Parallel axes along which all steps run the same code on blocks of adjacent elements."""
        indices = (x for load in self.nest.of_kind("load") for x in load.attribute.index)
        strided = {axis for x in indices for axis, stride in x.strides if stride > 1}
        return {axis for axis in self.nest.parallel if not self.edges(axis)} - strided

    @cached_property
    def followers(self) -> dict[Term, Term]:
        """Sums of exp(x - peak), each with its peak. They can run in the loop that finds it."""
        found = {}
        for term in self.nest.of_kind("reduce", "dot"):
            if (term.kind == "reduce" and term.name != "sum") or any(map(self.edges, term.axes)):
                continue
            for weights in term.operands:
                others = below(x for x in term.operands if x is not weights)
                peak = peak_of(weights, term.bound)
                if peak and peak not in others and len(set(term.operands)) == len(term.operands):
                    found[term] = peak
        return found

    @cached_property
    def on_vector_cores(self) -> list[Term]:
        """The cube loads its own factors, and can narrow and store its results."""
        nest = self.nest
        values = [store.value for store in nest.all_stores]
        values = [x.operands[0] if x.is_map("convert") and x.dtype in NARROW else x for x in values]
        if not nest.recurrence and all(map(_is_direct, values)):
            return []
        used = {x for term in nest.terms if term.kind != "dot" for x in term.operands}
        return [x for x in nest.terms if x.kind != "load" or x in used or x in values]

    def ordered(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis in axes)

    def edges(self, axis: Axis) -> set[int]:
        """Where a concatenation passes from one part to the next."""
        choices = (term.attribute for term in self.nest.of_kind("choose"))
        ends = (
            n for own, parts in choices if own == axis for x in parts for n in (x.start, x.stop)
        )
        return set(ends) - {0, axis.size}

    def runs(self, axis: Axis, size: int) -> list[Run]:
        """A short last block is a run by itself, as is one that an edge passes through."""
        marks = {0, axis.size}
        for edge in (*self.edges(axis), axis.size):
            marks |= {edge // size * size, min(-(-edge // size) * size, axis.size)}
        spans = pairwise(sorted(marks))
        return [Run(low, min(size, high - low), -(-(high - low) // size)) for low, high in spans]


def _is_direct(term: Term) -> bool:
    return term.kind == "dot" and all(x.kind == "load" for x in term.operands)
