"""Evaluates operations on tiles that are known at compile time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascend_xla_backend.kernel.ir.tiles import Op, Shape
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, -1, abs(a) // np.maximum(abs(b), 1) * np.sign(a) * np.sign(b))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide,
    "max": np.maximum, "min": np.minimum, "abs": np.abs,
    "exp": np.exp, "log": np.log, "sqrt": np.sqrt,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "rem": lambda a, b: a - b * _divide(a, b),
    "shl": lambda a, b: np.where((b >= 0) & (b < 32), a << (b & 31), 0),
    "shr": lambda a, b: a >> np.where((b >= 0) & (b < 32), b, 31),
    "select": np.where, "convert": np.asarray, "broadcast": np.asarray, "transpose": np.transpose,
}  # fmt: skip


def is_known(value: object) -> bool:
    if isinstance(value, Op):
        return value.name == "constant" or (value.name == "fill" and is_known(value.operands[0]))
    return isinstance(value, int | float)


def values_of(value: Any) -> np.ndarray:
    """A known value as float32 or int64, either of which holds it exactly."""
    if not isinstance(value, Op):
        return np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
    held = value.attribute if value.name == "constant" else values_of(value.operands[0])
    wide = np.asarray(held, np.float32 if value.dtype in FLOATS else np.int64)
    return np.broadcast_to(wide, value.shape)


def fold(
    name: str, operands: Sequence[Any], shape: Shape, dtype: str, attribute: Any
) -> np.ndarray | None:
    """The operation's values, if they can be computed now."""
    if not operands or not all(map(is_known, operands)):
        return None
    arrays = [values_of(operand) for operand in operands]
    with np.errstate(all="ignore"):
        if name in _ELEMENTWISE:
            result = _ELEMENTWISE[name](*arrays)
        elif name == "slice":
            result = arrays[0][attribute[0] :, attribute[1] :][: shape[0], : shape[1]]
        elif name == "concat":
            result = np.concatenate(arrays, attribute)
        elif name in ("sum", "amax"):
            result = getattr(np, name)(arrays[0], attribute, keepdims=True)
        else:
            return None
        if result.dtype.kind == "f" and dtype not in FLOATS:  # XLA saturates, and makes NaN zero
            limits = np.iinfo(NUMPY[dtype])
            result = np.nan_to_num(result.astype(np.float64)).clip(limits.min, limits.max)
        return np.broadcast_to(result.astype(NUMPY[dtype]), shape)
