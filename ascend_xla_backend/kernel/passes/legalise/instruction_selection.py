"""Rewrites arithmetic as PTO instructions, in the types that the vector unit has."""

import math
from typing import Any

import numpy as np

from ascend_xla_backend.kernel.ir.tiles import (
    BINARY,
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    Kernel,
    Op,
    Shape,
    Value,
)
from ascend_xla_backend.kernel.passes.canonicalise.constant_folding import is_known, values_of
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, is_column, rewrite
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.scalars import FloatVariable

_COMMUTATIVE = ("add", "mul", "max", "min")
_BROADCASTING = ("add", "sub", "mul", "div")  # these take a row or a column as it is
_ROUNDINGS = {"floor": "FLOOR", "ceil": "CEIL", "round": "RINT"}
_MIRRORED = {"LT": "GT", "LE": "GE"}
_LARGEST = float(np.finfo(np.float32).max)
_FEW_ROWS = 16
_WIDER = {"bf16": "f32", "i8": "i32"}


def legalise(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.name in REDUCTIONS:
        return _reduce(builder, op.name, op.operands[0], op.attribute)
    if op.name not in ELEMENTWISE:
        return builder.copy(op)
    if not is_column(op.shape):
        return Selector(builder, op.shape).elementwise(op.name, op.dtype, *op.operands)
    rows = [builder.transpose(x) if isinstance(x, Op) else x for x in op.operands]
    selector = Selector(builder, (1, op.shape[0]))
    return builder.transpose(selector.elementwise(op.name, op.dtype, *rows))


def _reduce(builder: Simplifier, name: str, x: Op, axis: int) -> Op:
    if is_column(x.shape):
        x, axis = builder.transpose(x), 1
    # TCOLSUM and TCOLMAX take a machine instruction for each row.
    while axis == 0 and x.shape[0] > 1 and x.shape[0] % 2 == 0:
        half = x.shape[0] // 2, x.shape[1]
        top, bottom = (builder.slice(x, row, 0, *half) for row in (0, half[0]))
        x = builder.emit("TADD" if name == "sum" else "TMAX", [top, bottom], half, x.dtype)
    if x.shape[0] == 1 and axis == 0:
        return x
    instruction = ("TCOL", "TROW")[axis] + ("SUM" if name == "sum" else "MAX")
    line = builder.emit(instruction, [x], (1, x.shape[1 - axis]), x.dtype)
    return builder.transpose(line) if axis else line


class Selector:
    """Chooses instructions for elementwise operations whose results have one shape."""

    def __init__(self, builder: Simplifier, shape: Shape) -> None:
        self.builder, self.shape = builder, shape

    def elementwise(self, name: str, dtype: str, *operands: Any) -> Op:
        if name == "broadcast":
            return self.full(operands[0], dtype)
        if name == "convert":
            return self.convert(operands[0], dtype)
        if name == "select" and dtype != "i8":
            return self.select(dtype, *operands)
        given = dtype if name == "select" else next(x.dtype for x in operands if isinstance(x, Op))
        if given in _WIDER or (name in _ROUNDINGS and given != "f32"):
            wide = _WIDER.get(given, "f32")
            widened = [
                self.convert(x, wide) if isinstance(x, Op) and x.dtype == given else x
                for x in operands
            ]
            result = self.elementwise(name, dtype if name in COMPARISONS else wide, *widened)
            return self.convert(result, dtype)
        if name in COMPARISONS:
            return self.compare(name, given, *operands)
        if name in BINARY:
            return self.binary(name, dtype, *operands)
        if name in _ROUNDINGS:
            return self.round(_ROUNDINGS[name], operands[0])
        return self.emit(f"T{name.upper()}", dtype, self.full(operands[0], dtype))

    def emit(self, instruction: str, dtype: str, *operands: Any) -> Op:
        return self.builder.emit(instruction, operands, self.shape, dtype)

    def is_full(self, x: Value) -> bool:
        return isinstance(x, Op) and x.shape == self.shape

    def full(self, x: Value, dtype: str) -> Op:
        """`x` with its broadcast carried out."""
        if not isinstance(x, Op) or x.shape == self.shape or x.name == "fill":
            return self.builder.expand(x, self.shape, dtype)
        if x.shape[0] < self.shape[0]:
            row = Selector(self.builder, (1, self.shape[1])).full(x, dtype)
            if dtype not in ("f32", "f16") or self.shape[0] < _FEW_ROWS:
                return self.emit("TCOLEXPAND", dtype, row)
            x = row
        if dtype in ("f32", "f16"):  # either expansion costs a machine instruction for each row
            return self.binary("mul", dtype, self.full(1.0, dtype), x)
        return self.emit("TROWEXPAND", dtype, x)

    def binary(self, name: str, dtype: str, a: Any, b: Any) -> Op:
        if name in _COMMUTATIVE and not self.is_full(a):
            a, b = b, a
        if not isinstance(a, Op) and name == "div":
            return self.emit("TDIVS", dtype, a, self.full(b, dtype))
        if name == "sub" and not self.is_full(a) and self.is_full(b) and dtype != "i32":
            return self.binary("add", dtype, self.emit("TMULS", dtype, b, -1.0), a)
        a = self.full(a, dtype)
        if not isinstance(b, Op) and name != "sub":
            return self.emit(f"T{name.upper()}S", dtype, a, b)
        if not isinstance(b, Op | FloatVariable):
            return self.emit("TADDS", dtype, a, b * -1)
        if isinstance(b, Op) and not self.is_full(b) and name in _BROADCASTING and dtype != "i32":
            if b.shape == (self.shape[0], 1):
                return self.emit(f"TROWEXPAND{name.upper()}", dtype, a, self.builder.transpose(b))
            row = Selector(self.builder, (1, self.shape[1])).full(b, dtype)
            return self.emit(f"TCOLEXPAND{name.upper()}", dtype, a, row)
        return self.emit(f"T{name.upper()}", dtype, a, self.full(b, dtype))

    def compare(self, name: str, dtype: str, a: Any, b: Any) -> Op:
        """Always against a scalar: Huawei's simulator gets TCMP wrong, so it cannot be checked."""
        mode, yes, no = name.upper(), 1.0, 0.0
        if dtype == "i32":  # only equality exists: a <= b where max(a, b) == b
            if name in ("le", "lt"):
                a, b = self.binary("max", dtype, a, b), b if name == "le" else a
            mode, yes, no = ("EQ", no, yes) if name in ("ne", "lt") else ("EQ", yes, no)
        elif a is b and name != "lt":  # a test for NaN
            b, mode, yes, no = math.inf, "LE", *((no, yes) if name == "ne" else (yes, no))
        if not isinstance(a, Op):
            a, b, mode = b, a, _MIRRORED.get(mode, mode)
        if isinstance(b, Op):
            if dtype != "i32" and name != "lt":
                a, b, dtype = self.made_finite(a), self.made_finite(b), "f32"
            a, b = self.binary("sub", dtype, a, b), 0 if dtype == "i32" else 0.0
        return self.choose(self.bits(mode, dtype, a, b), "f32", yes, no)

    def made_finite(self, x: Op) -> Op:
        """Keeps the order of values, but lets equal infinities cancel."""
        if is_column(x.shape):
            return self.builder.transpose(self.made_finite(self.builder.transpose(x)))
        own, x = Selector(self.builder, x.shape), self.convert(x, "f32")
        halved = own.binary("mul", "f32", x, 0.5)
        return own.binary("max", "f32", own.binary("min", "f32", halved, _LARGEST), -_LARGEST)

    def bits(self, mode: str, dtype: str, a: Value, b: Value) -> Op:
        shape = self.shape[0], -(-self.shape[1] // 8)
        return self.builder.emit("TCMPS", [self.full(a, dtype), b, mode], shape, "u8")

    def choose(self, bits: Op, dtype: str, a: Value, b: Value) -> Op:
        return self.emit("TSEL", dtype, bits, self.full(a, dtype), self.full(b, dtype))

    def select(self, dtype: str, mask: Any, a: Value, b: Value) -> Op:
        if is_known(mask):
            truth = np.broadcast_to(values_of(mask) != 0, self.shape)
            bits = self.builder.constant(np.packbits(truth, axis=1, bitorder="little"), "u8")
        elif (
            self.is_full(mask) and mask.name == "TSEL" and all(map(_is_uniform, mask.operands[1:]))
        ):
            bits = mask.operands[0]  # a comparison's own
            a, b = (a if choice.operands[0] else b for choice in mask.operands[1:])
        else:
            bits = self.bits("NE", "f32", mask, 0.0)
        return self.choose(bits, dtype, a, b)

    def convert(self, x: Op, dtype: str) -> Op:
        def cast(x: Op, dtype: str, rounding: str = "RINT") -> Op:
            return (
                x if x.dtype == dtype else self.builder.emit("TCVT", [x, rounding], x.shape, dtype)
            )

        if x.dtype == dtype:
            return x
        if is_column(x.shape):
            return self.builder.transpose(self.convert(self.builder.transpose(x), dtype))
        if x.dtype == "i8":
            return self.convert(cast(x, "f16"), dtype)
        x = cast(x, "f32")
        if dtype in FLOATS:
            return cast(x, dtype)
        whole = cast(x, "i32", "TRUNC")
        return whole if dtype == "i32" else cast(cast(cast(whole, "f32"), "f16"), "i8")

    def round(self, mode: str, x: Op) -> Op:
        """Through int32. A float32 too large for that is already whole."""
        rounded = self.emit("TCVT", "f32", self.emit("TCVT", "i32", x, mode), "RINT")
        small = self.bits("LT", "f32", self.emit("TABS", "f32", x), 2.0**23)
        return self.choose(small, "f32", rounded, x)


def _is_uniform(x: Op) -> bool:
    return x.name == "fill" and is_known(x)
