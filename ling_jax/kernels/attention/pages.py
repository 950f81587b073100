"""The paged latent cache: [pages, page size, latent + rotary]."""

import jax.numpy as jnp
from jax import Array

from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import to_storage


def append_latents(pages: Array, latents: Array, rows: Rows, page_table: Array) -> Array:
    """Writes a step's latents [tokens, width] after those that each row already has."""
    row, offset, real = rows.locate(latents.shape[0])
    logical_page, within = jnp.divmod(rows.positions[row] + offset, pages.shape[1])
    page = jnp.where(real, page_table[row, logical_page], pages.shape[0])
    return pages.at[page, within].set(to_storage(latents), mode="drop")
