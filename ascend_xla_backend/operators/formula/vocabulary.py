"""All that a formula may name. None of it reads a file, and none takes long to trace."""

import ast
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn
from jax.typing import DTypeLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Function, PyTree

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


def _arange(size: int, dtype: DTypeLike = jnp.int32) -> Array:
    return lax.iota(dtype, size)


def _pad(x: Array, pad_width: PyTree, constant_values: float = 0) -> Array:
    return jnp.pad(x, pad_width, constant_values=constant_values)


def _repeat(x: Array, repeats: int, axis: int) -> Array:
    return jnp.repeat(x, int(repeats), axis)


def _roll(x: Array, shift: int, axis: int) -> Array:
    return jnp.roll(x, int(shift), int(axis))


def _split(x: Array, parts: int | tuple[int, ...], axis: int = 0) -> tuple[Array, ...]:
    if not isinstance(parts, tuple) and parts > MAX_PARTS:
        raise AscendError(
            f"`split` makes at most {MAX_PARTS} parts.", fix="Reshape the array instead."
        )
    return tuple(jnp.split(x, parts, axis))


def _scan(step: Function, init: PyTree, xs: PyTree, reverse: bool = False) -> PyTree:
    """Scans without `length`, so that it runs only as long as an array."""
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
OPERATORS: dict[type, Function] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
