"""The layout of an attention cache's pages.

A pool is [pages, page_size, kv_heads, channels], or [pages, page_size, channels] if all query heads
share one entry for each token. An entry's first channels are its key, which is as wide as a query.
Its value is the range `value_channels`, which may overlap the key.
"""

from jax import Array


def count_kv_heads(pages: Array) -> int:
    return pages.shape[2] if pages.ndim == 4 else 1


def as_slice(channels: range) -> slice:
    """Converts a range of channels, which unlike a slice can be a static argument of `jit`."""
    return slice(channels.start, channels.stop)
