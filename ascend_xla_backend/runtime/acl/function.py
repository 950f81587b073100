"""An Executable that has been built and loaded onto a card."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.runtime.acl.card import Card, Devices
from ascend_xla_backend.runtime.acl.device import Device, Resource
from ascend_xla_backend.runtime.acl.graphs import Graphs
from ascend_xla_backend.runtime.acl.library import Library
from ascend_xla_backend.runtime.acl.memory import CardMemory, Pool, Workspace, allocate
from ascend_xla_backend.runtime.protocol import Memory

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Call:
    """The memory of one call."""

    arrays: list[CardMemory]  # as the library takes them
    uploads: list[tuple[CardMemory, Mapping[int, np.ndarray]]]  # arguments that are not on the card
    results: list[CardMemory]
    copies: list[tuple[CardMemory, CardMemory]]  # results, and the arrays that they repeat


class CardFunction:
    """The `Loaded` form of an Executable on a card. A call returns when the card has finished."""

    def __init__(
        self,
        card: Card,
        devices: Devices,
        executable: Executable,
        library: Library,
        workspace: Workspace,
        communicators: Sequence[Mapping[int, Resource]],
    ) -> None:
        self._card = card
        self._devices = devices
        self._name = executable.name
        self._library = library
        self._workspace = workspace
        self._communicators = communicators
        [function] = library.functions
        self._workspace_bytes: int = function.workspace_bytes
        self._result_places: list[int] = function.results[: function.result_count]
        self._read_only = {n for n, x in enumerate(executable.arguments) if x.role != "donated"}
        self._graphs = Graphs(card, devices, self._name, can_capture=not function.reads_conditions)
        self._pools = [
            Pool(card, devices, array.bytes, f"an array of {self._name}")
            for array in function.arrays[: function.array_count]
        ]

        data = library.constants
        constants = allocate(card, devices, data.nbytes, f"the constants of {self._name}")
        self._constants = constants

        def upload(rank: int, device: Device) -> None:
            device.write(constants.blocks[rank], data)

        card.each(devices, upload, f"loading {self._name}")

    def run(self, arguments: Sequence[Memory]) -> Sequence[Memory]:
        results, _ = self._run(arguments, _until_finished)
        return results

    def time_us(self, arguments: Sequence[Memory], delay: Callable[[Device], None]) -> float:
        """Runs it, and returns the slowest rank's time between two events on its stream."""
        _, times = self._run(arguments, partial(Device.time_us, delay=delay))
        return max(times.values())

    def _run(
        self, arguments: Sequence[Memory], perform: Callable[[Device, Callable[[], None]], _T]
    ) -> tuple[list[CardMemory], dict[int, _T]]:
        with self._card.lock:
            workspace = self._workspace.at_least(self._workspace_bytes)
            call = self._prepare(arguments)

            def launch(rank: int, device: Device) -> None:
                self._library.launch(
                    0,
                    device.stream.value,
                    [x.allocation.blocks[rank].pointer for x in call.arrays],
                    self._constants.blocks[rank].pointer,
                    workspace.blocks[rank].pointer,
                    rank=rank,
                    communicators=[x[rank].pointer for x in self._communicators],
                    timeout_ms=device.timeout_ms,
                )

            addresses = workspace.serial, *(x.allocation.serial for x in call.arrays)
            launch_or_replay = self._graphs.fastest(addresses, launch)

            def queue_work(rank: int, device: Device) -> None:
                launch_or_replay(rank, device)
                for result, array in call.copies:
                    target, source = result.allocation, array.allocation
                    device.queue_copy(target.blocks[rank], source.blocks[rank], source.size)

            def on_rank(rank: int, device: Device) -> _T:
                for memory, parts in call.uploads:
                    device.write(memory.allocation.blocks[rank], parts[rank])
                return perform(device, partial(queue_work, rank, device))

            return call.results, self._card.each(self._devices, on_rank, f"running {self._name}")

    def _prepare(self, arguments: Sequence[Memory]) -> _Call:
        """Finds memory on the card for every argument and result."""
        call = _Call([], [], [], [])
        for memory, pool in zip(arguments, self._pools, strict=False):
            if isinstance(memory, CardMemory) and memory.allocation.card is self._card:
                call.arrays.append(memory)
            else:
                staged = pool.borrow()
                call.arrays.append(staged)
                call.uploads.append((staged, memory.read(self._devices)))
        call.arrays.extend(pool.borrow() for pool in self._pools[len(arguments) :])

        # A result may be donated later, so it shares its memory with no other array.
        shared = set(self._read_only)
        for place in self._result_places:
            result = call.arrays[place]
            if place in shared:
                result = self._pools[place].borrow()
                call.copies.append((result, call.arrays[place]))
            call.results.append(result)
            shared.add(place)
        return call


def _until_finished(device: Device, queue_work: Callable[[], None]) -> None:
    queue_work()
    device.synchronise()
