"""Dense products on the native kernels."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.library import call, matrix_operands
from ling_jax.kernels.weight import Weight


def project(x: Array, weights: Sequence[Weight], dtype: jnp.dtype) -> list[Array]:
    """Multiplies x by matrices in panels, of one format.

    One call keeps the threads busier than several.
    """
    arrays, attributes = matrix_operands(weights, dtype)
    shapes = [(len(x), weight.shape[0]) for weight in weights]
    return list(call("Project", shapes, x.astype(jnp.float32), *arrays, **attributes))


def project_heads(x: Array, matrices: Array, rows: range, sums_rows: bool) -> Array:
    """Computes `api.project_heads`, with `matrices` [heads, all rows, columns]."""
    shape = *x.shape[:2], matrices.shape[2] if sums_rows else len(rows)
    attributes: Any = {"first_row": np.int64(rows.start), "sums_rows": sums_rows}
    return call("ProjectHeads", [shape], x.astype(jnp.float32), matrices, **attributes)[0]
