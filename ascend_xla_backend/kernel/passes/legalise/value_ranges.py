"""Value range analysis: bounds on the elements of an integer tile, from the operations near it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from ascend_xla_backend.kernel.ir.operations import Kind, Op, Value
from ascend_xla_backend.program.dtypes import FLOATS, size_of

_DEPTH = 4  # of the operations that are looked through
# These are monotonic in each operand, so their extremes lie at the corners.
_MONOTONIC: dict[Kind, Callable[[int, int], int]] = {
    Kind.ADD: operator.add,
    Kind.SUB: operator.sub,
    Kind.MUL: operator.mul,
    Kind.MAX: max,
    Kind.MIN: min,
}


@dataclass(frozen=True)
class Range:
    """The integers from `low` to `high`. `a in b` says whether one range lies inside another."""

    low: int
    high: int

    @classmethod
    def of(cls, dtype: str) -> "Range":
        limit = 1 << (8 * size_of(dtype) - 1)
        return cls(-limit, limit - 1)

    def __contains__(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high


# The kinds whose float16 results are whole numbers.
WHOLE_FLOATS = {Kind.UNSIGNED: Range(0, 255), Kind.UNPACK: Range(-8, 7)}


def range_of(x: Value, depth: int = _DEPTH) -> Range:
    """Returns a range that holds every element of `x`."""
    widest = Range.of(x.dtype if isinstance(x, Op) else "i32")
    found = Range(x, x) if isinstance(x, int) else None
    if isinstance(x, Op) and depth:
        found = _from_operands(x, depth - 1)
    return found if found and found in widest else widest  # a result that may wrap is anything


def _from_operands(op: Op, depth: int) -> Range | None:
    if op.kind is Kind.CONVERT and op.input.dtype in FLOATS:
        return WHOLE_FLOATS.get(op.input.kind)
    if op.kind in (Kind.CONVERT, Kind.BROADCAST, Kind.TRANSPOSE, Kind.SLICE):
        return range_of(op.input, depth)
    if op.kind not in (*_MONOTONIC, Kind.AND, Kind.SHR, Kind.SHR_LOGICAL):
        return None
    a, b = (range_of(x, depth) for x in op.values)
    if op.kind in _MONOTONIC:
        corners = [_MONOTONIC[op.kind](*pair) for pair in product((a.low, a.high), (b.low, b.high))]
        return Range(min(corners), max(corners))
    if op.kind is Kind.AND:
        masks = [x.high for x in (a, b) if x.low >= 0]
        return Range(0, min(masks)) if masks else None
    if b.low != b.high or b not in Range(0, 31):
        return None
    if op.kind is Kind.SHR_LOGICAL and a.low < 0:
        return Range(0, (2**32 - 1) >> b.low)
    return Range(a.low >> b.low, a.high >> b.low)
