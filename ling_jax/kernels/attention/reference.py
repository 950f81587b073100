"""Latent attention with all of its scores at once. Differentiable."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import from_storage


def attend(
    q: Array, pages: Array, rows: Rows, page_table: Array, rank: int, scale: float
) -> tuple[Array, Array]:
    """As `xla.attend`, for rows with a stride."""
    q = rearrange(q, "(row t) head width -> row t head width", row=rows.count)
    keys = rearrange(from_storage(pages[page_table]), "row page t width -> row (page t) width")
    key_position = jnp.arange(keys.shape[1])
    written = key_position < (rows.positions + rows.lengths)[:, None]
    keys = jnp.where(written[..., None], keys, 0)
    position = rows.positions[:, None] + jnp.arange(q.shape[1])

    scores = contract("rthw,rsw->rths", q, keys, q.dtype) * scale
    scores = jnp.where(key_position <= position[..., None, None], scores, -jnp.inf)
    output = contract("rths,rsc->rthc", jax.nn.softmax(scores), keys[..., :rank], q.dtype)
    return (
        rearrange(output, "row t head rank -> (row t) head rank"),
        rearrange(jax.nn.logsumexp(scores, axis=-1), "row t head -> (row t) head"),
    )
