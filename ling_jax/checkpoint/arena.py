"""Allocates the host memory into which weights are read."""

import math

import numpy as np

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer so aligned without copying it
_SLAB_BYTES = 64 << 20
_LARGEST_SHARED = _SLAB_BYTES // 8  # so that little is left unused at the end of a slab


class Arena:
    """Places small arrays side by side in large slabs, which last while any of their arrays does.

    NumPy asks Linux for huge pages only from 4 MiB up. Decoding reads every weight for each token,
    and on small pages much of that time goes to translating addresses.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialised array, as `aligned_empty` does."""
        size = math.prod(shape) * dtype.itemsize
        if size > _LARGEST_SHARED:
            return aligned_empty(shape, dtype)
        if size > len(self._free):
            self._free = aligned_empty((_SLAB_BYTES,), np.dtype(np.uint8))
        array = self._free[:size].view(dtype).reshape(shape)
        self._free = self._free[size + -size % _ALIGNMENT :]
        return array


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array with memory of its own, which XLA can adopt."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
