"""The constants that can be fitted: their ranges, and which of them a probe's time rests on."""

from collections.abc import Iterator
from dataclasses import fields

from ascend_xla_backend.chip import VECTOR_OPERATIONS, Chip, Speeds, VectorCost
from ascend_xla_backend.program.control import For, Let, walk
from ascend_xla_backend.program.instructions import DEFINITIONS, pipe_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction, Program
from ascend_xla_backend.timing.expansion import BARRIER, expand

CLOCK = "clock_mhz"
LAUNCH = ("launch_us", "launch_group_us", "launch_groups")
WHOLE_NUMBERS = (CLOCK, "queue_depth")
# Only the product of HBM's nominal rate and its efficiency has an effect, so the first is left out.
CONSTANTS = (
    CLOCK,
    *(x.name for x in fields(Speeds) if x.name != "hbm_gb_per_s"),
    "queue_depth",
    *(f"{operation}_{part}" for operation in VECTOR_OPERATIONS for part in VectorCost._fields),
)
_FARTHEST = 100  # times the shipped figure, either way
_TRANSFER = ("memory_latency_cycles", "transfer_cycles", "row_cycles", "l2_group_rate")
_LOAD = ("l2_read_rate", "l2_sharing_cost", "l2_sharing_cycles", "hbm_core_rate", "hbm_efficiency")
_STORE = ("ub_store_rate", "l0c_store_rate", "hbm_write_cost", "hbm_efficiency")
_BY_PIPE = {
    "M": (CLOCK, "matmul_cycles", "matmul_latency_cycles"),
    "MTE1": ("l0a_rate", "l0b_rate", "extract_cycles"),
    "FIX": ("l0c_move_rate", "l0c_move_cycles"),
}


def is_rate(name: str) -> bool:
    """Whether times fall as a constant grows, in inverse proportion."""
    return name.endswith(("_rate", "_efficiency", "_mhz"))


def range_of(name: str, shipped: Chip) -> tuple[float, float]:
    """Returns the least and the greatest value that the fit may give a constant."""
    figure = shipped.figures()[name]
    if name == "launch_groups":
        return 1, shipped.groups
    if name == "queue_depth":
        return 2, 256
    if name == CLOCK:
        return figure / 10, figure * 10
    if is_rate(name):
        return max(0.01, figure / _FARTHEST), figure * _FARTHEST
    is_repeat = name.removesuffix("_cycles") in VECTOR_OPERATIONS  # which takes a cycle at least
    return float(is_repeat), min(10**6, figure * _FARTHEST)


def constants_in(probe: Program) -> set[str]:
    """Returns the constants of a probe's launch and of its loops. The rest of it is negligible.

    The clock is listed only for a matmul, whose count of cycles is known beforehand.
    """
    loops = (x for x in walk(probe.cube + probe.vector) if isinstance(x, For))
    repeated = (x for loop in loops for x in walk(loop.body) if isinstance(x, Let | Instruction))
    return {*LAUNCH, *(name for statement in repeated for name in _constants_of(statement))}


def _constants_of(statement: Let | Instruction) -> Iterator[str]:
    if isinstance(statement, Let):
        if statement.name == "div":
            yield from ("scalar_divide_cycles", "queue_depth")
        return
    if statement.name == "signal_core":
        yield "core_flag_cycles"
    if statement.name not in DEFINITIONS:
        return
    yield "issue_cycles"
    if any(isinstance(x, Window) for x in statement.operands):
        yield from _TRANSFER + (_LOAD if statement.name == "TLOAD" else _STORE)
    elif pipe_of(statement) == "V":
        yield from _vector_constants(statement)
    else:
        yield from _BY_PIPE[pipe_of(statement)]


def _vector_constants(instruction: Instruction) -> Iterator[str]:
    for batch in expand(instruction):
        if batch.operation == "scalar":
            yield "scalar_read_cycles"
        elif batch is not BARRIER:
            yield from (f"{batch.operation}_{part}" for part in VectorCost._fields)
            yield "vector_chain_cycles" if batch.chained else "vector_interval_cycles"
            if batch.masked:
                yield "vector_mask_cycles"
