"""Paged attention on the native kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.library import call, row_table
from ling_jax.kernels.rows import Rows


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    value_channels: range,
    scale: float,
    ways: int,
) -> tuple[Array, Array]:
    """Computes what `xla.attend` does. Padding tokens give zeros."""
    tokens, heads, _ = q.shape
    shapes = (tokens, heads, len(value_channels)), (tokens, heads)
    arrays = q.astype(jnp.float32), pages, row_table(rows), page_table
    attributes: Any = {
        "value_start": np.int64(value_channels.start),
        "scale": np.float32(scale),
        "ways": np.int64(ways),
        "is_narrow": q.dtype == jnp.bfloat16,
    }
    output, log_sum_exp = call("Attend", shapes, *arrays, **attributes)
    return output, log_sum_exp
