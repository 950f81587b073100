"""Software prefetching: the vector cores bring into L2 what their cube will read next.

One core reads from HBM at under a third of its rate from L2, and a cube that waits for HBM loads
nothing else meanwhile. So while the cube works on one iteration of a loop, the vector cores fetch
the next one's blocks of the streamed operands. Their handshakes pace them: the cube starts an
iteration after its blocks were fetched, and no fetch is more than two iterations ahead. A kernel
that had no work for the vector cores gets handshakes for that alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import ScalarBuilder
from ascend_xla_backend.kernel.ir.dead_code import remove_dead_code
from ascend_xla_backend.kernel.ir.kernels import PlacedKernel
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.kernel.passes.allocate.pinning import MAX_SHARE
from ascend_xla_backend.kernel.passes.place.handshakes import Grouped, group_handshakes
from ascend_xla_backend.kernel.passes.place.held_factors import widest
from ascend_xla_backend.kernel.passes.place.lookahead import Guard, LoopNest, Unpredictable
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import GemmShape, GemmTiling
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    For,
    If,
    Let,
    Statement,
    blocks_and_control,
    map_basic_blocks,
    regions,
)
from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.limits import MAX_SIDE, is_stride_legal
from ascend_xla_backend.program.memory import Tile, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, GROUP, LANE, Instruction

SCRATCH_BYTES = 16 * 1024  # of the Unified Buffer, through which the blocks pass
LEAST_GAIN = 1.1  # the estimated speed-up that is worth the extra code and the traffic in L2
ITERATIONS_IN_L2 = 3  # the cube's own, and two ahead

_PACING = CubeCall(CallKind.HANDSHAKE, waits=True, signals=True)
_DRAIN = Instruction("pipe_barrier", ("ALL",))

_Change = Callable[[BasicBlock[MachineOp], Body[MachineOp]], Body[MachineOp]]


class _Site(NamedTuple):
    """A basic block, with the loops and the branches that enclose it."""

    block: BasicBlock[MachineOp]
    loops: tuple[For[MachineOp], ...]
    guards: tuple[Guard, ...]


def prefetch(kernel: PlacedKernel, chip: Chip) -> PlacedKernel:
    if not kernel.streamed:
        return kernel
    prefetcher = _Prefetcher(kernel, chip)
    sites = _sites(kernel.vector or kernel.cube, (), ())
    codes = [prefetcher.vector_code(site) for site in sites]
    if not any(codes):
        return kernel

    def rewritten(stream: Body[MachineOp], change: _Change) -> Body[MachineOp]:
        in_order = iter(codes)
        return map_basic_blocks(stream, lambda block: change(block, next(in_order)))

    if kernel.vector:
        return replace(kernel, vector=rewritten(kernel.vector, lambda block, code: code or block))
    cube = rewritten(kernel.cube, lambda block, code: (_PACING, *block) if code else block)
    vector = rewritten(kernel.cube, lambda block, code: _scalar_code(block) + code)
    return replace(kernel, cube=cube, vector=remove_dead_code(vector))


def _sites(
    body: Body[MachineOp], loops: tuple[For[MachineOp], ...], guards: tuple[Guard, ...]
) -> Iterator[_Site]:
    """Yields each basic block, in program order."""
    for item in blocks_and_control(body):
        if isinstance(item, tuple):
            yield _Site(item, loops, guards)
        elif isinstance(item, For):
            yield from _sites(item.body, (*loops, item), guards)
        elif isinstance(item, If):
            for region, holds in zip(regions(item), (True, False), strict=True):
                yield from _sites(region, loops, (*guards, Guard(item.condition, holds)))
        else:  # nothing can look ahead through a while loop
            for region in regions(item):
                yield from _sites(region, (), ())


def _may_repeat(loop: For[MachineOp]) -> bool:
    length = loop.stop - (0 if loop.start == GROUP else loop.start)
    return not isinstance(length, int) or length > loop.step


def _scalar_code(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
    return tuple(x for x in block if isinstance(x, Let))


class _Prefetcher:
    """Writes the vector cores' code for each block in which prefetching pays."""

    def __init__(self, kernel: PlacedKernel, chip: Chip) -> None:
        self.kernel = kernel
        self.chip = chip
        self.builder = ScalarBuilder[MachineOp]()
        self.numbers = count()

    def vector_code(self, site: _Site) -> Body[MachineOp]:
        """Returns nothing if the block is better left alone."""
        gemms = _gemms(site.block)
        if not gemms or not any(map(_may_repeat, site.loops)):
            return ()
        nest = LoopNest(site.loops)
        factors = (x for call in gemms for x in call.operands[1:] if self._can_fetch(x))
        windows = list(filter(nest.moves, widest(factors).values()))
        if not windows or not self._pays(site.block, windows):
            return ()
        self.builder = ScalarBuilder(f"n{next(self.numbers)}_")
        self.builder.source = gemms[0].source
        emit = self._emit_among_work if self.kernel.vector else self._emit_alone
        try:
            return self.builder.region(lambda: emit(site, nest, windows))
        except (Unpredictable, _BufferFull):
            return ()

    def _can_fetch(self, window: Window) -> bool:
        """Whether it is streamed, and its rows pass through the scratch with no padding."""
        row_bytes = window.columns * size_of(window.dtype)
        return (
            window.tensor in self.kernel.streamed
            and window.valid_columns is None
            and row_bytes % BLOCK_BYTES == 0
            and row_bytes <= SCRATCH_BYTES
            and window.rows <= MAX_SIDE
            and is_stride_legal(window, "UB")
        )

    def _pays(self, block: BasicBlock[MachineOp], windows: Sequence[Window]) -> bool:
        """Compares estimates of an iteration's cycles, if the streamed operands start in HBM."""
        chip = self.chip
        speeds = chip.speeds
        steps = 2 if self.kernel.vector else 1  # that the cube serves in an iteration
        streamed = steps * sum(map(_bytes, windows))
        if ITERATIONS_IN_L2 * self.kernel.groups * streamed > chip.l2_mib * 2**20:
            return False
        tilings = [self._tiling(call) for call in _gemms(block)]
        loaded = steps * sum(side.loaded for tiling in tilings for side in tiling.traffic)
        hbm_rate = speeds.hbm_gb_per_s * speeds.hbm_efficiency * 1000 / chip.clock_mhz
        computing = steps * sum(tiling.computing for tiling in tilings)
        least = max(computing, streamed * self.kernel.groups / hbm_rate)
        vector = _vector_cycles(block, chip)
        missing = streamed / speeds.hbm_core_rate
        without = max(least, vector, missing + (loaded - streamed) / speeds.l2_read_rate)
        ahead = max(least, vector + missing / 2, loaded / speeds.l2_read_rate)
        return LEAST_GAIN * (ahead + speeds.core_flag_cycles) < without

    def _tiling(self, call: CubeCall) -> GemmTiling:
        return GemmTiling.of(GemmShape.of(call.gemm), self.chip, self.chip.capacity("L1"))

    def _emit_alone(self, site: _Site, nest: LoopNest, windows: Sequence[Window]) -> None:
        """Each vector core fetches half of each window, and has finished when it next signals."""
        self.builder.append(_PACING)
        following = nest.following(self.builder, site.guards)
        for window in windows:
            half = ceil_div(window.rows, 2)
            own = window.part(LANE * (window.rows - half), 0, half, window.columns)
            self._fetch(following.window(own, site.guards), address=0)
        self.builder.append(_DRAIN)

    def _emit_among_work(self, site: _Site, nest: LoopNest, windows: Sequence[Window]) -> None:
        """Each vector core fetches its own step's windows, just after it signals the cube.

        A handshake gets as large a share of them as it has of the cube's loads.
        """
        items = group_handshakes(site.block)
        loads = [
            sum(_bytes(x) for call in _gemms(_statements(item)) for x in call.operands[1:])
            for item in items
        ]
        following = None
        fetched = 0
        for number, (item, loaded) in enumerate(zip(items, accumulate(loads), strict=True)):
            for statement in _statements(item):
                self.builder.append(statement)
            due = round(len(windows) * loaded / sum(loads))
            if due > fetched:
                following = following or nest.following(self.builder, site.guards)
                address = self._free_address(items[:number], items[number:])
                for window in windows[fetched:due]:
                    self._fetch(following.window(window, site.guards), address)
                fetched = due

    def _free_address(self, before: Sequence[Grouped], after: Sequence[Grouped]) -> int:
        """Returns the address of scratch that holds no live tile, and if possible no tile at all.

        Tiles live within their block, apart from those pinned to the top of the buffer.
        """
        top = int((1 - MAX_SHARE) * self.chip.capacity("UB"))
        slots = set(range(top // SCRATCH_BYTES))
        untouched = slots - _slots_used(before)
        finished = slots - _slots_used(after)
        free = untouched & finished or untouched or finished
        if not free:
            raise _BufferFull
        return max(free) * SCRATCH_BYTES

    def _fetch(self, window: Window, address: int) -> None:
        rows = min(window.rows, SCRATCH_BYTES // (window.columns * size_of(window.dtype)))
        scratch = Tile("UB", address, window.dtype, rows, window.columns, window.columns)
        self.builder.append(Instruction("TPREFETCH", (scratch, window), self.builder.source))


class _BufferFull(Exception):
    """The Unified Buffer has no space for the scratch."""


def _statements(item: Grouped) -> Sequence[Statement[MachineOp]]:
    return item if isinstance(item, list) else [item]


def _gemms(statements: Iterable[Statement[MachineOp]]) -> list[CubeCall]:
    return [x for x in statements if isinstance(x, CubeCall) and x.kind is CallKind.GEMM]


def _bytes(matrix: Window | Tile) -> int:
    return matrix.rows * matrix.columns * size_of(matrix.dtype)


def _slots_used(items: Iterable[Grouped]) -> set[int]:
    """Returns the parts of the Unified Buffer, each of the scratch's size, that tiles lie in."""
    tiles = (tile for x in items if isinstance(x, Instruction) for tile in x.tiles)
    spans = (range(x.address // SCRATCH_BYTES, ceil_div(x.end, SCRATCH_BYTES)) for x in tiles)
    return set().union(*spans)


def _vector_cycles(block: BasicBlock[MachineOp], chip: Chip) -> float:
    """Returns an estimate of the time of a vector core's own instructions."""
    estimates = chip.estimates
    instructions = (x for x in block if isinstance(x, Instruction))
    return sum(
        estimates.kernel_start_up_cycles + max(map(_bytes, x.tiles)) / estimates.kernel_vector_rate
        for x in instructions
        if x.tiles
    )
