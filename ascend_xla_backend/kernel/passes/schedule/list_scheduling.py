"""List scheduling: orders each basic block so that the cube starts early, and few tiles are live.

A gemm is asked for as soon as its factors are in memory. Stores keep their order, except that one
which would wait for the cube makes way for one which would not, and that the pieces of one store
follow the tiles that they share. Each tile is computed just before the first store that needs it,
or sooner if that frees a much larger one.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import EFFECTS, VIEWS, WRITES, Kind, Op
from ascend_xla_backend.kernel.passes.schedule.cost_estimates import (
    bytes_of,
    cube_cycles,
    vector_cycles,
)
from ascend_xla_backend.program.control import BasicBlock, Body, Let
from ascend_xla_backend.program.memory import Tensor, Window

LOOKAHEAD = 128  # stores and gemms to choose among


class _MemoryAccess(NamedTuple):
    op: Op
    window: Window
    writes: bool


def schedule_blocks(kernel: TileKernel, chip: Chip) -> TileKernel:
    body = map_fenced_blocks(kernel.body, lambda block: _ListScheduler(chip).run(block))
    return replace(kernel, body=body)


class _ListScheduler:
    """Schedules one basic block. It chooses among effects, which pull in the tiles they need."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        # The dependence graph.
        self.predecessors: dict[Op, list[Op]] = {}  # operands, and conflicting earlier accesses
        self.prior_effects: dict[Op, frozenset[Op]] = {}  # the nearest among its ancestors
        self.readers: dict[Op, list[Op]] = defaultdict(list)  # of each tile's bytes
        self.depth: dict[Op, int] = {}
        self.accesses: dict[Tensor, list[_MemoryAccess]] = defaultdict(list)
        # The schedule so far.
        self.ordered: list[Let | Op] = []
        self.done: set[Op] = set()
        self.clock = 0
        self.cube_clock = 0
        self.result_times: dict[Op, int] = {}  # when each gemm's result is expected

    def run(self, block: BasicBlock[Op]) -> Body[Op]:
        pending: list[Op] = []
        for statement in block:
            if isinstance(statement, Let):
                self.ordered.append(statement)
                continue
            self._add_dependences(statement)
            if statement.kind in EFFECTS:
                pending.append(statement)
            # The scalar code after an extract may need its value, and lines are printed in order.
            if statement.kind in (Kind.EXTRACT, Kind.PRINT):
                self._schedule(pending)
        self._schedule(pending)
        return tuple(self.ordered)

    def _add_dependences(self, op: Op) -> None:
        tiles = op.tiles
        if op.kind not in VIEWS:
            for x in tiles:
                self.readers[x.base].append(op)
        self.depth[op] = 1 + max((self.depth[x] for x in tiles), default=0)
        self.predecessors[op] = tiles + self._conflicting_accesses(op)
        effects = (
            {x} if x.kind in EFFECTS else self.prior_effects[x] for x in self.predecessors[op]
        )
        self.prior_effects[op] = frozenset().union(*effects)

    def _conflicting_accesses(self, op: Op) -> list[Op]:
        """Records an operation's memory accesses, and returns the earlier ones that conflict."""
        conflicts = []
        for position, window in enumerate(op.windows):
            if window.tensor.read_only:
                continue
            writes = position == 0 and op.kind in WRITES
            for other, theirs, wrote in self.accesses[window.tensor]:
                if (writes or wrote) and other is not op and window.may_overlap(theirs):
                    conflicts.append(other)
            self.accesses[window.tensor].append(_MemoryAccess(op, window, writes))
        return conflicts

    def _schedule(self, pending: list[Op]) -> None:
        destinations = self._destinations(pending)
        while pending:
            ready = (op for op in pending[:LOOKAHEAD] if self.prior_effects[op] <= self.done)
            chosen = min(ready, key=self._earliest_start)
            pending.remove(chosen)
            self.clock = max(self.clock, self._earliest_start(chosen))
            start = len(self.ordered)
            self._emit_with_ancestors(chosen)
            if siblings := self._siblings(chosen, self.ordered[start:], destinations):
                pending[:] = dict.fromkeys(siblings + pending)
            if chosen.kind is Kind.GEMM:
                self.cube_clock = max(self.cube_clock, self.clock) + cube_cycles(chosen, self.chip)
                round_trip = self.chip.estimates.kernel_round_trip_cycles
                self.result_times[chosen] = self.cube_clock + round_trip

    def _destinations(self, effects: list[Op]) -> dict[Op, Op]:
        """The first of the effects that needs each operation that is still to be scheduled."""
        destinations: dict[Op, Op] = {}
        for effect in effects:
            stack = [effect]
            while stack:
                op = stack.pop()
                if op not in destinations and op not in self.done:
                    destinations[op] = effect
                    stack += op.tiles
        return destinations

    def _siblings(
        self, store: Op, computed: list[Let | Op], destinations: dict[Op, Op]
    ) -> list[Op]:
        """The other pieces of a store that need a tile which was computed for this piece."""
        kept = (x for x in computed if isinstance(x, Op) and not x.is_rematerialisable)
        waiting = (
            destinations.get(op) for x in kept for op in self.readers[x] if op not in self.done
        )
        stores = (x for x in waiting if x and x.kind is store.kind is Kind.STORE)
        pieces = (x for x in stores if x.window.tensor is store.window.tensor)
        return [
            x for x in pieces if x.source == store.source and self.prior_effects[x] <= self.done
        ]

    def _earliest_start(self, op: Op) -> int:
        if op.kind is Kind.GEMM:
            return -1
        return max([self.clock, *(self.result_times.get(x, 0) for x in self.prior_effects[op])])

    def _emit_with_ancestors(self, root: Op) -> None:
        stack = [root]
        while stack:
            missing = [x for x in self.predecessors[stack[-1]] if x not in self.done]
            if missing:  # the deepest first, so that the others do not wait in the buffer
                stack.append(max(missing, key=self.depth.__getitem__))
                continue
            op = stack.pop()
            if op not in self.done:
                self.done.add(op)
                self.ordered.append(op)
                self.clock += vector_cycles(op, self.chip)
                for x in op.tiles:
                    stack += self._readers_that_free(x.base)

    def _readers_that_free(self, x: Op) -> list[Op]:
        """A tile's remaining readers, if all can run now and their results are small beside it."""
        left = [op for op in self.readers[x] if op not in self.done]
        can_run = all(
            op.kind not in EFFECTS and all(y.base in self.done for y in op.tiles) for op in left
        )
        return left if can_run and 4 * sum(map(bytes_of, left)) <= bytes_of(x) else []
