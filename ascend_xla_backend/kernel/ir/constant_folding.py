"""Constant folding: evaluates operations on tiles that are known at compile time."""

from collections.abc import Callable

import numpy as np

from ascend_xla_backend.kernel.ir.operations import REDUCTIONS, VIEWS, Kind, Op, Operand, Value
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, size_of
from ascend_xla_backend.program.scalars import wrap_int32


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integer division rounds towards zero, and gives -1 for a zero divisor, as XLA's does."""
    if a.dtype.kind == "f":
        return a / b
    magnitude = abs(a) // np.maximum(abs(b), 1)
    return np.where(b == 0, -1, magnitude * np.sign(a) * np.sign(b))


_EVALUATORS: dict[Kind, Callable[..., np.ndarray]] = {
    Kind.ADD: np.add,
    Kind.SUB: np.subtract,
    Kind.MUL: np.multiply,
    Kind.DIV: _divide,
    Kind.MAX: np.maximum,
    Kind.MIN: np.minimum,
    Kind.AND: np.bitwise_and,
    Kind.OR: np.bitwise_or,
    Kind.XOR: np.bitwise_xor,
    Kind.SHL: lambda a, b: np.where((b >= 0) & (b < 32), a << (b & 31), 0),
    Kind.SHR: lambda a, b: a >> np.where((b >= 0) & (b < 32), b, 31),
    Kind.REM: lambda a, b: a - b * _divide(a, b),
    Kind.EQ: np.equal,
    Kind.NE: np.not_equal,
    Kind.LT: np.less,
    Kind.LE: np.less_equal,
    Kind.SELECT: np.where,
    Kind.ABS: np.abs,
    Kind.EXP: np.exp,
    Kind.LOG: np.log,
    Kind.SQRT: np.sqrt,
    Kind.CONVERT: np.asarray,
    Kind.FLOOR: np.floor,
    Kind.CEIL: np.ceil,
    Kind.ROUND: np.rint,
    Kind.BROADCAST: np.asarray,
    Kind.TRANSPOSE: np.transpose,
}
_FOLDABLE = frozenset({*_EVALUATORS, *VIEWS, Kind.SHR_LOGICAL, Kind.CONCAT, *REDUCTIONS})


def is_known(operand: Operand) -> bool:
    """Whether an operand is a compile-time constant."""
    if not isinstance(operand, Op):
        return isinstance(operand, int | float)
    if operand.kind is Kind.FILL:
        return is_known(operand.operands[0])
    return operand.kind is Kind.CONSTANT


def values_of(value: Value) -> np.ndarray:
    """A compile-time constant as float32 or int64, either of which holds it exactly."""
    if not isinstance(value, Op):
        if isinstance(value, int):
            return np.asarray(wrap_int32(value), np.int64)
        return np.asarray(value, np.float32)
    held = value.elements if value.kind is Kind.CONSTANT else values_of(value.values[0])
    wide = np.asarray(held, np.float32 if value.dtype in FLOATS else np.int64)
    return np.broadcast_to(wide, value.shape)


def fold(op: Op) -> np.ndarray | None:
    """The operation's values, if they can be computed now."""
    if op.kind not in _FOLDABLE or op.dtype == "u8" or not all(map(is_known, op.operands)):
        return None
    if op.kind is Kind.BITCAST:
        held = values_of(op.input).astype(NUMPY[op.input.dtype])
        return np.ascontiguousarray(held).view(NUMPY[op.dtype])
    with np.errstate(all="ignore"):
        result = _evaluate(op, [values_of(x) for x in op.values])
        if result.dtype.kind == "f" and op.dtype not in FLOATS:  # XLA saturates, and NaN gives 0
            limits = np.iinfo(NUMPY[op.dtype])
            result = np.nan_to_num(result.astype(np.float64)).clip(limits.min, limits.max)
        return np.broadcast_to(result.astype(NUMPY[op.dtype]), op.shape)


def _evaluate(op: Op, arrays: list[np.ndarray]) -> np.ndarray:
    if op.kind is Kind.SLICE:
        row, column = op.corner
        rows, columns = op.shape
        return arrays[0][row : row + rows, column : column + columns]
    if op.kind is Kind.RESHAPE:
        return arrays[0].reshape(op.shape)
    if op.kind is Kind.SHR_LOGICAL:
        unsigned = arrays[0] % 2 ** (8 * size_of(op.dtype))
        return unsigned >> np.where(arrays[1] // 32 == 0, arrays[1], 32)
    if op.kind is Kind.CONCAT:
        return np.concatenate(arrays, op.axis)
    if op.kind is Kind.SUM:
        return arrays[0].sum(op.axis, keepdims=True)
    if op.kind is Kind.AMAX:
        return arrays[0].max(op.axis, keepdims=True)
    return _EVALUATORS[op.kind](*arrays)
