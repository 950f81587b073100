"""Which earlier instructions a new one conflicts with: their byte ranges meet, and one writes."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import round_up, size_of
from ascend_xla_backend.program.instructions import ALL_PIPES
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import BLOCK_BYTES, FRACTAL_BYTES, Tile, fractal_side

NEVER = -(2**31)
MAX_COMPARED = 128  # windows. Any older one is taken to conflict, which keeps the pass linear

Clock = dict[str, int]  # a time for each pipe
Access = tuple[Tile | Window, bool]  # and whether it writes


class History:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        # By buffer: when each pipe last wrote each block, and when it last touched it at all.
        self._tiles: dict[str, np.ndarray] = {}
        self._windows: dict[Tensor, dict[str, list[tuple[int, Window, bool]]]] = defaultdict(dict)

    def record(self, touched: Iterable[Access], pipe: str, time: int) -> None:
        for region, writes in touched:
            if isinstance(region, Tile):
                self._blocks(region)[1 - writes :, ALL_PIPES.index(pipe)] = time
            elif not region.tensor.read_only:
                self._windows[region.tensor].setdefault(pipe, []).append((time, region, writes))

    def conflicts(self, touched: Iterable[Access], known: Clock) -> Clock:
        """For each pipe, its latest conflicting instruction that is not `known` to be over."""
        latest = dict(known)
        for region, writes in touched:
            if isinstance(region, Tile):
                times = self._blocks(region)[int(writes)].max(axis=1).tolist()
                latest.update(
                    (p, t)
                    for p, t in zip(ALL_PIPES, times, strict=True)
                    if t > latest.get(p, NEVER)
                )
                continue
            for pipe, accesses in self._windows[region.tensor].items():
                for count, (time, other, wrote) in enumerate(
                    islice(reversed(accesses), MAX_COMPARED), 1
                ):
                    if time <= latest.get(pipe, NEVER):
                        break
                    if count == MAX_COMPARED or ((writes or wrote) and region.may_overlap(other)):
                        latest[pipe] = time
        return {pipe: time for pipe, time in latest.items() if time > known.get(pipe, NEVER)}

    def _blocks(self, tile: Tile) -> np.ndarray:
        block, end = BLOCK_BYTES, tile.end
        if tile.buffer != "UB":  # its elements are spread over whole fractals
            lines = round_up(tile.shape[tile.transposed], fractal_side(tile.dtype))
            block, end = FRACTAL_BYTES, tile.address + lines * tile.pitch * size_of(tile.dtype)
        if tile.buffer not in self._tiles:
            shape = 2, len(ALL_PIPES), self._chip.capacity(tile.buffer) // block
            self._tiles[tile.buffer] = np.full(shape, NEVER, np.int32)
        return self._tiles[tile.buffer][..., tile.address // block : -(-end // block)]
