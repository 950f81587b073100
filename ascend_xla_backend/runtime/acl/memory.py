"""Arrays in the memory of a card."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from ascend_xla_backend.runtime.acl.card import Card, Devices
from ascend_xla_backend.runtime.acl.device import Device, Resource

_SERIALS = count()
_MAX_KEPT = 3  # of a pool's allocations


@dataclass(frozen=True, eq=False)
class Allocation:
    """The same number of bytes on each rank's device. Unlike an address, no serial recurs."""

    card: Card
    devices: Devices
    size: int
    blocks: Mapping[int, Resource]  # by rank
    serial: int = field(default_factory=_SERIALS.__next__)


def allocate(card: Card, devices: Devices, size: int, purpose: str) -> Allocation:
    doing = f"allocating {size:,} bytes for {purpose}"
    blocks = card.each(devices, lambda _, device: device.allocate(size), doing)
    return Allocation(card, devices, size, blocks)


@dataclass(frozen=True, eq=False)
class CardMemory:
    """The `Memory` of an array on a card. While it lives, no other array gets its allocation."""

    allocation: Allocation

    def read(self, ranks: Iterable[int]) -> Mapping[int, np.ndarray]:
        held = self.allocation

        def read(rank: int, device: Device) -> np.ndarray:
            return device.read(held.blocks[rank], held.size)

        devices = {rank: held.devices[rank] for rank in ranks}
        return held.card.each(devices, read, "copying an array to the host")


class Pool:
    """Lends memory for one array of a function, call after call.

    It lends the oldest allocation that nobody holds. So a steady loop allocates nothing, and meets
    the same addresses again, as a graph requires.
    """

    def __init__(self, card: Card, devices: Devices, size: int, purpose: str) -> None:
        self._request = card, devices, size, purpose
        self._borrowers: dict[Allocation, weakref.ref[CardMemory]] = {}

    def borrow(self) -> CardMemory:
        free = (kept for kept, borrower in self._borrowers.items() if borrower() is None)
        allocation = next(free, None) or allocate(*self._request)
        memory = CardMemory(allocation)
        self._borrowers[allocation] = weakref.ref(memory)
        if len(self._borrowers) > _MAX_KEPT:  # the oldest now belongs to its borrower alone
            del self._borrowers[next(iter(self._borrowers))]
        return memory


class Workspace:
    """The scratch memory that all functions on the same devices share, as they never overlap."""

    def __init__(self, card: Card, devices: Devices) -> None:
        self._card = card
        self._devices = devices
        self._allocation: Allocation | None = None

    def at_least(self, size: int) -> Allocation:
        if self._allocation is None or self._allocation.size < size:
            self._allocation = None  # freed first
            self._allocation = allocate(self._card, self._devices, size, "temporaries")
        return self._allocation
