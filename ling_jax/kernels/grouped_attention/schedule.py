"""Chooses the tiles of the grouped-query attention kernel."""

from jax import Array

from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import Key


def tuning_key(q: Array, pages: Array, rows: Rows) -> Key:
    """Returns the kernel's name and the shape under which its tuned schedule is stored."""
    tokens, heads, width = q.shape
    _, page_size, kv_heads, _ = pages.shape
    shape = {
        "tokens": rows.count if rows.is_decode else tokens,
        "heads": heads,
        "kv_heads": kv_heads,
        "width": width,
        "page": page_size,
        "dtype": q.dtype.name,
    }
    return "gqa_decode" if rows.is_decode else "gqa_prefill", shape


def default_schedule(pages: Array, rows: Rows, page_table: Array) -> AttentionSchedule:
    return AttentionSchedule()
