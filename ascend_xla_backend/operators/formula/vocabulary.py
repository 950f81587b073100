"""All that a formula may name. None of it reads a file, and none takes long to trace."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from ascend_xla_backend.errors import AscendError

MAX_PARTS = 64

_NUMPY = """abs all amax amin any argmax argmin broadcast_to ceil clip concatenate cumprod cumsum
dot einsum exp exp2 expand_dims expm1 flip floor full full_like isfinite isnan log log1p log2
logaddexp logical_and logical_not logical_or matmul max maximum mean min minimum moveaxis
ones ones_like outer power prod reciprocal reshape round sign sqrt square squeeze stack std
sum swapaxes take take_along_axis tanh transpose tril triu var where zeros zeros_like
float32 float16 bfloat16 int32 int8 inf pi e newaxis"""
_NN = """elu gelu leaky_relu log_sigmoid log_softmax logsumexp one_hot relu sigmoid silu softmax
softplus swish"""
_LAX = "conv_general_dilated cummax cummin erf rsqrt top_k"


def _arange(size: int, dtype: Any = jnp.int32) -> Any:
    return lax.iota(dtype, size)


def _pad(x: Any, pad_width: Any, constant_values: float = 0) -> Any:
    return jnp.pad(x, pad_width, constant_values=constant_values)


def _repeat(x: Any, repeats: int, axis: int) -> Any:
    return jnp.repeat(x, int(repeats), axis)


def _roll(x: Any, shift: int, axis: int) -> Any:
    return jnp.roll(x, int(shift), int(axis))


def _split(x: Any, parts: Any, axis: int = 0) -> tuple[Any, ...]:
    if not isinstance(parts, tuple) and parts > MAX_PARTS:
        raise AscendError(f"`split` makes at most {MAX_PARTS} parts. Reshape the array instead.")
    return tuple(jnp.split(x, parts, axis))


def _scan(step: Any, init: Any, xs: Any, reverse: bool = False) -> Any:
    """It has no `length`, so it runs only as long as an array."""
    return lax.scan(step, init, xs, reverse=reverse)


NAMES: dict[str, Any] = {
    **{f"jnp.{name}": getattr(jnp, name) for name in _NUMPY.split()},
    **{f"nn.{name}": getattr(nn, name) for name in _NN.split()},
    **{f"lax.{name}": getattr(lax, name) for name in _LAX.split()},
    **{f"jnp.{f.__name__[1:]}": f for f in (_arange, _pad, _repeat, _roll, _split)},
    "lax.scan": _scan,
    "abs": abs,
    "len": len,
}
PROPERTIES = frozenset("T dtype mT ndim shape size".split())
METHODS = frozenset(
    "all any argmax argmin astype clip cumsum max mean min prod reshape squeeze std sum swapaxes "
    "transpose var".split()
)
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
