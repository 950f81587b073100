"""Paged attention with all of its scores at once, which JAX can differentiate."""

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from ling_jax.errors import LingError
from ling_jax.kernels.attention.pages import as_slice, count_kv_heads
from ling_jax.kernels.attention.softmax import NO_PEAK
from ling_jax.kernels.dense.xla import contract
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import from_storage


def attend(
    q: Array,
    pages: Array,
    rows: Rows,
    page_table: Array,
    value_channels: range,
    scale: float,
    ways: int = 1,
) -> tuple[Array, Array]:
    """Computes what `xla.attend` does, for rows with a stride."""
    if rows.stride is None:
        raise LingError(
            "Attention cannot be differentiated over a ragged batch. Pad the sequences to one "
            "length, and give that as the rows' stride."
        )
    page_size, kv_heads = pages.shape[1], count_kv_heads(pages)
    q = rearrange(q, "(row t) (kv group) width -> row kv t group width", t=rows.stride, kv=kv_heads)
    entries = from_storage(pages[page_table]).reshape(rows.count, -1, kv_heads, pages.shape[-1])
    page, offset = jnp.divmod(jnp.arange(entries.shape[1]), page_size)
    key_position = page * ways * page_size + offset
    is_written = key_position < (rows.positions + rows.lengths)[:, None]
    entries = jnp.where(is_written[..., None, None], entries, 0)
    keys = entries[..., : q.shape[-1]]
    values = entries[..., as_slice(value_channels)]
    position = rows.positions[:, None] + jnp.arange(rows.stride)

    scores = contract("rktgw,rskw->rktgs", q, keys, q.dtype) * scale
    scores = jnp.where(key_position <= position[:, None, :, None, None], scores, -jnp.inf)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=NO_PEAK))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)  # for a token that sees no key
    output = contract("rktgs,rskc->rktgc", weights, values, q.dtype) / total
    by_token = "row kv t group n -> (row t) (kv group) n"
    return rearrange(output, by_token), rearrange(peak + jnp.log(total), by_token)[..., 0]
