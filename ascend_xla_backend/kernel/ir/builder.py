"""Builders, which append statements to a body."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import count
from typing import Generic, TypeVar

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.operations import (
    COMPARISONS,
    Along,
    Attribute,
    Corner,
    Elements,
    Kind,
    Op,
    Operand,
    Pto,
    Shape,
    Value,
    broadcast_shape,
)
from ascend_xla_backend.program import scalars
from ascend_xla_backend.program.control import Body, Let, M, Statement
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    SIGNATURES,
    AffineExpr,
    FloatVariable,
    Index,
    Scalar,
    Variable,
    as_index,
    wrap_int32,
)

_T = TypeVar("_T")


class ScalarBuilder(Generic[M]):
    """Builds regions and scalar code, in any dialect. It names variables `prefix` and a number."""

    def __init__(self, prefix: str = "s") -> None:
        self.source: Source | None = None  # the line to which new statements are attributed
        self._prefix = prefix
        self._body: list[Statement[M]] = []
        self._lets: ChainMap[tuple[OperandKey, ...], Variable] = ChainMap()
        self._numbers = count()

    def append(self, statement: Statement[M]) -> None:
        self._body.append(statement)

    def region(self, build: Callable[[], None]) -> Body[M]:
        """The statements that `build` appends, as a body of their own."""
        body, _ = self.region_with(build)
        return body

    def region_with(self, build: Callable[[], _T]) -> tuple[Body[M], _T]:
        """The statements that `build` appends, and what it returns."""
        outer_body = self._body
        self._body = []
        self._lets = self._lets.new_child()
        result = build()
        body = tuple(self._body)
        self._body = outer_body
        self._lets = self._lets.parents
        return body, result

    def integer_variable(self, prefix: str = "") -> AffineExpr:
        return scalars.variable(f"{prefix or self._prefix}{next(self._numbers)}")

    def variable(self, is_float: bool) -> Variable:
        return FloatVariable(f"f{next(self._numbers)}") if is_float else self.integer_variable()

    def let(self, name: str, *operands: Scalar | Window) -> Scalar:
        """The result of a scalar operation. It is folded if possible, and else computed once."""
        constants = [wrap_int32(x) for x in operands if isinstance(x, int)]
        if name in INTEGER_OPERATIONS and len(constants) == len(operands):
            return wrap_int32(int(INTEGER_OPERATIONS[name](*constants)))
        key = (name, *map(operand_key, operands))
        if key not in self._lets:
            self._lets[key] = self.variable(gives_float(name, operands))
            self.append(Let(self._lets[key], name, operands, self.source))
        return self._lets[key]

    def index(self, name: str, *operands: Scalar | Window) -> Index:
        """`let`, for an operation that gives an integer."""
        return as_index(self.let(name, *operands))

    def product(self, a: Index, b: Index) -> Index:
        if isinstance(a, int):
            return a * b
        return a * b if isinstance(b, int) else self.index("mul", a, b)

    def from_either_end(self, index: Index, size: int) -> Index:
        """An index in which, as in NumPy, a negative value counts back from `size`."""
        return index + self.index("lt", index, 0) * size

    def unravel(self, index: Index, extents: Sequence[Index]) -> list[Index]:
        """The digits of `index` in a mixed radix, the most significant first."""
        digits: list[Index] = []
        for extent in reversed(extents[1:]):
            if extent == 1:
                digits.insert(0, 0)
            else:
                digits.insert(0, self.index("rem", index, extent))
                index = self.index("div", index, extent)
        return [index, *digits] if extents else []

    def assign(self, target: Variable, value: Scalar) -> None:
        name = "fcopy" if isinstance(target, FloatVariable) else "copy"
        self.append(Let(target, name, (value,), self.source))

    def snapshot(self, cell: Variable) -> Variable:
        """The present value of a variable that is assigned more than once."""
        copy = self.variable(isinstance(cell, FloatVariable))
        self.assign(copy, cell)
        return copy


class Builder(ScalarBuilder[Op]):
    """Builds tile operations, and works out the type of each result."""

    def emit(
        self,
        kind: Kind,
        operands: Sequence[Operand],
        shape: Shape,
        dtype: str,
        attribute: Attribute | None = None,
    ) -> Op:
        op = Op(kind, tuple(operands), shape, dtype, attribute, self.source)
        self.append(op)
        return op

    def copy(self, op: Op, operands: Sequence[Operand] | None = None) -> Op:
        """Emits `op` again, with its own operands or with new ones."""
        operands = op.operands if operands is None else operands
        return self.emit(op.kind, operands, op.shape, op.dtype, op.attribute)

    def instruction(self, pto: Pto, operands: Sequence[Value], shape: Shape, dtype: str) -> Op:
        return self.emit(Kind.PTO, operands, shape, dtype, pto)

    def load(self, window: Window) -> Op:
        return self.emit(Kind.LOAD, [window], window.shape, window.dtype)

    def store(self, window: Window, x: Op) -> None:
        self.emit(Kind.STORE, [window, x], x.shape, x.dtype)

    def store_add(self, window: Window, x: Op) -> None:
        self.emit(Kind.STORE_ADD, [window, x], x.shape, x.dtype)

    def print(self, header: Window, record: Window) -> None:
        self.emit(Kind.PRINT, [header, record], record.shape, record.dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Op:
        rows, columns = values.shape
        elements = Elements(values.astype(NUMPY[dtype]))
        return self.emit(Kind.CONSTANT, [], (rows, columns), dtype, elements)

    def expand(self, x: Value, shape: Shape, dtype: str) -> Op:
        """A scalar, a row or a column as a tile of `shape`."""
        if not isinstance(x, Op):
            return self.emit(Kind.FILL, [x], shape, dtype)
        return x if x.shape == shape else self.emit(Kind.BROADCAST, [x], shape, x.dtype)

    def elementwise(self, kind: Kind, *operands: Value) -> Op:
        """Emits an elementwise operation. The last operand that is a tile gives it its type."""
        tiles = [operand for operand in operands if isinstance(operand, Op)]
        dtype = "f32" if kind in COMPARISONS else tiles[-1].dtype
        return self.emit(kind, operands, broadcast_shape(tiles), dtype)

    def convert(self, x: Op, dtype: str) -> Op:
        return x if x.dtype == dtype else self.emit(Kind.CONVERT, [x], x.shape, dtype)

    def transpose(self, x: Op) -> Op:
        rows, columns = x.shape
        return self.emit(Kind.TRANSPOSE, [x], (columns, rows), x.dtype)

    def reshape(self, x: Op, shape: Shape) -> Op:
        """A view of `x` in another shape. In both, rows must be whole 32-byte blocks."""
        return x if x.shape == shape else self.emit(Kind.RESHAPE, [x], shape, x.dtype)

    def bitcast(self, x: Op, dtype: str) -> Op:
        """The bytes of each row, read as another type."""
        rows, columns = x.shape
        shape = rows, columns * size_of(x.dtype) // size_of(dtype)
        return x if x.dtype == dtype else self.emit(Kind.BITCAST, [x], shape, dtype)

    def unpack(self, x: Op) -> Op:
        rows, columns = x.shape
        return self.emit(Kind.UNPACK, [x], (rows, 2 * columns), "f16")

    def pack(self, x: Op) -> Op:
        rows, columns = x.shape
        return self.emit(Kind.PACK, [x], (rows, columns // 2), "i8")

    def stride(self, x: Op, first: int, step: int) -> Op:
        rows, columns = x.shape
        return self.emit(Kind.STRIDE, [x], (rows, columns // step), x.dtype, Corner(0, first))

    def gather(self, table: Op, positions: Op) -> Op:
        return self.emit(Kind.GATHER, [table, positions], positions.shape, table.dtype)

    def scatter(self, values: Op, positions: Op, shape: Shape) -> Op:
        return self.emit(Kind.SCATTER, [values, positions], shape, values.dtype)

    def slice(self, x: Op, row: int, column: int, rows: int, columns: int) -> Op:
        if (rows, columns) == x.shape:
            return x
        return self.emit(Kind.SLICE, [x], (rows, columns), x.dtype, Corner(row, column))

    def concat(self, parts: Sequence[Op], axis: int) -> Op:
        if len(parts) == 1:
            return parts[0]
        length = sum(part.shape[axis] for part in parts)
        rows, columns = parts[0].shape
        shape = (length, columns) if axis == 0 else (rows, length)
        return self.emit(Kind.CONCAT, parts, shape, parts[0].dtype, Along(axis))

    def reduce(self, kind: Kind, x: Op, axis: int) -> Op:
        if x.shape[axis] == 1:
            return x
        shape = (1, x.shape[1]) if axis == 0 else (x.shape[0], 1)
        return self.emit(kind, [x], shape, x.dtype, Along(axis))

    def matmul(self, a: Op, b: Op) -> Op:
        dtype = "i32" if a.dtype == "i8" else "f32"
        return self.emit(Kind.MATMUL, [a, b], (a.shape[0], b.shape[1]), dtype)

    def extract(self, x: Op) -> Variable:
        """Moves a 1x1 tile to a new variable."""
        target = self.variable(x.dtype in FLOATS)
        self.emit(Kind.EXTRACT, [target, x], x.shape, x.dtype)
        return target


OperandKey = Operand | Attribute | str | bytes | None


def operand_key(operand: Operand | Attribute | None) -> OperandKey:
    """A dictionary key that tells apart what Python calls equal, such as 0, 0.0 and -0.0."""
    if isinstance(operand, Elements):
        return operand.array.tobytes()
    return operand.hex() if isinstance(operand, float) else operand


def gives_float(name: str, operands: Sequence[Scalar | Window]) -> bool:
    """Whether a scalar operation's result is a float32, and not an integer."""
    if isinstance(operands[0], Window):
        return operands[0].dtype in FLOATS
    return SIGNATURES[name].startswith("f")
