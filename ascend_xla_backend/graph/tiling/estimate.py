"""Estimates a kernel's cycles under many tilings at once, as arithmetic on arrays.

The estimate only ranks tilings, and is not the timing model. Its costs are `chip.estimates`.
"""

from collections import defaultdict
from collections.abc import Sequence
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
    Store,
    TensorAccess,
    Term,
    Update,
)
from ascend_xla_backend.graph.tiling.cube import CubeEstimator, CubeWork
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.graph.tiling.tilings import PerTiling, Tilings, product
from ascend_xla_backend.program.code_size import code_bytes

MAX_INSTRUCTIONS = 500  # roughly, beyond which compiling is slow

_LANES = 64  # float32 elements in one repeat of the vector unit
_REDUCED_ROWS = 32  # that the kernel compiler holds at once, when it reduces along rows
_TABLE_PIECE = 8192  # entries that one instruction looks up in
MAX_ROWS = 8  # that a block moves by their addresses, beyond which compiling is slow
_MASKED_COPIES = 3  # of a masked loop's body: for the clear blocks, their remainder and the edge
_CARRY_COPIES = 4  # the carry itself, and what an iteration makes of it
# These five were fitted to the timing model, on 150 kernels at about ten tilings each.
_UNROLLED = 3  # the copies of a loop's body that a core fetches
_EXPOSED = 0.4  # the share of a vector core's less busy pipes that the busiest does not hide
_EXPOSED_IN_LOOPS = 0.8  # the same for the less busy kind of core, in a loop round a matmul
_EXPOSED_IF_JOINED = 0.6  # and where two steps are joined
_SHARPNESS = 6  # the power of the norm that stands for the largest of several times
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


class _VectorWork(NamedTuple):
    """One step on a vector core: the cycles of each pipe, and the instructions in its code."""

    loading: PerTiling
    computing: PerTiling
    storing: PerTiling
    instructions: PerTiling
    fetched: PerTiling  # with the copies that unrolling makes
    pieces: PerTiling  # the loads that follow one another, and so overlap the arithmetic


def estimate(tilings: Tilings, is_exact: bool = True) -> PerTiling:
    """Returns the cycles of a launch. Unless `is_exact`, it guesses the tiles of its matmuls."""
    return _Estimator(tilings, is_exact).total()


@dataclass(frozen=True)
class _Estimator:
    tilings: Tilings
    is_exact: bool

    @property
    def loops(self) -> Loops:
        return self.tilings.loops

    @property
    def chip(self) -> Chip:
        return self.tilings.chip

    def total(self) -> PerTiling:
        chip = self.chip
        speeds = chip.speeds
        steps = self.tilings.steps
        cubes = [
            CubeEstimator(self.tilings, x, self._repeats(x.axes + x.bound, x), self.is_exact).work()
            for x in self.loops.nest.terms_of(DotTerm)
        ]
        vector = self._vector_work()
        if cubes:
            groups = np.minimum(steps, chip.groups)
            working = self._with_matmuls(CubeWork(*map(sum, zip(*cubes, strict=True))), vector)
        else:
            groups = np.ceil(steps / 2)
            working = self._on_vector_cores(vector, np.ceil(steps / (2 * chip.groups)))
        working = working * self._unskipped_share(steps)
        hbm_rate = speeds.hbm_gb_per_s * speeds.hbm_efficiency * 1000 / chip.clock_mhz
        hbm_bytes = self._vector_traffic() + steps * sum(x.hbm_bytes for x in cubes)
        working = _overlapped(working, hbm_bytes / hbm_rate)

        copies = self._code_copies() * (_MASKED_COPIES if self.loops.uneven else 1)
        instructions = copies * (vector.instructions + 8 * sum(x.matmuls for x in cubes))
        fetching = vector.fetched * code_bytes(operations=1) / chip.estimates.kernel_fetch_rate
        launching = speeds.launch_group_us * np.minimum(groups, speeds.launch_groups)
        cycles = working + fetching + (speeds.launch_us + launching) * chip.clock_mhz

        # Long code is slow to compile.
        for rows in self.loops.nest.rows:
            cycles = cycles * np.maximum(1, self._elements(rows) / MAX_ROWS) ** 2
        return cycles * np.maximum(1, instructions / MAX_INSTRUCTIONS) * copies**0.03

    def _on_vector_cores(self, work: _VectorWork, steps: PerTiling) -> PerTiling:
        """Returns the time of some steps on one core, whose pipes overlap from piece to piece."""
        pipes = np.broadcast_arrays(work.loading, work.computing, work.storing)
        longest = np.max(pipes, axis=0)
        exposed = _EXPOSED + (1 - _EXPOSED) / (steps * work.pieces)
        looping = (1 + self._loop_count()) * self.chip.estimates.tiling_iteration_cycles
        each = longest + exposed * (sum(pipes) - longest) + looping
        return steps * each * self._spill_factor()

    def _with_matmuls(self, cube: CubeWork, vector: _VectorWork) -> PerTiling:
        """Returns the time of a group, whose cube serves both of its vector cores."""
        chip = self.chip
        steps = self.tilings.steps
        lanes = np.where(steps > chip.groups, 2, 1) if self.loops.on_vector_cores else 1
        jobs = np.ceil(np.ceil(steps / lanes) / chip.groups)
        sharing = steps / (jobs * lanes) * cube.l2_bytes / (chip.speeds.l2_group_rate * chip.groups)
        each = _overlapped(cube.computing + cube.filling, cube.loading, sharing)
        on_cube = jobs * lanes * (each + chip.estimates.tiling_iteration_cycles)
        if not self.loops.on_vector_cores:
            return on_cube
        dots = self.loops.nest.terms_of(DotTerm)
        trips = sum(self._repeats(x.axes + x.bound, x) for x in dots)
        waiting = jobs * trips * chip.estimates.tiling_round_trip_cycles
        on_vector = self._on_vector_cores(vector, jobs) + waiting
        # The two kinds of core take turns, unless the kernel compiler can join steps or iterations.
        extents = (self._trip_count(axis) for axis in self.loops.nest.parallel)
        can_join = (sum(x % 4 == 0 for x in extents) > 0) & (jobs % 2 == 0)
        exposed = np.where(
            trips > len(dots), _EXPOSED_IN_LOOPS, np.where(can_join, _EXPOSED_IF_JOINED, 1)
        )
        return np.maximum(on_cube, on_vector) + exposed * np.minimum(on_cube, on_vector)

    def _vector_work(self) -> _VectorWork:
        loops = self.loops
        loads: list[tuple[_Work, PerTiling]] = []  # each with how often a step does it
        arithmetic: list[tuple[_Work, PerTiling]] = []
        stores: list[tuple[_Work, PerTiling]] = []
        for term in loops.on_vector_cores:
            if not isinstance(term, ConstantTerm):
                cycles, instructions = self._on_vector_core(term)
                overhead = self.chip.estimates.tiling_transfer_cycles if term.bound else 0
                is_loaded = isinstance(term, LoadTerm | DotTerm)
                times = self._repeats(term.axes + term.bound, term)
                pipe = loads if is_loaded else arithmetic
                pipe.append((_Work(cycles + overhead, instructions), times))
        for store in loops.nest.stores if loops.on_vector_cores else ():
            rows = store.rows if isinstance(store, Update) else ()
            stores.append((self._transfer(store.access, rows), self._repeats(store.axes)))
        pipes = loads, arithmetic, stores
        loading, computing, storing = (sum(x.cycles * n for x, n in pipe) for pipe in pipes)
        instructions = sum(work.instructions for pipe in pipes for work, _ in pipe)
        pieces: PerTiling = 1.0
        for work, times in loads:
            pieces = np.maximum(pieces, work.instructions * times)
        fetched = sum(x.instructions * np.minimum(n, _UNROLLED) for pipe in pipes for x, n in pipe)
        return _VectorWork(loading, computing, storing, instructions, fetched, pieces)

    def _vector_traffic(self) -> float:
        """Returns the bytes of the results, and of what the vector cores load, counted once."""
        loads = (x for x in self.loops.on_vector_cores if isinstance(x, LoadTerm))
        moved: tuple[LoadTerm | Store, ...] = (*loads, *self.loops.nest.stores)
        return sum(prod(a.size for a in x.axes) * x.access.dtype.itemsize for x in moved)

    def _unskipped_share(self, steps: PerTiling) -> PerTiling:
        """Returns the share of its work that the busiest core does under a mask, if causal."""
        if not self.loops.uneven:
            return 1.0
        rows, keys = (self._trip_count(axis) for axis in self.loops.uneven)
        rounds = np.ceil(steps / (2 * self.chip.groups))
        is_paired = (steps % 2 == 0) | (steps <= self.chip.groups)
        share = np.ceil(rounds / 2) / rounds + 1 / rows + 0.5 / keys
        return np.minimum(share, 1) * np.where(is_paired, 1, 2)

    def _trip_count(self, axis: LoopAxis) -> PerTiling:
        return self.tilings.trip_count(axis)

    def _repeats(self, axes: Sequence[LoopAxis], term: Term | None = None) -> PerTiling:
        """Returns how often one step computes a block. An untiled axis needs only one pass."""
        factors = []
        for axis in axes:
            if axis not in self.loops.nest.parallel:
                trips = self._trip_count(axis)
                passes = max(len(self._passes[term][axis]), 1) if term else 1
                factors.append(np.where(trips > 1, trips * passes, 1))
        return product(factors)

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

    def _loop_count(self) -> PerTiling:
        """Returns how many loops a step runs. The pipes drain at the end of each."""
        loops = {(x, owner) for axes in self._passes.values() for x in axes for owner in axes[x]}
        return sum(self._trip_count(x) > 1 for x, _ in loops if x not in self.loops.nest.parallel)

    def _code_copies(self) -> PerTiling:
        """Returns how many times the body is emitted: again for each tail and each edge."""
        loops = self.loops
        irregular = (axis for axis in loops.tiled if axis not in loops.regular)
        return product(
            1 + (x.size % self.tilings.sizes[x] > 0) + bool(loops.edges(x)) for x in irregular
        )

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
        return self.tilings.elements(axes)

    def _tiles(self, axes: Sequence[LoopAxis]) -> _Tiles:
        number: PerTiling = 1.0
        rows = columns = number
        for axis in reversed(axes):
            size = self.tilings.sizes[axis]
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
        run = self.tilings.sizes[axes[-1]] if is_contiguous else 1.0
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


def _overlapped(*times: PerTiling) -> PerTiling:
    """Returns the time of work on several resources. Any that is nearly as busy adds some."""
    return sum(x**_SHARPNESS for x in times) ** (1 / _SHARPNESS)
