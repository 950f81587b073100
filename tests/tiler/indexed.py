"""Functions that index by data, with their arguments. An int32 argument is a shape and a range."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.tiler.support import Integers


def as_bits(x):
    return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)


def page_write(pages, entries, page, within):
    pages, entries = (lax.bitcast_convert_type(x, jnp.uint32) for x in (pages, entries * 2))
    return pages.at[page, within].set(entries, mode="drop")


def combine(outputs, places, weights):
    return jnp.where(places[..., None] >= 0, outputs[places] * weights[..., None], 0).sum(1)


def swap_slots(pool, slots, x):
    old = pool[slots]
    pool = pool.at[slots].set(old * 2 + x)
    return pool, pool[0] + old


def windows(x, starts):
    return jax.vmap(lambda start: lax.dynamic_slice(x, start, (3, 20)))(starts)


def each_row(x, starts, update):
    return jax.vmap(lambda x, start, y: lax.dynamic_update_slice(x, y, (start, 0)))(
        x, starts, update
    )


def changed_widths(x):
    parts = lax.bitcast_convert_type(x, jnp.uint8)
    return parts, lax.bitcast_convert_type(parts[..., :2], jnp.int16)


IDS = Integers((11,), -25, 25)  # with repeats, and some out of range

INDEXED = {
    "embedding": (lambda t, i: jnp.exp(t)[i] * 2, (19, 40), Integers((3, 7), -19, 19)),
    "filled rows": (lambda t, i: t.at[i].get(mode="fill", fill_value=7), (19, 3, 20), IDS),
    "combine": (combine, (30, 40), Integers((9, 3), -1, 30), (9, 3)),
    "elements": (lambda t, i, j: t[i, j] + t[0, i], (19, 21), IDS, IDS),
    "columns": (lambda t, i: t[:, i], (5, 21), IDS),
    "along": (lambda t, i: jnp.take_along_axis(t * 2, i, 1), (9, 21), Integers((9, 4), 0, 21)),
    "far": (lambda t, i: jnp.take_along_axis(t, i, 1), (9, 3000), Integers((9, 1), 0, 3000)),
    "regrouped": (lambda t, i: t.swapaxes(1, 2).reshape(2, 12, 20)[:, i], (2, 3, 4, 20), IDS),
    "gathered matmul": (lambda t, i, w: t[i] @ w, (19, 32), Integers((21,), 0, 19), (32, 17)),
    "chosen matrix": (lambda x, w, i: x @ w[i], (9, 32), (4, 32, 17), Integers((), 0, 4)),
    "windows": (windows, (13, 29), Integers((5, 2), -2, 14)),
    "dynamic slice": (lambda x, i: lax.dynamic_slice_in_dim(x, i[0], 7, 1) + 1, (13, 19), IDS),
    "dynamic update": (
        lambda x, y, i: lax.dynamic_update_slice(x, y * 2, (i[0], i[1])), (13, 19), (7, 9), IDS
    ),
    "update each row": (each_row, (3, 9, 20), Integers((3,), 0, 9), (3, 2, 20)),
    "set rows": (lambda x, i, y: x.at[i].set(y + 1), (19, 40), IDS, (11, 40)),
    "add rows": (lambda x, i, y: x.at[i].add(y, mode="clip"), (19, 40), IDS, (11, 40)),
    "max elements": (lambda x, i, y: x.at[i, i // 2].max(y), (19, 9), IDS, (11,)),
    "set computed": (lambda x, i, y: (x * 2).at[i].set(y) + 1, (19, 20), IDS, (11, 20)),
    "page write": (page_write, (19, 4, 40), (11, 40), IDS, Integers((11,), 0, 4)),
    "swap slots": (swap_slots, (19, 3, 20), Integers((2,), 0, 19), (3, 20)),
    "segment sum": (lambda x, i: jax.ops.segment_sum(x, i, 9), (11, 20), IDS),
    "bincount": (lambda i: jnp.bincount(i, length=20), Integers((70,), 0, 25)),
    "inverse": (lambda i: jnp.zeros_like(i).at[jnp.argsort(i)].set(np.arange(11)), IDS),
    "sort": (lambda x, i: lax.sort((i, x), 0, num_keys=2), (11,), IDS),
    "sort down": (lambda x: (jnp.sort(x, 0), jnp.argsort(-x, 1)), (13, 19)),
    "integer cumsum": (lambda i: jnp.cumsum(i) - i, IDS),
    "bits": (lambda x: lax.bitcast_convert_type(as_bits(x) + 1, jnp.bfloat16) * 2, (13, 19)),
    "changed widths": (changed_widths, (13, 19)),
}  # fmt: skip
