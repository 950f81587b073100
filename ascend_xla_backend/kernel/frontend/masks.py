"""What a mask selects: a box whose edges the scalar unit can compute, and conditions within it."""

from dataclasses import dataclass

import numpy as np

from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.ramps import (
    MAX_DEPTH,
    MODEST,
    Ramp,
    Shifted,
    Table,
    as_constant,
    as_shifted,
    readable,
)
from ascend_xla_backend.kernel.frontend.ranges import range_of
from ascend_xla_backend.kernel.frontend.refs import Span
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Value
from ascend_xla_backend.program.scalars import FloatVariable, Index


@dataclass(frozen=True)
class Box:
    """The lanes of a tile that a mask selects. With no conditions, that is the whole box."""

    spans: tuple[Span, Span] = (Span(), Span())  # of the rows, and of the columns
    guards: tuple[Index, ...] = ()  # no lane is selected unless each of these is positive
    conditions: tuple[Ramp | Table, ...] = ()  # nor is a lane, unless its entry in each is positive

    def intersect(self, builder: Builder, other: "Box") -> "Box":
        rows, columns = (
            a.intersect(builder, b) for a, b in zip(self.spans, other.spans, strict=True)
        )
        return Box((rows, columns), self.guards + other.guards, self.conditions + other.conditions)

    @property
    def diagonals(self) -> list[Ramp]:
        """The conditions that, like a causal mask, select one run of columns in each row."""
        return [x for x in self.conditions if isinstance(x, Ramp)]

    def in_row(self, builder: Builder, row: Index) -> "Box":
        """This box, cut to the columns that its diagonals select in one row."""
        box = self
        for diagonal in self.diagonals:
            line = Ramp(diagonal.entry(builder, [row, 0]), diagonal.steps[1:])
            box = box.intersect(builder, Box((Span(), _positive_span(builder, line))))
        return box


def box_of(builder: Builder, mask: Value, depth: int = MAX_DEPTH) -> Box:
    """Analyses one tile of a boolean block."""
    constant = as_constant(mask)
    if constant is not None:
        return _constant_box(constant != 0)
    if isinstance(mask, FloatVariable | float):
        return Box(guards=(builder.index("fne", mask, 0.0),))
    if not isinstance(mask, Op):
        return Box(guards=(mask,))
    if depth and mask.kind in (Kind.FILL, Kind.BROADCAST, Kind.MUL):  # a product is an `and`
        box = Box()
        for part in mask.values:
            box = box.intersect(builder, box_of(builder, part, depth - 1))
        return box
    excess = _excess(builder, mask)
    if excess is not None:
        return _positive_box(builder, excess)
    if mask.kind is Kind.EQ and (gap := _gap(builder, mask)) is not None:
        at_least, at_most = (_positive_box(builder, gap * sign + _ONE) for sign in (1, -1))
        return at_least.intersect(builder, at_most)
    flags = Block.of(builder.convert(mask, "i32"), "i32", mask.shape)
    return Box(conditions=(Table.holding(builder, flags),))


_ONE = Shifted(np.ones((1, 1), np.int64))


def _gap(builder: Builder, comparison: Op) -> Shifted | None:
    """A comparison's second operand, less its first."""
    a, b = (as_shifted(builder, x) for x in comparison.values)
    if a is None or b is None:
        return None
    if _is_modest(builder, a):
        b = _saturated(builder, b)
    elif _is_modest(builder, b):
        a = _saturated(builder, a)
    elif isinstance(a.offset, int) or isinstance(b.offset, int):
        return None
    return b + a * -1


def _is_modest(builder: Builder, x: Shifted) -> bool:
    return max(map(abs, range_of(builder, x.offset))) + abs(x.array).max() < MODEST


def _saturated(builder: Builder, x: Shifted) -> Shifted:
    """`x`, moved to where it compares alike with a modest integer, and their gap fits int32."""
    offset = builder.index("max", builder.index("min", x.offset, 2 * MODEST), -2 * MODEST)
    return Shifted(x.array, offset)


def _excess(builder: Builder, mask: Value) -> Shifted | None:
    """Integers that are positive just where an inequality holds."""
    if not isinstance(mask, Op):
        return None
    if mask.kind in (Kind.LT, Kind.LE):
        gap = _gap(builder, mask)
        return gap + _ONE if gap is not None and mask.kind is Kind.LE else gap
    if mask.kind is Kind.TRANSPOSE and (inner := _excess(builder, mask.input)) is not None:
        return Shifted(inner.array.T, inner.offset)
    if mask.kind in (Kind.EQ, Kind.NE) and _is_negation(mask):
        inner = _excess(builder, mask.values[0])
        return None if inner is None else inner * -1 + _ONE
    return None


def _is_negation(comparison: Op) -> bool:
    """Whether it is `x == 0` or `x != 1`, which for a mask `x` is `not x`."""
    other = as_constant(comparison.values[1])
    return other is not None and bool((other == (comparison.kind is Kind.NE)).all())


def _constant_box(selected: np.ndarray) -> Box:
    if not selected.any():
        return Box(guards=(0,))
    spans = []
    inside = selected
    for axis, size in enumerate(selected.shape):
        low, high = np.flatnonzero(selected.any(1 - axis))[[0, -1]].tolist()
        spans.append(Span(low or None, high + 1 if high + 1 < size else None))
        inside = inside.take(range(low, high + 1), axis)
    conditions = () if inside.all() else (Table.of(Shifted(selected)),)
    return Box((spans[0], spans[1]), conditions=conditions)


def _positive_box(builder: Builder, excess: Shifted) -> Box:
    """The lanes in which `excess` is positive."""
    entries = readable(excess)
    if not (entries.varies(0) or entries.varies(1)):
        return Box(guards=(entries.entry(builder, [0, 0]),))
    lines = [Ramp.of(Shifted(excess.array.max(1 - axis), excess.offset)) for axis in (0, 1)]
    rows, columns = (_positive_span(builder, line) if line else Span() for line in lines)
    is_exact = isinstance(entries, Ramp) and 0 in entries.steps
    return Box((rows, columns), conditions=() if is_exact else (entries,))


def _positive_span(builder: Builder, line: Ramp) -> Span:
    """The places in which a one-dimensional ramp is positive."""

    def divided(dividend: Index, divisor: int) -> Index:
        return dividend if divisor == 1 else builder.index("div", dividend, divisor)

    [step] = line.steps
    if step < 0:
        return Span(high=divided(line.start + (-step - 1), -step))
    return Span(low=divided(step - line.start, step)) if step else Span()
