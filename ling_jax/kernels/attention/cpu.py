"""Paged latent attention on the native kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.library import call, row_table
from ling_jax.kernels.rows import Rows


def attend(
    q: Array, pages: Array, rows: Rows, page_table: Array, rank: int, scale: float
) -> tuple[Array, Array]:
    """As `xla.attend`."""
    shapes = (*q.shape[:2], rank), q.shape[:2]
    arrays = q.astype(jnp.float32), pages, row_table(rows), page_table
    output, log_sum_exp = call("Attend", shapes, *arrays, scale=np.float32(scale))
    return output, log_sum_exp
