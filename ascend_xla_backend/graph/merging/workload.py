"""Estimates what a Program asks of a core group, in one pass over its text.

Each loop is costed from its first iteration on the first group, which has the most steps. One whose
length depends on data counts once, so that no work is hidden behind time that it may not take.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.code_size import code_bytes
from ascend_xla_backend.program.control import Body, For, If, Let, Statement, While, walk
from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import GROUP, LANE, Instruction, Program
from ascend_xla_backend.program.scalar_operands import controlling_operands
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    SIGNATURES,
    AffineExpr,
    Scalar,
    name_of,
)
from ascend_xla_backend.timing.costs import cost_of

_PRIVATE = {"set_flag", "wait_flag", "pipe_barrier", *SIGNATURES}  # no other core can tell of these


class Core(IntEnum):
    """One of a group's three cores."""

    CUBE = 0
    FIRST_LANE = 1
    SECOND_LANE = 2


@dataclass(frozen=True)
class Workload:
    """What merging needs to know of a Program.

    Attributes:
        cores: Those of a group that have anything to do.
        cycles: The time of the busiest group, apart from fetching its code.
        fetch_cycles: The time to fetch the code, which a core pays once.
        traffic: The bytes that all groups together move to and from HBM.
        is_bounded: Whether the length of every loop is known.
        controlling: The operands that control its addresses or branches.
    """

    groups: int
    cores: frozenset[Core]
    cycles: float
    fetch_cycles: float
    traffic: float
    is_bounded: bool
    prints: bool
    controlling: tuple[Tensor, ...]


def workload_of(program: Program) -> Workload:
    """Returns a Program's estimated workload."""
    chip = program.chip
    cube = _StreamEstimate(program.cube, chip)
    vector = _StreamEstimate(program.vector, chip)
    busy = {
        Core.CUBE: bool(program.cube),
        Core.FIRST_LANE: bool(program.vector),
        Core.SECOND_LANE: _second_lane_works(program),
    }
    lanes = program.groups * (1 + busy[Core.SECOND_LANE])
    streams = (cube, program.groups), (vector, lanes)
    arrays = program.operands + program.results
    return Workload(
        groups=program.groups,
        cores=frozenset(core for core, is_busy in busy.items() if is_busy),
        cycles=_overlapped(x.cycles(x.fetched(program.operands, n)) for x, n in streams),
        fetch_cycles=max(cube.code, vector.code) / chip.estimates.kernel_fetch_rate,
        traffic=sum(x.fetched(arrays, n) * n for x, n in streams),
        is_bounded=cube.is_bounded and vector.is_bounded,
        prints=any(isinstance(x, Instruction) and x.name == "PRINT" for x in walk(program.vector)),
        controlling=tuple(controlling_operands(program)),
    )


def _second_lane_works(program: Program) -> bool:
    """Whether any group's second vector core may touch memory, or signal the cube."""

    def is_idle(statement: Statement, group: int) -> bool:
        if isinstance(statement, For):
            values = {name_of(GROUP): group, name_of(LANE): 1}
            length = _evaluate(statement.stop - statement.start, values)
            return length is not None and length <= 0
        return isinstance(statement, Let | Instruction) and statement.name in _PRIVATE

    return not all(is_idle(x, group) for x in program.vector for group in range(program.groups))


def _evaluate(scalar: Scalar | Window | None, values: dict[str, int]) -> int | None:
    """Returns an integer's value, if all its variables are known."""
    if isinstance(scalar, int):
        return scalar
    if not isinstance(scalar, AffineExpr) or any(x not in values for x, _ in scalar.terms):
        return None
    return scalar.constant + sum(values[name] * factor for name, factor in scalar.terms)


def _overlapped(times: Iterable[float]) -> float:
    """Returns the time of work on several units, which overlaps in part."""
    *others, longest = sorted(times)
    return longest + 0.5 * sum(others)


class _StreamEstimate:
    """Adds up one core's transfers, arithmetic and code."""

    def __init__(self, stream: Body, chip: Chip) -> None:
        self.chip = chip
        self.values = {name_of(GROUP): 0, name_of(LANE): 0}
        self.transferring = 0.0
        self.computing = 0.0
        self.moved = Counter[Tensor]()
        self.code = 0
        self.is_bounded = True
        self._add(stream, times=1)

    def fetched(self, tensors: Iterable[Tensor], cores: int) -> float:
        """Returns this core's part of the first transfers of some tensors, which miss L2."""
        return sum(min(self.moved[x], x.size / cores) for x in tensors)

    def cycles(self, fetched: float) -> float:
        speeds = self.chip.speeds
        missing = fetched * (1 / speeds.hbm_core_rate - 1 / speeds.l2_read_rate)
        return _overlapped([self.transferring + missing, self.computing])

    def _add(self, body: Body, times: int) -> None:
        for statement in body:
            if isinstance(statement, Instruction):
                self._add_instruction(statement, times)
            elif isinstance(statement, Let):
                self._add_scalar(statement, times)
            elif isinstance(statement, If):
                is_skipped = _evaluate(statement.condition, self.values) == 0
                takes_other = is_skipped and statement.otherwise
                self._add(statement.otherwise if takes_other else statement.body, times)
            elif isinstance(statement, While):
                self.is_bounded = False
                self._add(statement.head + statement.body, times)
            else:
                self._add_loop(statement, times)

    def _add_loop(self, loop: For, times: int) -> None:
        length = _evaluate(loop.stop - loop.start, self.values)
        self._set(name_of(loop.index), _evaluate(loop.start, self.values))
        self.is_bounded &= length is not None
        iterations = 1 if length is None else ceil_div(length, loop.step)
        self._add(loop.body, times * max(iterations, 1))

    def _add_scalar(self, let: Let, times: int) -> None:
        operands = [_evaluate(x, self.values) for x in let.operands]
        is_known = let.name in INTEGER_OPERATIONS and None not in operands
        value = int(INTEGER_OPERATIONS[let.name](*operands)) if is_known else None
        self._set(name_of(let.target), value)
        self.code += code_bytes(instructions=1)
        self.computing += times
        if let.name == "load":  # a loop's later loads find the line in the scalar unit's cache
            self.computing += self.chip.speeds.memory_latency_cycles

    def _set(self, name: str, value: int | None) -> None:
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def _add_instruction(self, instruction: Instruction, times: int) -> None:
        tiles = instruction.tiles
        self.code += code_bytes(operations=bool(tiles), instructions=not tiles)
        if instruction.name == "wait_core":
            self.computing += times * self.chip.speeds.core_flag_cycles
        elif not tiles:
            self.computing += times
        elif any(isinstance(x, Window) for x in instruction.operands):
            self._add_transfer(instruction.window, times)
        elif tiles[0].buffer in ("UB", "L0C"):
            cost = cost_of(instruction, self.chip)
            self.computing += times * (cost.work + cost.latency)

    def _add_transfer(self, window: Window, times: int) -> None:
        speeds = self.chip.speeds
        valid_rows, valid_columns = (_evaluate(x, self.values) for x in window.valid_extent)
        rows = min(window.rows, max(valid_rows or window.rows, 1))
        columns = min(window.columns, max(valid_columns or window.columns, 1))
        size = rows * columns * size_of(window.dtype)
        moving = max(rows * speeds.row_cycles, size / speeds.l2_read_rate)
        self.transferring += speeds.memory_latency_cycles / 2
        self.transferring += times * (speeds.transfer_cycles + moving)
        self.moved[window.tensor] += times * size
