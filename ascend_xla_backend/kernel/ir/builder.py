"""Appends statements to a body."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.tiles import COMPARISONS, Op, Shape, Value
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program import scalars
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import AffineExpr, FloatVariable, Index, Scalar

_T = TypeVar("_T")
_Variable = TypeVar("_Variable", bound=AffineExpr | FloatVariable)


class Builder:
    def __init__(self, prefix: str = "s") -> None:
        """Variables are named by `prefix` and a number."""
        self._prefix = prefix
        self.source: Source | None = None
        self._body: list[Any] = []
        self._lets: ChainMap[Any, AffineExpr | FloatVariable] = ChainMap()
        self._numbers = count()

    def append(self, statement: object) -> None:
        self._body.append(statement)

    def region(self, build: Callable[[], object]) -> Body:
        """The statements that `build` appends, as a body of their own."""
        return self.region_with(build)[0]

    def region_with(self, build: Callable[[], _T]) -> tuple[Body, _T]:
        """The same, and what `build` returns."""
        outer = self._body, self._lets
        self._body, self._lets = [], self._lets.new_child()
        result = build()
        body = tuple(self._body)
        self._body, self._lets = outer
        return body, result

    # Scalars

    def integer_variable(self, prefix: str = "") -> AffineExpr:
        return scalars.variable(f"{prefix or self._prefix}{next(self._numbers)}")

    def variable(self, real: bool) -> AffineExpr | FloatVariable:
        return FloatVariable(f"f{next(self._numbers)}") if real else self.integer_variable()

    def let(self, name: str, *operands: Scalar | Window) -> Scalar:
        """The result of a scalar operation, computed once."""
        if name in scalars.INTEGER_OPERATIONS and all(isinstance(x, int) for x in operands):
            folded = scalars.INTEGER_OPERATIONS[name](*map(scalars.wrap_int32, operands))  # type: ignore[arg-type]
            return scalars.wrap_int32(int(folded))
        key = name, *map(operand_key, operands)
        if key not in self._lets:
            first = operands[0]
            real = (
                first.dtype in FLOATS
                if isinstance(first, Window)
                else scalars.SIGNATURES[name][0] == "f"
            )
            self._lets[key] = self.variable(real)
            self.append(Let(self._lets[key], name, operands, self.source))
        return self._lets[key]

    def index(self, name: str, *operands: Scalar | Window) -> Index:
        result = self.let(name, *operands)
        assert isinstance(result, int | AffineExpr)
        return result

    def product(self, a: Index, b: Index) -> Index:
        if isinstance(a, int):
            return a * b
        return a * b if isinstance(b, int) else self.index("mul", a, b)

    def from_either_end(self, index: Index, size: int) -> Index:
        """A negative index counts back from `size`, as in NumPy."""
        return index + self.index("lt", index, 0) * size

    def unravel(self, index: Index, extents: Sequence[Index]) -> list[Index]:
        """The digits of `index`, the most significant first."""
        digits: list[Index] = []
        for extent in reversed(extents[1:]):
            digits.insert(0, 0 if extent == 1 else self.index("rem", index, extent))
            index = index if extent == 1 else self.index("div", index, extent)
        return [index, *digits] if extents else []

    def assign(self, target: AffineExpr | FloatVariable, value: Scalar) -> None:
        name = "fcopy" if isinstance(target, FloatVariable) else "copy"
        self.append(Let(target, name, (value,), self.source))

    def snapshot(self, cell: _Variable) -> _Variable:
        """The present value of a variable that is assigned more than once."""
        copy = self.variable(isinstance(cell, FloatVariable))
        self.assign(copy, cell)
        return cast(_Variable, copy)

    # Tiles

    def emit(
        self, name: str, operands: Sequence[Any], shape: Shape, dtype: str, attribute: Any = None
    ) -> Op:
        op = Op(name, tuple(operands), shape, dtype, attribute, self.source)
        self.append(op)
        return op

    def copy(self, op: Op, operands: Sequence[Any] | None = None) -> Op:
        operands = op.operands if operands is None else operands
        return self.emit(op.name, operands, op.shape, op.dtype, op.attribute)

    def load(self, window: Window) -> Op:
        return self.emit("load", [window], window.shape, window.dtype)

    def store(self, window: Window, x: Op) -> None:
        self.emit("store", [window, x], x.shape, x.dtype)

    def constant(self, values: np.ndarray, dtype: str) -> Op:
        rows, columns = values.shape
        return self.emit("constant", [], (rows, columns), dtype, values.astype(NUMPY[dtype]))

    def expand(self, x: Value, shape: Shape, dtype: str) -> Op:
        """A scalar, a row or a column as a tile of `shape`."""
        if not isinstance(x, Op):
            return self.emit("fill", [x], shape, dtype)
        return x if x.shape == shape else self.emit("broadcast", [x], shape, x.dtype)

    def elementwise(self, name: str, *operands: Value) -> Op:
        """At least one operand, and for `select` one of the choices, must be a tile."""
        tiles = [operand for operand in operands if isinstance(operand, Op)]
        shape = max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)
        return self.emit(name, operands, shape, "f32" if name in COMPARISONS else tiles[-1].dtype)

    def convert(self, x: Op, dtype: str) -> Op:
        return x if x.dtype == dtype else self.emit("convert", [x], x.shape, dtype)

    def transpose(self, x: Op) -> Op:
        return self.emit("transpose", [x], (x.shape[1], x.shape[0]), x.dtype)

    def slice(self, x: Op, row: int, column: int, rows: int, columns: int) -> Op:
        if (rows, columns) == x.shape:
            return x
        return self.emit("slice", [x], (rows, columns), x.dtype, (row, column))

    def concat(self, parts: Sequence[Op], axis: int) -> Op:
        if len(parts) == 1:
            return parts[0]
        length, (rows, columns) = sum(part.shape[axis] for part in parts), parts[0].shape
        shape = (length, columns) if axis == 0 else (rows, length)
        return self.emit("concat", parts, shape, parts[0].dtype, axis)

    def reduce(self, name: str, x: Op, axis: int) -> Op:
        if x.shape[axis] == 1:
            return x
        shape = (1, x.shape[1]) if axis == 0 else (x.shape[0], 1)
        return self.emit(name, [x], shape, x.dtype, axis)

    def matmul(self, a: Op, b: Op) -> Op:
        dtype = "i32" if a.dtype == "i8" else "f32"
        return self.emit("matmul", [a, b], (a.shape[0], b.shape[1]), dtype)

    def extract(self, x: Op) -> AffineExpr | FloatVariable:
        target = self.variable(x.dtype in FLOATS)
        self.emit("extract", [target, x], x.shape, x.dtype)
        return target


def operand_key(operand: object) -> object:
    """Tells apart what Python calls equal, such as 0, 0.0 and -0.0."""
    if isinstance(operand, np.ndarray):
        return operand.tobytes()
    return operand.hex() if isinstance(operand, float) else operand
