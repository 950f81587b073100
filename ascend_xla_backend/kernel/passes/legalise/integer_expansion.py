"""Builds exact integer operations from the few that the vector unit has.

It can add, subtract, multiply and compare int32, and convert it to and from float32. That gives
division, and so shifts and bitwise operations by a constant. Anything else is refused.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.ir.tiles import BINARY, INTEGER_ONLY, Kernel, Op, Value
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.program.scalars import wrap_int32

# More than covers float32's rounding of two operands and their quotient.
UNDERESTIMATE = 1 - 2.0**-21


def expand_integers(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    integers = Integers(builder)
    if op.name == "convert" and (op.operands[0].dtype, op.dtype) == ("i32", "i8"):
        return integers.wrap_to_int8(op.operands[0])
    if op.name == "amax" and op.dtype == "i32":
        return integers.maximum(op.operands[0], op.attribute)
    if op.dtype not in ("i32", "i8") or op.name not in BINARY | INTEGER_ONLY:
        return builder.copy(op)
    a, b = (builder.convert(x, "i32") if isinstance(x, Op) else x for x in op.operands)
    result = builder.expand(integers.binary(op.name, a, b), op.shape, "i32")
    return result if op.dtype == "i32" else integers.wrap_to_int8(result)


@dataclass(frozen=True)
class Integers:
    builder: Simplifier

    def binary(self, name: str, a: Value, b: Value) -> Op:
        if name in ("div", "rem"):
            quotient = self.divide(self.tile(a), self.tile(b))
            return quotient if name == "div" else self.do("sub", a, self.do("mul", quotient, b))
        if name not in INTEGER_ONLY:
            return self.do(name, a, b)
        if isinstance(a, int) and name in ("and", "or", "xor"):
            a, b = b, a
        if not isinstance(b, int):
            self.refuse(name)
        x, is_shift_valid = self.tile(a), 0 <= b < 32
        if name == "shl":
            return self.do("mul", x, wrap_int32(1 << b) if is_shift_valid else 0)
        if name == "shr":
            return self.shift_right(x, b if is_shift_valid else 31)
        common = self.keep_bits(x, b)
        if name == "and":
            return common
        return self.do(
            "sub", self.do("add", x, b), self.do("mul", common, 1 if name == "or" else 2)
        )

    def divide(self, a: Op, b: Op) -> Op:
        """Rounds towards zero. Magnitudes are kept negative, since -2^31 has no positive twin."""
        rest, divisor = (self.do("min", x, self.do("mul", x, -1)) for x in (a, b))
        quotient: Value = 0
        for _ in range(2):  # each estimate settles 20 bits, and never overshoots
            ratio = self.do("div", self.real(rest), self.real(divisor))
            estimate = self.whole(self.do("mul", ratio, UNDERESTIMATE))
            quotient = self.do("add", quotient, estimate)
            rest = self.do("sub", rest, self.do("mul", estimate, divisor))
        size = self.do("add", quotient, self.whole(self.do("le", rest, divisor)))
        signs_differ = self.do("ne", self.do("lt", a, 0), self.do("lt", b, 0))
        signed = self.do("select", signs_differ, self.do("mul", size, -1), size)
        return self.do("select", self.do("eq", b, 0), -1, signed)

    def shift_right(self, x: Op, bits: int) -> Op:
        if bits == 31:
            return self.do("mul", self.whole(self.do("lt", x, 0)), -1)
        quotient = self.divide(x, self.tile(1 << bits))
        rounded_up = self.do("lt", x, self.do("mul", quotient, 1 << bits))
        return self.do("sub", quotient, self.whole(rounded_up))

    def keep_bits(self, x: Op, mask: int) -> Op:
        """x & mask: at each edge of a run of ones, add or take away the bits from there up."""
        total = self.do("mul", x, mask & 1)
        for bit in range(1, 32):
            if edge := (mask >> bit & 1) - (mask >> bit - 1 & 1):
                upper = self.do("mul", self.shift_right(x, bit), wrap_int32(edge << bit))
                total = self.do("add", total, upper)
        return total

    def wrap_to_int8(self, x: Op) -> Op:
        wrapped = self.do("sub", self.keep_bits(self.do("add", x, 128), 255), 128)
        return self.builder.convert(self.real(wrapped), "i8")

    def maximum(self, x: Op, axis: int) -> Op:
        """Sixteen bits at a time, which float32 holds exactly."""
        high = self.real(self.shift_right(x, 16))
        best = self.builder.reduce("amax", high, axis)
        low = self.do(
            "select", self.do("eq", high, best), self.real(self.keep_bits(x, 0xFFFF)), 0.0
        )
        best_low = self.whole(self.builder.reduce("amax", low, axis))
        return self.do("add", self.do("mul", self.whole(best), 1 << 16), best_low)

    def do(self, name: str, *operands: Any) -> Op:
        return self.builder.elementwise(name, *operands)

    def tile(self, x: Value) -> Op:
        return x if isinstance(x, Op) else self.builder.expand(x, (1, 1), "i32")

    def real(self, x: Op) -> Op:
        return self.builder.convert(x, "f32")

    def whole(self, x: Op) -> Op:
        return self.builder.convert(x, "i32")

    def refuse(self, name: str) -> NoReturn:
        primitive = {"shl": "shift_left", "shr": "shift_right_arithmetic"}.get(name, name)
        raise AscendError(
            f"`{primitive}`: the chip has no bitwise instructions for tiles. Make the second "
            "operand one constant number, or do this on scalars.",
            self.builder.source,
        )
