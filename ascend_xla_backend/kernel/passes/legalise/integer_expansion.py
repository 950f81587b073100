"""Builds exact integer operations from the few that the vector unit has.

It can add, subtract, multiply and compare int32, and convert it to and from float32. That gives
division, and so shifts and bitwise operations by a constant. Anything else is refused.
"""

from functools import partial

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import BINARY, INTEGER_ONLY, Kind, Op, Value
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.scalars import wrap_int32

# More than covers float32's rounding of two operands and their quotient.
UNDERESTIMATE = 1 - 2.0**-21


_PRIMITIVES = {Kind.SHL: "shift_left", Kind.SHR: "shift_right_arithmetic"}  # as JAX names them


def expand_integers(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    integers = _Integers(builder)
    if op.kind is Kind.CONVERT and (op.input.dtype, op.dtype) == ("i32", "i8"):
        return integers.wrap_to_int8(op.input)
    if op.kind is Kind.AMAX and op.dtype == "i32":
        return integers.maximum(op.input, op.axis)
    if op.dtype not in ("i32", "i8") or op.kind not in BINARY | INTEGER_ONLY:
        return builder.copy(op)
    a, b = (builder.convert(x, "i32") if isinstance(x, Op) else x for x in op.values)
    result = builder.expand(integers.binary(op.kind, a, b), op.shape, "i32")
    return result if op.dtype == "i32" else integers.wrap_to_int8(result)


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

    def binary(self, kind: Kind, a: Value, b: Value) -> Op:
        if kind in (Kind.DIV, Kind.REM):
            quotient = self.divide(self.tile(a), self.tile(b))
            return quotient if kind is Kind.DIV else self.sub(a, self.mul(quotient, b))
        if kind not in INTEGER_ONLY:
            return self.apply(kind, a, b)
        if isinstance(a, int) and kind in (Kind.AND, Kind.OR, Kind.XOR):
            a, b = b, a
        if not isinstance(b, int):
            raise AscendError(
                f"`{_PRIMITIVES.get(kind, kind)}`: the chip has no bitwise instructions for tiles.",
                self.builder.source,
                fix="Make the second operand one constant number, or do this on scalars.",
            )
        return self.bitwise(kind, self.tile(a), b)

    def bitwise(self, kind: Kind, x: Op, constant: int) -> Op:
        is_valid_shift = 0 <= constant < 32
        if kind is Kind.SHL:
            return self.mul(x, wrap_int32(1 << constant) if is_valid_shift else 0)
        if kind is Kind.SHR:
            return self.shift_right(x, constant if is_valid_shift else 31)
        common = self.keep_bits(x, constant)
        if kind is Kind.AND:
            return common
        # A sum counts the common bits twice. `or` wants them once, and `xor` not at all.
        return self.sub(self.add(x, constant), self.mul(common, 1 if kind is Kind.OR else 2))

    def divide(self, a: Op, b: Op) -> Op:
        """a / b, rounded towards zero. Magnitudes are kept negative, as -2^31 has no opposite."""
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

    def shift_right(self, x: Op, bits: int) -> Op:
        """x >> bits, which is a division that rounds down."""
        if bits == 31:
            return self.mul(self.to_int(self.less(x, 0)), -1)
        quotient = self.divide(x, self.tile(1 << bits))
        rounded_up = self.less(x, self.mul(quotient, 1 << bits))
        return self.sub(quotient, self.to_int(rounded_up))

    def keep_bits(self, x: Op, mask: int) -> Op:
        """x & mask. At each edge of a run of ones, it adds or takes away the bits from there up."""
        total = self.mul(x, mask & 1)
        for bit in range(1, 32):
            edge = ((mask >> bit) & 1) - ((mask >> (bit - 1)) & 1)
            if edge:
                upper = self.mul(self.shift_right(x, bit), wrap_int32(edge << bit))
                total = self.add(total, upper)
        return total

    def wrap_to_int8(self, x: Op) -> Op:
        wrapped = self.sub(self.keep_bits(self.add(x, 128), 255), 128)
        return self.builder.convert(self.to_float(wrapped), "i8")

    def maximum(self, x: Op, axis: int) -> Op:
        """The maximum along an axis, found 16 bits at a time, which float32 holds exactly."""
        high = self.to_float(self.shift_right(x, 16))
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
