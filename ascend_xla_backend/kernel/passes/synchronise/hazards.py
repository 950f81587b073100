"""Finds the earlier instructions whose bytes a new one touches, where one of the two writes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import ceil_div, round_up, size_of
from ascend_xla_backend.program.instructions import ALL_PIPES
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, FRACTAL_BYTES, fractal_side

NEVER = -(2**31)
MAX_COMPARED = 128  # windows. Any older one is taken to conflict, which keeps the pass linear

Clock = dict[str, int]  # a time for each pipe
Access = tuple[Tile | Window, bool]  # some memory, and whether it is written

_WRITTEN, _TOUCHED = 0, 1


def merge(into: Clock, other: Clock) -> None:
    """Moves each time of a clock up to the other's, if that is later."""
    into.update({pipe: time for pipe, time in other.items() if time > into.get(pipe, NEVER)})


class _WindowAccess(NamedTuple):
    time: int
    window: Window
    writes: bool


class AccessHistory:
    """When each pipe last read and wrote each part of memory."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._tiles: dict[str, np.ndarray] = {}  # by buffer: [_WRITTEN or _TOUCHED, pipe, block]
        self._windows: dict[Tensor, dict[str, list[_WindowAccess]]] = defaultdict(dict)  # by pipe

    def record(self, touched: Iterable[Access], pipe: str, time: int) -> None:
        for region, writes in touched:
            if isinstance(region, Tile):
                first = _WRITTEN if writes else _TOUCHED
                self._blocks(region)[first:, ALL_PIPES.index(pipe)] = time
            elif not region.tensor.read_only:
                earlier = self._windows[region.tensor].setdefault(pipe, [])
                earlier.append(_WindowAccess(time, region, writes))

    def conflicts(self, touched: Iterable[Access], known: Clock) -> Clock:
        """For each pipe, its latest conflicting instruction that is not `known` to be over."""
        latest = dict(known)
        for region, writes in touched:
            if isinstance(region, Tile):
                self._tile_conflicts(region, writes, latest)
            else:
                self._window_conflicts(region, writes, latest)
        return {pipe: time for pipe, time in latest.items() if time > known.get(pipe, NEVER)}

    def _tile_conflicts(self, tile: Tile, writes: bool, latest: Clock) -> None:
        times = self._blocks(tile)[_TOUCHED if writes else _WRITTEN].max(axis=1).tolist()
        for pipe, time in zip(ALL_PIPES, times, strict=True):
            if time > latest.get(pipe, NEVER):
                latest[pipe] = time

    def _window_conflicts(self, window: Window, writes: bool, latest: Clock) -> None:
        for pipe, earlier in self._windows[window.tensor].items():
            for age, (time, other, wrote) in enumerate(reversed(earlier), 1):
                if time <= latest.get(pipe, NEVER):
                    break
                if age == MAX_COMPARED or ((writes or wrote) and window.may_overlap(other)):
                    latest[pipe] = time
                    break

    def _blocks(self, tile: Tile) -> np.ndarray:
        """A view of the times for the blocks that a tile covers."""
        if tile.buffer == "UB":
            block = BLOCK_BYTES
            end = tile.end
        else:  # its elements are spread over whole fractals
            block = FRACTAL_BYTES
            lines = round_up(
                tile.columns if tile.transposed else tile.rows, fractal_side(tile.dtype)
            )
            end = tile.address + lines * tile.pitch * size_of(tile.dtype)
        if tile.buffer not in self._tiles:
            shape = 2, len(ALL_PIPES), self._chip.capacity(tile.buffer) // block
            self._tiles[tile.buffer] = np.full(shape, NEVER, np.int32)
        return self._tiles[tile.buffer][..., tile.address // block : ceil_div(end, block)]
