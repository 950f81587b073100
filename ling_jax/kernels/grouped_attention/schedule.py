"""Chooses the tiles of the grouped-query attention kernel."""

from jax import Array

from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.tuned import Key

_CORE_GROUPS = 20  # of the 910B3, each with a cube and two vector cores
_PAGES_IN_A_STEP = 4
_MOST_SPLITS = 8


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
    """Returns the schedule for a shape that has not been tuned.

    Decoding splits the context until the vector cores have work, as far as its length allows.
    """
    kv_heads = pages.shape[2]
    most_pages = page_table.shape[1]
    if not rows.is_decode:
        return AttentionSchedule(query_rows=64, pages=min(most_pages, _PAGES_IN_A_STEP))
    # Splits come in pairs, since two vector cores share a cube only if they branch alike.
    pairs = min(_CORE_GROUPS // (rows.count * kv_heads), most_pages // 4, _MOST_SPLITS // 2)
    splits = 2 * max(pairs, 1)
    return AttentionSchedule(pages=min(-(-most_pages // splits), _PAGES_IN_A_STEP), splits=splits)
