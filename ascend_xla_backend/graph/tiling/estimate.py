"""Estimates a kernel's cycles under many tilings at once, as arithmetic on arrays.

The estimate only ranks tilings, and is not the timing model. Its costs are `chip.estimates`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import AffineIndex, LoopAxis, axes_of
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    ConstantTerm,
    DotTerm,
    FoldTerm,
    LoadTerm,
    LookupTerm,
    MapTerm,
    ReduceTerm,
    TensorAccess,
    Term,
    Update,
)
from ascend_xla_backend.graph.tiling.loops import Loops

MAX_INSTRUCTIONS = 500  # roughly, beyond which compiling is slow

_LANES = 64  # float32 elements in one repeat of the vector unit
_REDUCED_ROWS = 32  # that the kernel compiler holds at once, when it reduces along rows
_TABLE_PIECE = 8192  # entries that one instruction looks up in
MAX_ROWS = 8  # that a block moves by their addresses, beyond which compiling is slow
_CARRY_COPIES = 4  # the carry itself, and what an iteration makes of it
# The instructions that the kernel compiler expands a function into, where that is more than one.
_EXPANSIONS = {
    "tanh": 16,
    "erf": 16,
    "erfc": 16,
    "pow": 16,
    "log1p": 16,
    "expm1": 16,
    "logistic": 4,
    "threefry2x32": 64,
}

PerTiling = np.ndarray | float  # an entry for each candidate, or one number for them all


class _Work(NamedTuple):
    """The cost of computing one block, once."""

    cycles: PerTiling
    instructions: PerTiling


class _Tiles(NamedTuple):
    """A block as the kernel compiler holds it: `number` matrices of `rows` by `columns`."""

    number: PerTiling
    rows: PerTiling
    columns: PerTiling

    @property
    def instructions(self) -> PerTiling:
        """The pieces that it is split into, each of which takes an instruction."""
        least = np.ceil(self.rows / 128) * np.ceil(self.columns / 2048)
        return self.number * np.maximum(least, np.ceil(self.rows * self.columns / 8192))


def estimate(loops: Loops, sizes: Mapping[LoopAxis, PerTiling], chip: Chip) -> PerTiling:
    """Returns the cycles of the core that takes the most steps, with `sizes` as block sizes."""
    return _Estimator(loops, sizes, chip).total()


@dataclass(frozen=True)
class _Estimator:
    loops: Loops
    sizes: Mapping[LoopAxis, PerTiling]
    chip: Chip

    def total(self) -> PerTiling:
        loops = self.loops
        costs = self.chip.estimates
        cube: PerTiling = 0.0
        on_vector: list[tuple[_Work, PerTiling]] = []  # each with how often a step does it
        for dot in loops.nest.terms_of(DotTerm):
            work = self._matmul(dot)
            times = self._repeats(dot.axes + dot.bound, dot)
            cube = cube + work.cycles * times
            on_vector.append((_Work(costs.tiling_round_trip_cycles, work.instructions), times))
        for term in loops.on_vector_cores:
            if not isinstance(term, ConstantTerm):
                cycles, instructions = self._on_vector_core(term)
                overhead = costs.tiling_iteration_cycles if term.bound else 0
                times = self._repeats(term.axes + term.bound, term)
                on_vector.append((_Work(cycles + overhead, instructions), times))
        vector: PerTiling = 0.0
        if loops.on_vector_cores:
            for store in loops.nest.stores:
                rows = store.rows if isinstance(store, Update) else ()
                on_vector.append((self._transfer(store.access, rows), self._repeats(store.axes)))
            vector = costs.tiling_iteration_cycles
            for work, times in on_vector:
                vector = vector + work.cycles * times

        steps = _product(self._trip_count(axis) for axis in loops.nest.parallel)
        vector = vector * self._spill_factor() * np.ceil(steps / (2 * self.chip.groups))
        cube = cube * np.ceil(steps / self.chip.groups)
        overlapped = np.maximum(cube, vector) + 0.5 * np.minimum(cube, vector)

        groups = np.ceil(steps / (1 if loops.nest.terms_of(DotTerm) else 2))
        speeds = self.chip.speeds
        launch_us = speeds.launch_group_us * np.minimum(groups, speeds.launch_groups)
        overlapped = overlapped + launch_us * self.chip.clock_mhz

        copies = self._code_copies()
        code = copies * sum(work.instructions for work, _ in on_vector) / MAX_INSTRUCTIONS
        for rows in loops.nest.rows:
            overlapped = overlapped * np.maximum(1, self._elements(rows) / MAX_ROWS) ** 2
        return overlapped * np.maximum(1, code) * copies**0.1

    def _trip_count(self, axis: LoopAxis) -> PerTiling:
        return np.ceil(axis.size / self.sizes[axis])

    def _repeats(self, axes: Sequence[LoopAxis], term: Term | None = None) -> PerTiling:
        """Returns how often one step computes a block. An untiled axis needs only one pass."""
        factors = []
        for axis in axes:
            if axis not in self.loops.nest.parallel:
                trips = self._trip_count(axis)
                passes = max(len(self._passes[term][axis]), 1) if term else 1
                factors.append(np.where(trips > 1, trips * passes, 1))
        return _product(factors)

    @cached_property
    def _passes(self) -> dict[Term, dict[LoopAxis, set[Term | None]]]:
        """The loops in which each term is computed, along each of its axes.

        A loop is named by the reduction that runs it, or by None if the stores do.
        """
        found: dict[Term, dict[LoopAxis, set[Term | None]]] = defaultdict(lambda: defaultdict(set))
        for store in self.loops.nest.all_stores:
            for axis in store.value.axes:
                found[store.value][axis].add(None)
        for term in reversed(self.loops.nest.terms):
            owner = self.loops.online_sums.get(term, term) if isinstance(term, FoldTerm) else term
            for operand in term.operands:
                for axis in operand.axes:
                    found[operand][axis] |= {owner} if axis in term.bound else found[term][axis]
        return found

    def _code_copies(self) -> PerTiling:
        """Returns how many times the body is emitted: again for each tail and each edge."""
        loops = self.loops
        irregular = (axis for axis in loops.tiled if axis not in loops.regular)
        return _product(1 + (x.size % self.sizes[x] > 0) + bool(loops.edges(x)) for x in irregular)

    def _spill_factor(self) -> PerTiling:
        """Returns the slowdown if reduced rows or a scan's carries overflow the Unified Buffer."""
        nest = self.loops.nest
        capacity = self.chip.capacity("UB")
        held: PerTiling = 1.0
        for term in (*nest.terms_of(ReduceTerm), *nest.terms_of(AlongTerm)):
            axes = self.loops.ordered(term.axes + term.bound)
            _, rows, columns = self._tiles(axes)
            if axes[-1] in term.bound:
                rows = np.minimum(rows, _REDUCED_ROWS)
            held = np.maximum(held, 4 * rows * columns)
        updates = nest.recurrence.updates if nest.recurrence else ()
        carried = sum(4 * self._elements(axes_of(store.access.index)) for store in updates)
        factor = 1 + 0.3 * np.maximum(0, np.log2(2.5 * held / capacity))
        return factor * np.where(_CARRY_COPIES * carried > capacity, 2, 1)

    def _elements(self, axes: Sequence[LoopAxis]) -> PerTiling:
        return _product(self.sizes[axis] for axis in axes)

    def _tiles(self, axes: Sequence[LoopAxis]) -> _Tiles:
        number: PerTiling = 1.0
        rows = columns = number
        for axis in reversed(axes):
            size = self.sizes[axis]
            number = np.where(rows > 1, number * size, number)
            rows = np.where((columns > 1) & (rows == 1), size, rows)
            columns = np.where(columns == 1, size, columns)
        return _Tiles(number, rows, columns)

    def _transfer(self, access: TensorAccess, rows: Sequence[LoopAxis] = ()) -> _Work:
        """Costs a load or a store, which is repeated for each point of `rows`."""
        costs = self.chip.estimates
        axes = [axis for axis in axes_of(access.index) if axis not in rows]
        tiles = self._tiles(axes)
        inner = [x for x, size in zip(access.index, access.shape, strict=True) if size > 1][-1:]
        is_contiguous = any(stride == 1 for x in inner for y, stride in x.strides if y in axes)
        run = self.sizes[axes[-1]] if is_contiguous else 1.0
        run_bytes = np.maximum(run * access.node.dtype.itemsize, costs.tiling_short_row_bytes)
        moved = tiles.number * tiles.rows * tiles.columns / run * run_bytes
        instructions = np.where(run > 1, tiles.instructions, 2 * tiles.number * tiles.rows)
        start_up = instructions * costs.tiling_transfer_cycles
        cycles = start_up + moved / costs.tiling_vector_load_rate
        return _Work(cycles * self._elements(rows), instructions * self._elements(rows))

    def _on_vector_core(self, term: Term) -> _Work:
        if isinstance(term, LoadTerm):
            return self._transfer(term.access, term.access.rows)
        if isinstance(term, DotTerm):  # its result comes through the workspace
            axes = self.loops.ordered(term.axes)
            shape = tuple(axis.size for axis in axes)
            return self._transfer(TensorAccess(term.node, shape, tuple(map(AffineIndex.of, axes))))
        if isinstance(term, MapTerm):
            expansion = _EXPANSIONS.get(term.function.name, 1)
        elif isinstance(term, AlongTerm):
            expansion = 3 * term.bound[0].size.bit_length()
        elif isinstance(term, LookupTerm):
            expansion = 8 * (1 + prod(axis.size for axis in term.bound) // _TABLE_PIECE)
        else:
            expansion = 3
        bound = () if isinstance(term, LookupTerm) else term.bound
        tiles = self._tiles(self.loops.ordered(term.axes + bound))
        instructions = tiles.instructions * expansion
        repeats = tiles.number * tiles.rows * (np.ceil(tiles.columns / _LANES) + 0.5)
        start_up = instructions * self.chip.estimates.tiling_start_up_cycles
        return _Work(start_up + 1.5 * expansion * repeats, instructions)

    def _matmul(self, term: DotTerm) -> _Work:
        """Costs a matmul. The cube loads both factors again for each tile of up to 128 by 256."""

        def side(axes: set[LoopAxis]) -> PerTiling:
            return self.sizes[self.loops.ordered(tuple(axes))[-1]] if axes else 1.0

        costs = self.chip.estimates
        left, right = term.operands
        m = side(set(left.axes) - set(right.axes))
        n = side(set(right.axes) - set(left.axes))
        k = side(set(term.bound))
        matmuls = self._elements(term.axes + term.bound) / (m * n * k)
        m, n, k = (np.ceil(size / 16) * 16 for size in (m, n, k))
        width = left.dtype.itemsize
        row_bytes = np.maximum(k * width, costs.tiling_short_row_bytes)
        loaded = (m * np.ceil(n / 256) + n * np.ceil(m / 128)) * row_bytes
        arithmetic = m * n * k * width**2 / 16384  # one product of 16-bit fractals a cycle
        cycles = np.maximum(arithmetic, loaded / costs.tiling_cube_load_rate) + m * n / 16
        return _Work(matmuls * (cycles + costs.tiling_iteration_cycles), matmuls * 8)


def _product(values: Iterable[PerTiling]) -> PerTiling:
    return prod(values, start=1.0)
