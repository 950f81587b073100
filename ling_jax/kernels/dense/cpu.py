"""Dense products on the native kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.dense.operands import quantise_blocks
from ling_jax.kernels.library import call, matrix_operands
from ling_jax.kernels.weight import InputQuantisation, Weight


def project(x: Array, weights: Sequence[Weight], dtype: jnp.dtype) -> list[Array]:
    """Multiplies x by matrices in panels, of one format.

    One call keeps the threads busier than several.
    """
    if not all(weight.inputs.is_default for weight in weights):
        return [_project_rounded(x, weight, dtype) for weight in weights]
    arrays, attributes = matrix_operands(weights, dtype)
    shapes = [(len(x), weight.shape[0]) for weight in weights]
    return list(call("Project", shapes, x.astype(jnp.float32), *arrays, **attributes))


def _project_rounded(x: Array, weight: Weight, dtype: jnp.dtype) -> Array:
    """Multiplies the values that W8A8's inputs stand for, as it would for any int8 matrix.

    The native W8A8 kernel has neither static scales nor zero points.
    """
    rounded = _quantise_and_restore(x, weight)
    as_int8 = replace(weight, format="int8", inputs=InputQuantisation())
    return project(rounded, [as_int8], dtype)[0]


@jax.jit
def _quantise_and_restore(x: Array, weight: Weight) -> Array:
    rows = quantise_blocks(x, weight)
    steps = rows.values.astype(jnp.int32)
    if rows.zero_point is not None:
        steps -= rows.zero_point
    return (steps * rows.scale).reshape(x.shape)


def project_heads(x: Array, matrices: Array, rows: range, sums_rows: bool) -> Array:
    """Computes `api.project_heads`, with `matrices` [heads, all rows, columns]."""
    shape = *x.shape[:2], matrices.shape[2] if sums_rows else len(rows)
    attributes: Any = {"first_row": np.int64(rows.start), "sums_rows": sums_rows}
    return call("ProjectHeads", [shape], x.astype(jnp.float32), matrices, **attributes)[0]
