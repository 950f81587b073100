"""Instruction selection: rewrites arithmetic as PTO instructions, in the vector unit's types."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.constant_folding import is_known, values_of
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import (
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    Kind,
    Op,
    Pto,
    Shape,
    Value,
    is_aligned,
    is_column,
)
from ascend_xla_backend.kernel.passes.canonicalise.simplify import Simplifier, rewrite
from ascend_xla_backend.kernel.passes.legalise.layout import ONES
from ascend_xla_backend.program.dtypes import FLOATS, ceil_div, size_of
from ascend_xla_backend.program.instructions import INSTRUCTIONS
from ascend_xla_backend.program.program import BLOCK_BYTES
from ascend_xla_backend.program.scalars import FloatVariable


class _BinaryOpcodes(NamedTuple):
    """The instructions for one binary operation, by the form of its second operand."""

    tile: str
    scalar: str | None
    column: str | None = None  # one value for each row
    row: str | None = None  # one value for each column


_BINARY = {
    Kind.ADD: _BinaryOpcodes("TADD", "TADDS", "TROWEXPANDADD", "TCOLEXPANDADD"),
    Kind.SUB: _BinaryOpcodes("TSUB", None, "TROWEXPANDSUB", "TCOLEXPANDSUB"),
    Kind.MUL: _BinaryOpcodes("TMUL", "TMULS", "TROWEXPANDMUL", "TCOLEXPANDMUL"),
    Kind.DIV: _BinaryOpcodes("TDIV", "TDIVS", "TROWEXPANDDIV", "TCOLEXPANDDIV"),
    Kind.MAX: _BinaryOpcodes("TMAX", "TMAXS", "TROWEXPANDMAX", "TCOLEXPANDMAX"),
    Kind.MIN: _BinaryOpcodes("TMIN", "TMINS", "TROWEXPANDMIN", "TCOLEXPANDMIN"),
    Kind.AND: _BinaryOpcodes("TAND", None),
    Kind.OR: _BinaryOpcodes("TOR", None),
}
_SHIFTS = {Kind.SHL: "TSHLS", Kind.SHR: "TSHRS", Kind.SHR_LOGICAL: "TSHRS_LOGICAL"}
# These are each one instruction, on the same operands.
_DIRECT = {
    Kind.UNPACK: Pto("TCVT_UNPACK", "RINT"),
    Kind.PACK: Pto("TCVT_PACK", "RINT"),
    Kind.SCATTER: Pto("TSCATTER"),
    Kind.SORT: Pto("TSORT32"),
    Kind.MERGE: Pto("TMRGSORT"),
}
_PATTERNS = {2: ("P0101", "P1010"), 4: ("P0001", "P0010", "P0100", "P1000")}  # by step, and start
_UNARY = {Kind.ABS: "TABS", Kind.EXP: "TEXP", Kind.LOG: "TLOG", Kind.SQRT: "TSQRT"}
_REDUCTIONS = {Kind.SUM: ("TCOLSUM", "TROWSUM"), Kind.AMAX: ("TCOLMAX", "TROWMAX")}  # by axis
_ROUNDING_MODES = {Kind.FLOOR: "FLOOR", Kind.CEIL: "CEIL", Kind.ROUND: "RINT"}
_COMPARISON_MODES = {Kind.EQ: "EQ", Kind.NE: "NE", Kind.LT: "LT", Kind.LE: "LE"}
_MIRRORED_MODES = {"LT": "GT", "LE": "GE"}
_COMMUTATIVE = (Kind.ADD, Kind.MUL, Kind.MAX, Kind.MIN, Kind.AND, Kind.OR)
_PROMOTIONS = {"bf16": "f32", "i8": "i32", "i16": "i32"}  # arithmetic is not done in these
_LARGEST = float(np.finfo(np.float32).max)
_FEW_ROWS = 16
_REPEAT_BYTES = 256
_HALVED_REPEATS = 6  # in a row, for each row: halving costs machine instructions for every row
_BLOCK_REDUCED_ROWS = 8  # from here, a whole piece has a shape that the headers reduce quickly


def select_instructions(kernel: TileKernel, chip: Chip) -> TileKernel:
    return rewrite(kernel, _rule)


def _rule(builder: Simplifier, op: Op) -> Op:
    if op.kind in REDUCTIONS:
        return _reduce(builder, op.kind, op.input, op.axis)
    if op.kind in _DIRECT:
        return builder.instruction(_DIRECT[op.kind], op.values, op.shape, op.dtype)
    if op.kind in (Kind.GATHER, Kind.STRIDE):
        return _gather(builder, op)
    if op.kind not in ELEMENTWISE:
        return builder.copy(op)
    if not is_column(op.shape):
        return _Selector(builder, op.shape).elementwise(op.kind, op.dtype, op.values)
    rows = [builder.transpose(x) if isinstance(x, Op) else x for x in op.values]
    selector = _Selector(builder, (1, op.shape[0]))
    return builder.transpose(selector.elementwise(op.kind, op.dtype, rows))


def _gather(builder: Simplifier, op: Op) -> Op:
    """Gathers into one long row if it can, since PTO issues a gather row by row."""

    def as_row(x: Op) -> Op:
        is_dense = is_aligned(x.shape[1], x.dtype)
        return builder.reshape(x, (1, math.prod(x.shape))) if is_dense else x

    if op.kind is Kind.STRIDE:
        pattern = _PATTERNS[op.input.shape[1] // op.shape[1]][op.corner[1]]
        pto = Pto("TGATHER_PATTERN", pattern)
        result = builder.instruction(pto, [as_row(op.input)], (1, math.prod(op.shape)), op.dtype)
    else:
        table, positions = op.tiles
        positions = as_row(positions)
        result = builder.instruction(Pto("TGATHER"), [table, positions], positions.shape, op.dtype)
    return builder.reshape(result, op.shape)


def _reduce(builder: Simplifier, kind: Kind, x: Op, axis: int) -> Op:
    if is_column(x.shape):
        x = builder.transpose(x)
        axis = 1
    # TCOLSUM and TCOLMAX take a machine instruction for each row, so the rows are halved first.
    combine = Pto("TADD" if kind is Kind.SUM else "TMAX")
    while axis == 0 and x.shape[0] > 1 and x.shape[0] % 2 == 0:
        half = x.shape[0] // 2, x.shape[1]
        top = builder.slice(x, 0, 0, *half)
        bottom = builder.slice(x, half[0], 0, *half)
        x = builder.instruction(combine, [top, bottom], half, x.dtype)
    while axis == 1 and _is_worth_halving(x):
        half = x.shape[0], x.shape[1] // 2
        left = builder.slice(x, 0, 0, *half)
        right = builder.slice(x, 0, half[1], *half)
        x = builder.instruction(combine, [left, right], half, x.dtype)
    if x.shape[0] == 1 and axis == 0:
        return x
    line = builder.instruction(Pto(_REDUCTIONS[kind][axis]), [x], (1, x.shape[1 - axis]), x.dtype)
    return builder.transpose(line) if axis else line


def _is_worth_halving(x: Op) -> bool:
    """Whether to combine the halves of each row before the rows are reduced.

    TROWSUM and TROWMAX wait for each repeat of a row before the next, which is slow for a few long
    rows. Integers are summed a block at a time, which is always slow.
    """
    rows, columns = x.shape
    if columns % 2 or not is_aligned(columns // 2, x.dtype):
        return False
    if x.dtype == "i32":
        return columns >= 4 * BLOCK_BYTES // size_of("i32")
    repeats = columns * size_of(x.dtype) // _REPEAT_BYTES
    return rows < _BLOCK_REDUCED_ROWS and repeats >= _HALVED_REPEATS * rows


class _Selector:
    """Chooses instructions for elementwise operations whose results have one shape."""

    def __init__(self, builder: Simplifier, shape: Shape) -> None:
        self.builder = builder
        self.shape = shape

    def elementwise(self, kind: Kind, dtype: str, operands: Sequence[Value]) -> Op:
        tiles = [x for x in operands if isinstance(x, Op)]
        if kind is Kind.BROADCAST:
            return self.full(tiles[0], dtype)
        if kind is Kind.CONVERT:
            return self.convert(tiles[0], dtype)
        if kind is Kind.UNSIGNED:
            return self.builder.instruction(Pto("TCVT_UNSIGNED", "RINT"), tiles, self.shape, dtype)
        if kind is Kind.SELECT and dtype != "i8":
            return self.select(dtype, *operands)
        given = dtype if kind is Kind.SELECT else tiles[0].dtype
        if given in _PROMOTIONS or (kind in _ROUNDING_MODES and given != "f32"):
            return self.promoted(kind, dtype, operands, given)
        if kind in COMPARISONS:
            return self.compare(kind, given, *operands)
        if kind in _SHIFTS:
            return self.emit(_SHIFTS[kind], dtype, *operands)
        if kind in _BINARY:
            return self.binary(kind, dtype, *operands)
        if kind in _ROUNDING_MODES:
            pto = Pto("TCVT", _ROUNDING_MODES[kind])
            return self.builder.instruction(pto, tiles, self.shape, dtype)
        return self.emit(_UNARY[kind], dtype, self.full(tiles[0], dtype))

    def promoted(self, kind: Kind, dtype: str, operands: Sequence[Value], given: str) -> Op:
        """Computes in a wider type than the `given` one, and converts the result to `dtype`."""
        wide = _PROMOTIONS.get(given, "f32")
        widened = [
            self.convert(x, wide) if isinstance(x, Op) and x.dtype == given else x for x in operands
        ]
        result = self.elementwise(kind, dtype if kind in COMPARISONS else wide, widened)
        return self.convert(result, dtype)

    def emit(self, opcode: str, dtype: str, *operands: Value) -> Op:
        return self.builder.instruction(Pto(opcode), operands, self.shape, dtype)

    def is_full(self, x: Value) -> bool:
        return isinstance(x, Op) and x.shape == self.shape

    def full(self, x: Value, dtype: str) -> Op:
        """`x` with its broadcast carried out."""
        if not isinstance(x, Op) or x.shape == self.shape or x.kind is Kind.FILL:
            return self.builder.expand(x, self.shape, dtype)
        if x.shape[0] < self.shape[0]:
            x = self.full_row(x, dtype)
            if dtype not in ONES or self.shape[0] < _FEW_ROWS:
                return self.emit("TCOLEXPAND", dtype, x)
        if dtype in ONES:  # either expansion costs a machine instruction for each row
            return self.binary(Kind.MUL, dtype, self.full(ONES[dtype], dtype), x)
        return self.emit("TROWEXPAND", dtype, x)

    def full_row(self, x: Op, dtype: str) -> Op:
        return _Selector(self.builder, (1, self.shape[1])).full(x, dtype)

    def binary(self, kind: Kind, dtype: str, a: Value, b: Value) -> Op:
        opcodes = _BINARY[kind]
        if kind in _COMMUTATIVE and not self.is_full(a):
            a, b = b, a
        if kind is Kind.DIV and not isinstance(a, Op):
            return self.emit("TDIVS", dtype, a, self.full(b, dtype))
        if kind is Kind.SUB and not self.is_full(a) and self.is_full(b):
            return self.binary(
                Kind.ADD, dtype, self.emit("TMULS", dtype, b, -1 if dtype == "i32" else -1.0), a
            )
        a = self.full(a, dtype)
        if not isinstance(b, Op):
            if opcodes.scalar:
                return self.emit(opcodes.scalar, dtype, a, b)
            if kind is Kind.SUB and not isinstance(b, FloatVariable):  # it can be negated now
                return self.emit("TADDS", dtype, a, b * -1)
        elif not self.is_full(b) and opcodes.column and opcodes.row:
            if b.shape == (self.shape[0], 1):
                return self.emit(opcodes.column, dtype, a, self.builder.transpose(b))
            return self.emit(opcodes.row, dtype, a, self.full_row(b, dtype))
        return self.emit(opcodes.tile, dtype, a, self.full(b, dtype))

    def compare(self, kind: Kind, dtype: str, a: Value, b: Value) -> Op:
        """Compares with a scalar, always. Huawei's simulator gets TCMP wrong, so it is not used."""
        mode = _COMPARISON_MODES[kind]
        is_inverted = False
        if dtype == "i32":  # only equality exists: a <= b where max(a, b) == b
            if kind in (Kind.LE, Kind.LT):
                larger = self.binary(Kind.MAX, dtype, a, b)
                b = b if kind is Kind.LE else a
                a = larger
            mode = "EQ"
            is_inverted = kind in (Kind.NE, Kind.LT)
        elif a is b and kind is not Kind.LT:  # a test for NaN
            b = math.inf
            mode = "LE"
            is_inverted = kind is Kind.NE
        if not isinstance(a, Op):
            a, b = b, a
            mode = _MIRRORED_MODES.get(mode, mode)
        if isinstance(a, Op) and isinstance(b, Op):
            if dtype != "i32" and kind is not Kind.LT:
                a = self.made_finite(a)
                b = self.made_finite(b)
                dtype = "f32"
            a = self.binary(Kind.SUB, dtype, a, b)
            b = 0 if dtype == "i32" else 0.0
        bits = self.bits(mode, dtype, a, b)
        return self.choose(bits, "f32", float(not is_inverted), float(is_inverted))

    def made_finite(self, x: Op) -> Op:
        """Maps values to finite ones in the same order, so that equal infinities cancel."""
        if is_column(x.shape):
            return self.builder.transpose(self.made_finite(self.builder.transpose(x)))
        own = _Selector(self.builder, x.shape)
        halved = own.binary(Kind.MUL, "f32", self.convert(x, "f32"), 0.5)
        capped = own.binary(Kind.MIN, "f32", halved, _LARGEST)
        return own.binary(Kind.MAX, "f32", capped, -_LARGEST)

    def bits(self, mode: str, dtype: str, a: Value, b: Value) -> Op:
        """Compares `a` with the scalar `b`, and gives a bit for each element."""
        shape = self.shape[0], ceil_div(self.shape[1], 8)
        return self.builder.instruction(Pto("TCMPS", mode), [self.full(a, dtype), b], shape, "u8")

    def choose(self, bits: Op, dtype: str, a: Value, b: Value) -> Op:
        return self.emit("TSEL", dtype, bits, self.full(a, dtype), self.full(b, dtype))

    def select(self, dtype: str, mask: Value, a: Value, b: Value) -> Op:
        if is_known(mask):
            truth = np.broadcast_to(values_of(mask) != 0, self.shape)
            bits = self.builder.constant(np.packbits(truth, axis=1, bitorder="little"), "u8")
        elif isinstance(mask, Op) and self.is_full(mask) and _is_comparison(mask):
            bits, *choices = mask.tiles
            a, b = (a if choice.operands[0] else b for choice in choices)
        else:
            bits = self.bits("NE", "f32", mask, 0.0)
        return self.choose(bits, dtype, a, b)

    def convert(self, x: Op, dtype: str) -> Op:
        """Any conversion, as a chain of the casts that the chip has."""
        if is_column(x.shape) and x.dtype != dtype:
            return self.builder.transpose(self.convert(self.builder.transpose(x), dtype))
        while x.dtype != dtype:
            step = _next_cast(x.dtype, dtype)
            rounding = "TRUNC" if x.dtype in FLOATS and step not in FLOATS else "RINT"
            x = self.builder.instruction(Pto("TCVT", rounding), [x], x.shape, step)
        return x


def _next_cast(old: str, new: str) -> str:
    """The type to cast to next. No step rounds, unless the result would be rounded there too."""
    if (new, old) in INSTRUCTIONS["TCVT"][0].dtypes:
        return new
    if old == "i8" or (old, new) == ("i16", "i8"):
        return "f16"
    return "i16" if new == "i8" and old in ("f32", "i32") else "f32"


def _is_comparison(mask: Op) -> bool:
    """Whether a mask is a choice between two constants, whose bits can be used again."""
    if mask.opcode != "TSEL":
        return False
    return all(x.kind is Kind.FILL and is_known(x) for x in mask.tiles[1:])
