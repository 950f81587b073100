"""Bytes in the host's memory, and their exchange between processes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array
from jax.experimental import multihost_utils


@dataclass(frozen=True, eq=False)
class HostMemory:
    """The `Memory` of an array on the host.

    Attributes:
        parts: The bytes of each of this process's ranks.
        is_borrowed: The bytes belong to another array, so they must not be overwritten.
    """

    parts: Mapping[int, np.ndarray]
    is_borrowed: bool = False

    @classmethod
    def of(cls, array: Array | np.ndarray, ranks: Iterable[int]) -> "HostMemory":
        """Lends the whole of an array to each rank."""
        return cls(dict.fromkeys(ranks, as_bytes(array)), is_borrowed=True)

    def read(self, ranks: Iterable[int]) -> Mapping[int, np.ndarray]:
        return self.parts


def as_bytes(array: Array | np.ndarray) -> np.ndarray:
    """Returns an array's bytes in row-major order: a view of them, if they already lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_every_process(own: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Returns the bytes of every process's ranks. Each process has as many ranks as the others."""
    numbers = np.array(list(own), np.int32).reshape(-1, 1).view(np.uint8)
    rows = np.hstack([numbers, np.stack(list(own.values()))])
    rows = multihost_utils.process_allgather(rows, tiled=True)
    return {int(row[:4].copy().view(np.int32)[0]): row[4:].copy() for row in rows}
