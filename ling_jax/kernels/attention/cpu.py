"""Paged latent attention on the native kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.library import call, row_table
from ling_jax.kernels.rows import Rows


def attend(
    q: Array, pages: Array, rows: Rows, page_table: Array, rank: int, scale: float, ways: int
) -> tuple[Array, Array]:
    """As `xla.attend`."""
    shapes = (*q.shape[:2], rank), q.shape[:2]
    arrays = q.astype(jnp.float32), pages, row_table(rows), page_table
    attributes: Any = {"scale": np.float32(scale), "ways": np.int64(ways)}
    output, log_sum_exp = call("Attend", shapes, *arrays, **attributes)
    return output, log_sum_exp
