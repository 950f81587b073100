"""Estimates what a matmul asks of the cubes and of memory, under many tilings at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.terms import DotTerm, LoadTerm, Term
from ascend_xla_backend.graph.tiling.tilings import PerTiling, Tilings, product
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import (
    MAX_SIDE,
    FactorLayout,
    GemmShape,
    GemmTiling,
    ProductShape,
)
from ascend_xla_backend.program.program import FRACTAL_BYTES

_L2_FILL = 0.8  # the share of L2 that data can take and still be there when it is read again
_WASTE_COST = 1.6  # of the unwanted part of a line, in wanted bytes: fitted to the timing model
_TYPES = {1: "i8", 2: "bf16", 4: "f32"}  # a gemm's tiling goes by the width alone


class CubeWork(NamedTuple):
    """One step's matmuls.

    Attributes:
        computing, loading: The cycles of the cube's arithmetic and stores, and of its loads.
        filling: The part of `loading` that nothing overlaps.
        l2_bytes: What its loads cost L2, with the price of sharing lines.
        hbm_bytes: Its part of what the kernel fetches from HBM.
    """

    computing: PerTiling
    loading: PerTiling
    filling: PerTiling
    l2_bytes: PerTiling
    hbm_bytes: PerTiling
    matmuls: PerTiling


class _Gemm(NamedTuple):
    """One gemm, as the kernel compiler will tile it. Each pair is for the left and right factor."""

    computing: PerTiling
    filling_share: PerTiling
    loaded: Sequence[PerTiling]
    lines: Sequence[PerTiling]
    uses: Sequence[PerTiling]  # the tiles that each part of it serves


@dataclass(frozen=True)
class CubeEstimator:
    """Costs a matmul that each step repeats `times` times.

    With `is_exact` it asks the kernel compiler how it would tile each block, which is slow.
    """

    tilings: Tilings
    term: DotTerm
    times: PerTiling
    is_exact: bool

    def work(self) -> CubeWork:
        speeds = self.tilings.chip.speeds
        rows, columns, depth = self._sides
        elements = self.tilings.elements(self.term.axes + self.term.bound)
        matmuls = elements / (rows * columns * depth)
        count = matmuls * self.times
        gemm = self._compiled() if self.is_exact else self._rough()
        loaded: PerTiling = 0.0
        l2_bytes: PerTiling = 0.0
        hbm_bytes: PerTiling = 0.0
        bunched: PerTiling = 0.0  # misses that all fall in the first of several tiles
        for side, factor in enumerate(self._factors):
            own = gemm.loaded[side] * count
            loaded = loaded + own
            sharing = 1 + speeds.l2_sharing_cost * np.log2(self._readers(factor, gemm, count))
            wasted = gemm.lines[side] * count - own
            l2_bytes = l2_bytes + (own + _WASTE_COST * wasted) * sharing
            if isinstance(factor, LoadTerm):
                missed = np.minimum(own, self._fetched(side) / self.tilings.steps)
                hbm_bytes = hbm_bytes + missed
                bunched = bunched + missed * (1 - 1 / gemm.uses[side])
        loading = (loaded - hbm_bytes) / speeds.l2_read_rate + hbm_bytes / speeds.hbm_core_rate
        loading = np.maximum(loading, l2_bytes / (2 * speeds.l2_group_rate))  # if rows are short
        filling = loading * gemm.filling_share + bunched / speeds.hbm_core_rate
        return CubeWork(gemm.computing * count, loading, filling, l2_bytes, hbm_bytes, matmuls)

    @cached_property
    def _factors(self) -> list[Term]:
        """The factor with the result's last axis goes on the right."""
        order = self.tilings.loops.axes
        return sorted(
            self.term.operands, key=lambda x: max(map(order.index, self._own(x)), default=-1)
        )

    def _own(self, factor: Term) -> tuple[LoopAxis, ...]:
        """Returns the axes along which only this factor varies."""
        shared = set.intersection(*(set(x.axes) for x in self.term.operands))
        return self.tilings.loops.ordered(tuple(set(factor.axes) - shared))

    @cached_property
    def _sides(self) -> list[PerTiling]:
        """The rows, columns and depth of one gemm."""
        groups = [*map(self._own, self._factors), self.tilings.loops.ordered(self.term.bound)]
        return [self.tilings.sizes[axes[-1]] if axes else 1.0 for axes in groups]

    @property
    def _width(self) -> int:
        return self.term.operands[0].dtype.itemsize

    @property
    def _result_width(self) -> int:
        """The cube narrows a result that it stores itself."""
        loops = self.tilings.loops
        return 4 if loops.on_vector_cores else loops.nest.stores[0].access.dtype.itemsize

    def _rough(self) -> _Gemm:
        """Assumes the best tile, and that the smaller factor stays in L1 if it fits."""
        chip = self.tilings.chip
        rows, columns, depth = (np.ceil(size / 16) * 16 for size in self._sides)
        depth_bytes = depth * self._width
        multiplying = rows * columns * depth_bytes * (1 + (self._width == 4)) / (16 * FRACTAL_BYTES)
        storing = rows * columns * self._result_width / chip.speeds.l0c_store_rate
        is_tall = rows > columns
        down = np.ceil(rows / (MAX_SIDE * (1 + is_tall)))
        across = np.ceil(columns / (MAX_SIDE * (2 - is_tall)))
        loaded = [rows * depth_bytes * across, columns * depth_bytes * down]
        return _Gemm(multiplying + storing, 0.1, loaded, loaded, [across, down])

    def _compiled(self) -> _Gemm:
        chip = self.tilings.chip
        found = []
        for rows, columns, depth in np.broadcast(*self._sides):
            layouts = [
                self._layout(x, int(own), int(depth))
                for x, own in zip(self._factors, (rows, columns), strict=True)
            ]
            only = ProductShape(int(depth), _TYPES[self._width], tuple(layouts))
            shape = GemmShape((int(rows), int(columns)), _TYPES[self._result_width], (only,))
            tiling = GemmTiling.of(shape, chip, chip.capacity("L1"))
            traffic = np.ravel(tiling.traffic)
            found.append([tiling.computing, tiling.filling_share, *tiling.counts, *traffic])
        computing, filling_share, down, across, *totals = np.transpose(found)
        return _Gemm(computing, filling_share, totals[::2], totals[1::2], [across, down])

    def _layout(self, factor: Term, own: int, depth: int) -> FactorLayout:
        """Returns how a block of a factor lies in its array, or else in the workspace."""
        is_stored = isinstance(factor, LoadTerm)
        axes = (
            axes_of(factor.access.index)
            if isinstance(factor, LoadTerm)
            else self.tilings.loops.ordered(factor.axes)
        )
        runs_deep = not axes or axes[-1] in self.term.bound
        length = depth if runs_deep else own
        stride = axes[-1].size if is_stored and axes else length
        return FactorLayout(runs_deep, stride, gcd(stride, length))

    def _distinct_blocks(self, factor: Term, steps: PerTiling) -> PerTiling:
        """Returns how many blocks of a factor so many consecutive steps read."""
        tilings = self.tilings
        blocks: PerTiling = 1.0
        for axis in reversed(tilings.loops.ordered(tilings.loops.nest.parallel)):
            if axis in factor.axes:
                blocks = blocks * np.clip(steps, 1, tilings.trip_count(axis))
            steps = steps / tilings.trip_count(axis)
        return blocks

    def _readers(self, factor: Term, gemm: _Gemm, count: PerTiling) -> PerTiling:
        """Returns how many cubes read one line of a factor, in the time that L2 remembers them."""
        if not isinstance(factor, LoadTerm):
            return 1.0
        chip = self.tilings.chip
        waves = np.maximum(1, chip.speeds.l2_sharing_cycles / (2 * gemm.computing * count))
        steps = np.minimum(self.tilings.steps, chip.groups * waves)
        return np.clip(steps / self._distinct_blocks(factor, steps), 1, chip.groups)

    def _fetched(self, side: int) -> PerTiling:
        """Returns the bytes of a factor that all steps fetch: each again, if L2 has dropped it."""
        tilings = self.tilings
        chip = tilings.chip
        capacity = _L2_FILL * chip.l2_mib * 2**20
        factor = self._factors[side]
        whole = product(axis.size for axis in factor.axes) * self._width
        if side == 0:  # a strip of it is used at once for a whole row of tiles
            return whole
        # The right is read again by each wave of steps that comes back to it, and by each strip.
        blocks = self._distinct_blocks(factor, tilings.steps)
        waves = np.ceil(tilings.steps / np.maximum(blocks, chip.groups))
        at_once = self._distinct_blocks(factor, np.minimum(tilings.steps, chip.groups))
        strips = np.ceil(self._sides[0] / MAX_SIDE)
        left = product(axis.size for axis in self._factors[0].axes) * self._width
        result = product(axis.size for axis in self.term.axes) * self._width
        passing = (left + result) / waves
        is_kept = whole + passing < capacity
        is_kept_by_wave = whole * at_once / blocks + passing / strips < capacity
        return whole * np.where(is_kept_by_wave, np.where(is_kept, 1, waves), waves * strips)
