"""Orders each segment so that the cube starts early, and few tiles are alive at once.

A gemm is asked for as soon as its factors are in memory. Stores keep their order, except that one
which would wait for the cube makes way for one which would not. Each tile is computed just before
the first store that needs it, or sooner if that frees a much larger one.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ascend_xla_backend.kernel.ir.tiles import EFFECTS, VIEWS, Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.schedule.cost_estimates import (
    ROUND_TRIP,
    bytes_of,
    cube_cycles,
    vector_cycles,
)
from ascend_xla_backend.program.control import map_basic_blocks
from ascend_xla_backend.program.memory import Tensor, Window

LOOKAHEAD = 128  # stores and gemms to choose among


def order(kernel: Kernel) -> Kernel:
    return replace(kernel, body=map_basic_blocks(kernel.body, lambda s: _Scheduler().run(s)))


class _Scheduler:
    def __init__(self) -> None:
        self.ordered: list[Any] = []
        self.done: set[Op] = set()
        self.before: dict[Op, list[Op]] = {}  # its operands, and the accesses that it must follow
        self.needs: dict[Op, frozenset[Op]] = {}  # the nearest effects among all that it follows
        self.readers: dict[Op, list[Op]] = defaultdict(list)  # of each tile's bytes
        self.depth: dict[Op, int] = {}
        self.accesses: dict[Tensor, list[tuple[Window, bool, Op]]] = defaultdict(list)
        self.clock = self.cube_clock = 0
        self.answered: dict[Op, int] = {}  # when each gemm's result is expected

    def run(self, segment: Body) -> Body:
        pending: list[Op] = []
        for item in segment:
            if not isinstance(item, Op):
                self.ordered.append(item)
                continue
            self._link(item)
            pending += [item] * (item.name in EFFECTS)
            if item.name == "extract":  # the scalar code after it may need its value
                self._schedule(pending)
        self._schedule(pending)
        return tuple(self.ordered)

    def _link(self, op: Op) -> None:
        before = self.before[op] = op.tiles
        for x in () if op.name in VIEWS else op.tiles:
            self.readers[x.base].append(op)
        for number, window in enumerate(op.operands):
            if isinstance(window, Window) and not window.tensor.read_only:
                writes, earlier = number == 0 and op.name != "load", self.accesses[window.tensor]
                before += (
                    other
                    for theirs, wrote, other in earlier
                    if (writes or wrote) and other is not op and window.may_overlap(theirs)
                )
                earlier.append((window, writes, op))
        self.depth[op] = 1 + max((self.depth[x] for x in op.tiles), default=0)
        self.needs[op] = frozenset().union(
            *({x} if x.name in EFFECTS else self.needs[x] for x in before)
        )

    def _schedule(self, pending: list[Op]) -> None:
        while pending:
            ready = (op for op in pending[:LOOKAHEAD] if self.needs[op] <= self.done)
            chosen = min(ready, key=self._start)
            pending.remove(chosen)
            self.clock = max(self.clock, self._start(chosen))
            self._compute(chosen)
            if chosen.name == "gemm":
                self.cube_clock = max(self.cube_clock, self.clock) + cube_cycles(chosen)
                self.answered[chosen] = self.cube_clock + ROUND_TRIP

    def _start(self, op: Op) -> int:
        if op.name == "gemm":
            return -1
        return max([self.clock, *(self.answered.get(x, 0) for x in self.needs[op])])

    def _compute(self, root: Op) -> None:
        stack = [root]
        while stack:
            missing = [x for x in self.before[stack[-1]] if x not in self.done]
            if missing:  # the deepest first, so that the others do not wait in the buffer
                stack.append(max(missing, key=self.depth.__getitem__))
            elif (op := stack.pop()) not in self.done:
                self.done.add(op)
                self.ordered.append(op)
                self.clock += vector_cycles(op)
                stack += (reader for x in op.tiles for reader in self._last_readers(x.base))

    def _last_readers(self, x: Op) -> list[Op]:
        """Those that are left, if all can run now and their results are small beside `x`."""
        left = [op for op in self.readers[x] if op not in self.done]
        can_run = all(
            op.name not in EFFECTS and all(y.base in self.done for y in op.tiles) for op in left
        )
        return left if can_run and 4 * sum(map(bytes_of, left)) <= bytes_of(x) else []
