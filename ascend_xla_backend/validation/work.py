"""Estimates how long a hand-written Program takes to simulate, without running it."""

from ascend_xla_backend.program.control import Body, For, If, Let
from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import GROUP, LANE, Instruction, Program
from ascend_xla_backend.program.scalars import INTEGER_OPERATIONS, Index, name_of, substitute

# As the engine counts them.
LINE_BYTES = 512
BURST_LINES = 32
BURST_EVENTS = 4
ITERATION_EVENTS = 3


def events_in(program: Program, group: int) -> int:
    """Estimates one core group's events. Each loop's first iteration stands for the rest."""
    cores = (program.cube, 1), (program.vector, 2)
    return sum(n * _events(body, {name_of(GROUP): group, name_of(LANE): 0}) for body, n in cores)


def _events(body: Body, values: dict[str, int]) -> int:
    total = len(body)
    for item in body:
        if isinstance(item, Let):
            operands = (_value(x, values) for x in item.operands if isinstance(x, Index))
            values[name_of(item.target)] = int(INTEGER_OPERATIONS[item.name](*operands))
        elif isinstance(item, If):
            total += _events(item.body, values) if substitute(item.condition, values) else 0
        elif isinstance(item, For):
            start, stop = (_value(x, values) for x in (item.start, item.stop))
            values[name_of(item.index)] = start
            trip_count = max(0, ceil_div(stop - start, item.step))
            total += trip_count * (ITERATION_EVENTS + _events(item.body, values))
        elif isinstance(item, Instruction):
            total += BURST_EVENTS * sum(_bursts(x) for x in item.operands if isinstance(x, Window))
    return total


def _value(index: Index, values: dict[str, int]) -> int:
    value = substitute(index, values)
    assert isinstance(value, int)
    return value


def _bursts(window: Window) -> int:
    lines = window.rows * ceil_div(window.columns * size_of(window.dtype), LINE_BYTES)
    return ceil_div(lines, BURST_LINES)
