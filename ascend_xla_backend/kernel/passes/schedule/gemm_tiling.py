"""Chooses the tiles in which the cube computes a gemm: the cheapest that fit its buffers."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.kernel.ir.operations import Shape
from ascend_xla_backend.program.dtypes import ceil_div, round_up, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES, FRACTAL_BYTES, fractal_side

MAX_SIDE = 128  # of a square tile, two of which fit L0C. One alone may be twice as long
MAX_PANEL = 512
MAX_SINGLE_PANEL = 640  # which spares a factor a second, thin load
LINE_BYTES = 512  # of L2
MAX_UNROLLED = 64  # matmul instructions with no loop round them

LEFT, RIGHT = 0, 1


def resident_bytes(chip: Chip) -> int:
    """The size of the top of L1, which a kernel that forwards results keeps for them."""
    unit = 2 * FRACTAL_BYTES
    return chip.capacity("L1") // 4 // unit * unit


def ring_bytes(chip: Chip) -> int:
    """The rest of L1, through which panels pass. A gemm that gains by it may borrow the top too."""
    return chip.capacity("L1") - resident_bytes(chip)


class FactorLayout(NamedTuple):
    """How a factor lies in memory. Every row starts at a multiple of `alignment` elements."""

    runs_deep: bool  # whether its rows lie along the depth
    stride: int
    alignment: int

    @classmethod
    def of(cls, window: Window, runs_deep: bool) -> "FactorLayout":
        offset = window.offset
        parts = (
            [offset] if isinstance(offset, int) else [offset.constant, *dict(offset.terms).values()]
        )
        return cls(runs_deep, window.stride, gcd(window.stride, *parts))

    def line_bytes(self, length: int, size: int) -> int:
        """Returns the mean bytes of the lines that one row touches, if it is cut to `length`."""
        if length == self.stride:
            return length * size
        return length * size + LINE_BYTES - gcd(length * size, self.alignment * size, LINE_BYTES)


class ProductShape(NamedTuple):
    """One product of a gemm."""

    depth: int
    dtype: str
    layouts: tuple[FactorLayout, ...]  # of the left factor and the right


class GemmShape(NamedTuple):
    """All that a gemm's tiling depends on.

    A result that is forwarded through L1 is one tile. No gemm that makes or uses one has a loop.
    """

    result: Shape
    dtype: str
    products: tuple[ProductShape, ...]
    is_forwarded: bool = False
    may_loop: bool = True

    @classmethod
    def of(cls, gemm: Gemm) -> "GemmShape":
        products = []
        for product in gemm.products:
            left = FactorLayout.of(product.left.window, not product.left.is_transposed)
            right = FactorLayout.of(product.right.window, product.right.is_transposed)
            products.append(ProductShape(product.depth, product.dtype, (left, right)))
        windows = [gemm.result, *(x.window for product in gemm.products for x in product)]
        in_l1 = [window.tensor.role == "resident" for window in windows]
        return cls(gemm.result.shape, gemm.result.dtype, tuple(products), in_l1[0], not any(in_l1))


class FactorTraffic(NamedTuple):
    """The bytes that a gemm loads of its left or right factors, and those of the lines touched."""

    loaded: float
    lines: float


@dataclass(frozen=True)
class GemmTiling:
    """The sizes of a gemm's tiles at each level of the cube's memory.

    Attributes:
        l1_bytes: The part of L1 that holds panels of the factors.
        tile: The part of the result that is in L0C at once.
        kept: The factor that stays in L1 while the other passes: a strip of the left, or all of
            the right.
    """

    gemm: GemmShape
    chip: Chip
    l1_bytes: int
    tile: Shape
    kept: int | None = None

    @staticmethod
    @lru_cache(maxsize=2**14)
    def of(gemm: GemmShape, chip: Chip, l1_bytes: int) -> "GemmTiling":
        """Returns the tiling that is estimated to be fastest."""
        side = MAX_SIDE
        while 2 * side * side * size_of("f32") > chip.capacity("L0C"):
            side //= 2
        unit = fractal_side(gemm.products[0].dtype)
        heights, widths = ([x] if gemm.is_forwarded else _cuts(x, side, unit) for x in gemm.result)
        tilings = (
            GemmTiling(gemm, chip, l1_bytes, (height, width), kept)
            for height in heights
            for width in widths
            for kept in (None, LEFT, RIGHT)
        )
        return min((x for x in tilings if x._fits(2 * side * side)), key=lambda x: x._rank)

    @property
    def counts(self) -> tuple[int, int]:
        """The number of tiles down the result, and across it."""
        rows, columns = self.gemm.result
        return ceil_div(rows, self.tile[0]), ceil_div(columns, self.tile[1])

    @cached_property
    def steps(self) -> int:
        """The matmul instructions for one tile."""
        return sum(ceil_div(x.depth, self.step(x.dtype)) for x in self.gemm.products)

    @property
    def is_looped(self) -> bool:
        """Whether it loops over its tiles. Otherwise it is fully unrolled."""
        down, across = self.counts
        return self.gemm.may_loop and self.steps * down * across > MAX_UNROLLED

    @property
    def is_deep(self) -> bool:
        """Whether each tile loops over its depth too, and so drains the cube's pipes."""
        return self.gemm.may_loop and self.steps > MAX_UNROLLED

    @property
    def is_double_buffered(self) -> bool:
        """Whether one tile is stored while the next is computed."""
        fits_twice = 2 * self._padded_elements * size_of("f32") <= self.chip.capacity("L0C")
        return fits_twice and not self.is_deep

    @property
    def kept_bytes(self) -> int:
        """The part of L1 that the kept factor takes."""
        if self.kept is None:
            return 0
        tiles = self.counts[1] if self.kept == RIGHT else 1
        return tiles * sum(
            round_up(x.depth, BLOCK_BYTES) * self._bytes_per_depth(x.dtype)[self.kept]
            for x in self.gemm.products
        )

    @property
    def passing_bytes(self) -> int:
        """The part of L1 through which the other panels pass.

        A long stream of them gets only two of each: more in flight would run out of flags.
        """
        free = self.l1_bytes - self.kept_bytes
        if self.kept is not None:
            return free
        products = self.gemm.products
        pairs = (
            min(self.panel(x.dtype), round_up(x.depth, BLOCK_BYTES))
            * sum(self._bytes_per_depth(x.dtype))
            for x in products
        )
        is_stream = self._panels > max(2, len(products))
        return min(free, max(2 * max(pairs), 0 if is_stream else ring_bytes(self.chip)))

    @property
    def _panels(self) -> int:
        """The loads of each factor for one tile."""
        return sum(ceil_div(x.depth, self.panel(x.dtype)) for x in self.gemm.products)

    def step(self, dtype: str) -> int:
        """The depth of one matmul instruction, such that L0A and L0B each hold two operands."""
        left_bytes, right_bytes = self._bytes_per_depth(dtype)
        most = min(
            self.chip.capacity("L0A") // 2 // left_bytes,
            self.chip.capacity("L0B") // 2 // right_bytes,
            self._deepest_panel(dtype),
        )
        return max(BLOCK_BYTES, most // BLOCK_BYTES * BLOCK_BYTES)

    def panel(self, dtype: str) -> int:
        """The depth of one load, such that L1 holds two of each factor that passes through it.

        A line of L2 that two loads share is read twice. So it is whole lines if any factor's rows
        start on one, and otherwise as deep as fits.
        """
        step = self.step(dtype)
        deepest = self._deepest_panel(dtype)
        line = LINE_BYTES // size_of(dtype)
        layouts = (x for product in self.gemm.products for x in product.layouts if x.runs_deep)
        if line > deepest or not any(x.alignment % line == 0 for x in layouts):
            return max(step, deepest // step * step)
        # Nothing overlaps the first panel's load, so they are no larger than the ring allows.
        usual = ring_bytes(self.chip) // 2 // sum(self._bytes_per_depth(dtype))
        return max(step, line, min(deepest, usual) // line * line)

    # Estimates, in cycles

    @cached_property
    def _multiplying(self) -> float:
        """The time of the matmuls, or of moving their operands to L0 if that is longer."""
        speeds = self.chip.speeds
        down, across = self.counts
        rows, columns = (round_up(length, 16) for length in self.gemm.result)
        instructions = self.steps * down * across
        depth_bytes = sum(x.depth * size_of(x.dtype) for x in self.gemm.products)
        passes = 2 if self.gemm.products[0].dtype == "f32" else 1
        products = passes * rows * columns * depth_bytes / (16 * FRACTAL_BYTES)
        moving = depth_bytes * (rows * across / speeds.l0a_rate + columns * down / speeds.l0b_rate)
        return max(
            products + instructions * speeds.matmul_cycles,
            moving + instructions * 2 * speeds.extract_cycles,
        )

    @cached_property
    def _storing(self) -> float:
        """The time of the result's stores."""
        speeds = self.chip.speeds
        rows, columns = self.gemm.result
        down, across = self.counts
        moving = rows * columns * size_of(self.gemm.dtype) / speeds.l0c_store_rate
        latency = speeds.memory_latency_cycles + speeds.matmul_latency_cycles
        return max(moving, rows * across * speeds.row_cycles) + down * across * latency

    @cached_property
    def traffic(self) -> tuple[FactorTraffic, FactorTraffic]:
        """What it loads of the left factors, and of the right."""
        return self._traffic(LEFT), self._traffic(RIGHT)

    @property
    def filling_share(self) -> float:
        """The share of its loads that nothing overlaps, since the pipes drain at a loop's ends."""
        down, across = self.counts
        if self.is_deep:
            return 1 / self._panels
        has_inner_loop = self.is_looped and across >= 2 * (1 + self.is_double_buffered)
        return 1 / (self._panels * across * (1 if has_inner_loop else down))

    @property
    def computing(self) -> float:
        """The time of its matmuls and stores, if the factors came at once."""
        if not self.is_double_buffered:
            return self._multiplying + self._storing
        down, across = self.counts
        return max(self._multiplying, self._storing) + self._storing / (down * across)

    @property
    def _rank(self) -> float:
        """Its time if L2 is shared as usual. The less busy of two pipes counts a little too."""
        # A core pays for the bytes that it loads, and L2 for the lines.
        loading = max(
            sum(x.loaded for x in self.traffic) / self.chip.estimates.tiling_cube_load_rate,
            sum(x.lines for x in self.traffic) / self.chip.speeds.l2_group_rate,
        )
        return (
            max(self.computing + loading * self.filling_share, loading)
            + (loading + self.computing) / 8
        )

    def _traffic(self, side: int) -> FactorTraffic:
        length = self.gemm.result[side]
        times = 1 if side == self.kept else self.counts[1 - side]
        loaded = lines = 0.0
        for product in self.gemm.products:
            size = size_of(product.dtype)
            panel = min(self.panel(product.dtype), product.depth)
            layout = product.layouts[side]
            row = panel if layout.runs_deep else self.tile[side]
            total = times * length * product.depth * size
            loaded += total
            lines += total * layout.line_bytes(row, size) / (row * size)
        return FactorTraffic(loaded, lines)

    # Sizes

    def _fits(self, most_elements: int) -> bool:
        if self._padded_elements > most_elements:
            return False
        if self.kept is None:
            return True
        depth_bytes = sum(x.depth * size_of(x.dtype) for x in self.gemm.products)
        if sum(self.gemm.result) * depth_bytes <= ring_bytes(self.chip) // 2:
            return False  # the ring holds both factors anyway, beside those of other gemms
        is_reused = self.counts[1 - self.kept] > 1
        depths = (self._deepest_panel(x.dtype) for x in self.gemm.products)
        return is_reused and min(depths) >= MAX_SIDE and not self.is_looped

    @property
    def _padded_elements(self) -> int:
        unit = fractal_side(self.gemm.products[0].dtype)
        return round_up(self.tile[0], unit) * round_up(self.tile[1], unit)

    def _deepest_panel(self, dtype: str) -> int:
        passing = (x for side, x in enumerate(self._bytes_per_depth(dtype)) if side != self.kept)
        is_single = all(x.depth <= MAX_SINGLE_PANEL for x in self.gemm.products)
        most = MAX_SINGLE_PANEL if is_single else MAX_PANEL
        return min(most, (self.l1_bytes - self.kept_bytes) // 2 // sum(passing))

    def _bytes_per_depth(self, dtype: str) -> list[int]:
        """The bytes of one column of the left factor's tile, and of one row of the right's."""
        return [round_up(side, BLOCK_BYTES) * size_of(dtype) for side in self.tile]


def _cuts(length: int, side: int, unit: int) -> list[int]:
    """Returns the lengths to try for a tile: powers of two, and even shares of `length`."""
    if length <= side:
        return [length]
    counts = (ceil_div(length, most) for most in (side, 5 * side // 4, 3 * side // 2, 2 * side))
    even = (round_up(ceil_div(length, count), unit) for count in counts)
    return list(dict.fromkeys(min(x, length) for x in (side, 2 * side, *even, 4 * side)))
