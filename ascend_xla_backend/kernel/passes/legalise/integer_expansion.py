"""Builds exact integer operations from those that the vector unit has.

On int32 it can add, subtract, multiply, `and`, `or`, test for equality and shift by a scalar.
Narrower types are computed in int32, and wrapped. After this pass, a conversion to a narrower
integer is only ever given values that fit.
"""

from functools import partial

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import (
    BINARY,
    COMPARISONS,
    INTEGER_ONLY,
    SHIFTS,
    Kind,
    Op,
    Value,
)
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.kernel.passes.legalise.value_ranges import WHOLE_FLOATS, Range, range_of
from ascend_xla_backend.program.dtypes import FLOATS, size_of
from ascend_xla_backend.program.scalars import Index, as_index, wrap_int32

# More than covers float32's rounding of two operands and their quotient.
UNDERESTIMATE = 1 - 2.0**-21


def expand_integers(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if not op.tiles or op.tiles[-1].dtype in FLOATS:
        return builder.copy(op)
    integers = _Integers(builder)
    if op.kind is Kind.CONVERT:
        return integers.convert(op.input, op.dtype)
    if op.kind is Kind.AMAX:
        return integers.maximum(op.input, op.axis)
    if op.kind not in BINARY | INTEGER_ONLY | COMPARISONS:
        return builder.copy(op)
    bits = 8 * size_of(op.tiles[-1].dtype)
    a, b = (integers.convert(x, "i32") if isinstance(x, Op) else x for x in op.values)
    if op.kind in COMPARISONS:
        return builder.elementwise(op.kind, a, b)
    if op.kind is Kind.SHR_LOGICAL and bits < 32:
        a = integers.keep_bits(integers.tile(a), 2**bits - 1)
    result = builder.expand(integers.binary(op.kind, a, b), op.shape, "i32")
    return integers.convert(result, op.dtype)


class _Integers:
    """Emits int32 arithmetic."""

    def __init__(self, builder: Simplifier) -> None:
        self.builder = builder
        self.add = partial(builder.elementwise, Kind.ADD)
        self.sub = partial(builder.elementwise, Kind.SUB)
        self.mul = partial(builder.elementwise, Kind.MUL)
        self.less = partial(builder.elementwise, Kind.LT)
        self.select = partial(builder.elementwise, Kind.SELECT)
        self.apply = builder.elementwise

    def convert(self, x: Op, dtype: str) -> Op:
        """Converts an integer tile, straight from the tile that it was itself converted from."""
        fits = dtype in FLOATS or range_of(x) in Range.of(dtype)
        if x.kind is Kind.CONVERT and (x.input.dtype not in FLOATS or x.input.kind in WHOLE_FLOATS):
            x = x.input
        if fits:
            return self.builder.convert(x, dtype)
        spare = 32 - 8 * size_of(dtype)
        raised = self.apply(Kind.SHL, self.to_int(x), spare)
        return self.builder.convert(self.apply(Kind.SHR, raised, spare), dtype)

    def binary(self, kind: Kind, a: Value, b: Value) -> Op:
        if kind in (Kind.DIV, Kind.REM):
            quotient = self.divide(self.tile(a), b)
            return quotient if kind is Kind.DIV else self.sub(a, self.mul(quotient, b))
        if kind in SHIFTS:
            if isinstance(b, Op):
                return self.shift_by_tile(kind, self.tile(a), b)
            return self.shift(kind, self.tile(a), as_index(b))
        if kind in INTEGER_ONLY and isinstance(a, int):
            a, b = b, a
        if kind is Kind.XOR and b == -1:
            return self.add(self.mul(a, -1), -1)
        if kind is Kind.XOR:  # a step shorter than the headers' TXOR
            return self.sub(self.apply(Kind.OR, a, b), self.apply(Kind.AND, a, b))
        if kind is Kind.AND and isinstance(b, int):
            return self.keep_bits(self.tile(a), b)
        return self.apply(kind, a, b)

    def keep_bits(self, x: Op, mask: int) -> Op:
        if mask > 0 and mask & (mask + 1) == 0 and range_of(x) in Range(0, mask):
            return x
        if mask == 255 and x.kind is Kind.CONVERT and x.input.dtype == "i8":
            return self.to_int(self.builder.emit(Kind.UNSIGNED, [x.input], x.shape, "f16"))
        return self.apply(Kind.AND, x, mask)

    def shift(self, kind: Kind, x: Op, count: Index) -> Op:
        """As in XLA, a count outside 0 to 31 shifts every bit out."""
        index = self.builder.index
        count = wrap_int32(count) if isinstance(count, int) else count
        is_valid = index("eq", index("and", count, -32), 0)
        shifted = self.apply(kind, x, index("select", is_valid, count, 31))
        return shifted if kind is Kind.SHR or is_valid == 1 else self.mul(shifted, is_valid)

    def shift_by_tile(self, kind: Kind, x: Op, counts: Op) -> Op:
        """A barrel shifter. The headers' TSHL and TSHR take each element on the scalar unit."""

        def lacks(bits: int) -> Op:
            return self.apply(Kind.EQ, self.apply(Kind.AND, counts, bits), 0)

        shifted = x
        for step in (1, 2, 4, 8, 16):
            shifted = self.select(lacks(step), shifted, self.apply(kind, shifted, step))
        return self.select(lacks(-32), shifted, self.apply(kind, x, 31) if kind is Kind.SHR else 0)

    def divide(self, a: Op, b: Value) -> Op:
        """a / b, rounded towards zero."""
        if not (isinstance(b, int) and 1 < b < 2**31 and b & (b - 1) == 0):
            return self.long_divide(a, self.tile(b))
        if range_of(a).low < 0:  # a shift rounds down, so a negative number is first raised
            a = self.add(a, self.keep_bits(self.apply(Kind.SHR, a, 31), b - 1))
        return self.apply(Kind.SHR, a, b.bit_length() - 1)

    def long_divide(self, a: Op, b: Op) -> Op:
        """Magnitudes are kept negative, as -2^31 has no opposite."""
        rest = self.apply(Kind.MIN, a, self.mul(a, -1))
        divisor = self.apply(Kind.MIN, b, self.mul(b, -1))
        quotient: Value = 0
        for _ in range(2):  # each estimate finds 20 bits, and never overshoots
            ratio = self.apply(Kind.DIV, self.to_float(rest), self.to_float(divisor))
            estimate = self.to_int(self.mul(ratio, UNDERESTIMATE))
            quotient = self.add(quotient, estimate)
            rest = self.sub(rest, self.mul(estimate, divisor))
        magnitude = self.add(quotient, self.to_int(self.apply(Kind.LE, rest, divisor)))
        signs_differ = self.apply(Kind.NE, self.less(a, 0), self.less(b, 0))
        signed = self.select(signs_differ, self.mul(magnitude, -1), magnitude)
        return self.select(self.apply(Kind.EQ, b, 0), -1, signed)

    def maximum(self, x: Op, axis: int) -> Op:
        """The maximum along an axis, found 16 bits at a time, which float32 holds exactly.

        The headers' TROWMAX takes int32, but finishes each row on the scalar unit.
        """
        high = self.to_float(self.apply(Kind.SHR, x, 16))
        best_high = self.builder.reduce(Kind.AMAX, high, axis)
        is_best = self.apply(Kind.EQ, high, best_high)
        low = self.select(is_best, self.to_float(self.keep_bits(x, 0xFFFF)), 0.0)
        best_low = self.to_int(self.builder.reduce(Kind.AMAX, low, axis))
        return self.add(self.mul(self.to_int(best_high), 1 << 16), best_low)

    def tile(self, x: Value) -> Op:
        return x if isinstance(x, Op) else self.builder.expand(x, (1, 1), "i32")

    def to_float(self, x: Op) -> Op:
        return self.builder.convert(x, "f32")

    def to_int(self, x: Op) -> Op:
        return self.builder.convert(x, "i32")
