"""The memory into which weights are read."""

import numpy as np

from ling_jax.checkpoint.arena import Arena


def test_arrays_are_aligned_and_never_overlap():
    arena = Arena()
    shapes = [(3, 5), (1,), (2**21, 3), (7,), *[(2**21 - 1,)] * 9, (2, 2)]  # more than one slab
    arrays = [arena.empty(shape, np.dtype(np.int32)) for shape in shapes]
    for number, array in enumerate(arrays):
        array[...] = number
    assert [array.shape for array in arrays] == shapes
    assert all(array.ctypes.data % 64 == 0 for array in arrays)
    assert all((array == number).all() for number, array in enumerate(arrays))


def test_small_arrays_lie_side_by_side():
    arena = Arena()
    first, second = (arena.empty((100,), np.dtype(np.uint8)) for _ in range(2))
    assert second.ctypes.data - first.ctypes.data == 128
