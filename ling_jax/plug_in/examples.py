"""Example arguments of the plug-in's functions, for the checker and the timing model.

Those need only what controls addresses and branches, so the other arrays are None.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ling_jax.kernels.delta_rule.packed.recurrent import LINE
from ling_jax.plug_in.kernels import CAPACITY, KdaShape


def chunked_arguments(lengths: Sequence[int], chunk: int) -> list[ArrayLike | None]:
    chunks = (sum(lengths) + len(lengths) * (chunk - 1)) // chunk
    return [*_batch(lengths), np.int32(chunks), None]


def recurrent_arguments(lengths: Sequence[int], shape: KdaShape) -> list[ArrayLike | None]:
    """Each token has a slot of its own, and each sequence starts from its first."""
    columns = max(lengths)
    slots = range(1, 1 + len(lengths) * columns)
    layout = slots.stop, shape.heads * shape.head_dim**2 // LINE, columns
    indices = _padded(slots, CAPACITY.sequences * CAPACITY.columns)
    accepted = np.ones(CAPACITY.sequences, np.int32)
    return [*_batch(lengths), np.array(layout, np.int32), indices, accepted, None]


def _batch(lengths: Sequence[int]) -> list[ArrayLike | None]:
    counts = np.int32(len(lengths)), np.int32(sum(lengths))
    cu_seqlens = _padded(np.cumsum([0, *lengths]).tolist(), CAPACITY.sequences + 1)
    settings = np.ones(2, np.float32)
    return [*counts, cu_seqlens, settings, *[None] * 5]


def _padded(values: Sequence[int], size: int) -> np.ndarray:
    return np.pad(np.array(values, np.int32), (0, size - len(values)))
