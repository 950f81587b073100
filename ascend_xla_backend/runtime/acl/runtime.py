"""The `Runtime` that runs Executables and single kernels on a card."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.storage import from_stored, to_stored
from ascend_xla_backend.runtime.acl.build import build_library
from ascend_xla_backend.runtime.acl.callbacks import tagging_failures
from ascend_xla_backend.runtime.acl.card import Card, Devices, open_card
from ascend_xla_backend.runtime.acl.communicators import connect
from ascend_xla_backend.runtime.acl.device import Device, Resource
from ascend_xla_backend.runtime.acl.function import CardFunction
from ascend_xla_backend.runtime.acl.library import Groups, Library
from ascend_xla_backend.runtime.acl.memory import CardMemory, Workspace, allocate
from ascend_xla_backend.runtime.host import HostMemory, as_bytes
from ascend_xla_backend.runtime.protocol import Memory


class AclRuntime:
    """Runs one rank on each device of an open Card, from device number `first` on."""

    def __init__(self, card: Card, first: int = 0) -> None:
        self.card = card
        self._first = first
        self._workspaces: WeakValueDictionary[tuple[int, ...], Workspace] = WeakValueDictionary()
        # Connecting takes seconds, so communicators last as long as the card is open.
        self._communicators: dict[Groups, Mapping[int, Resource]] = {}

    def __repr__(self) -> str:
        return f"AclRuntime({self.card}, {self._first})"

    def chip_for(self, asked: Chip | None) -> Chip:
        chip = asked or self.card.chip
        self.card.require_chip(chip)
        return chip

    def hold(self, memory: Memory, ranks: Sequence[int]) -> Memory:
        if isinstance(memory, CardMemory) and memory.allocation.card is self.card:
            return memory
        parts = memory.read(ranks)
        devices = self.card.devices(ranks, self._first)
        held = allocate(self.card, devices, parts[ranks[0]].nbytes, "an array")

        def upload(rank: int, device: Device) -> None:
            device.write(held.blocks[rank], parts[rank])

        self.card.each(devices, upload, "copying an array from the host")
        return CardMemory(held)

    def zeros(self, size: int, ranks: Sequence[int]) -> Memory:
        devices = self.card.devices(ranks, self._first)
        held = allocate(self.card, devices, size, "an array")
        self.card.each(devices, lambda n, x: x.clear(held.blocks[n], size), "clearing an array")
        return CardMemory(held)

    def load(self, executable: Executable, ranks: Sequence[int]) -> CardFunction:
        card = self.card
        card.require_chip(executable.chip)
        devices = card.devices(ranks, self._first)
        library = Library(build_library({executable.name: executable}))
        with card.lock:
            communicators = [self._connected(devices, groups) for groups in library.groupings]
            workspace = self._workspaces.setdefault(tuple(ranks), Workspace(card, devices))
        return CardFunction(card, devices, executable, library, workspace, communicators)

    def free_bytes(self, device_count: int) -> int:
        """Returns the least free memory of the first few devices."""
        devices = self.card.devices(range(device_count), self._first)
        gc.collect()  # a model that was dropped may still hold its weights
        free = self.card.each(devices, lambda _, device: device.free_bytes(), "counting its memory")
        return min(free.values())

    def check_platforms(self, platforms: Sequence[str]) -> None:
        if set(platforms) != {"cpu"}:
            raise AscendError(
                "Kernels reach an Ascend card from the CPU, but this is being compiled for "
                f"{', '.join(platforms)}.",
                fix="Set JAX_PLATFORMS=cpu.",
            )

    def launch(
        self, program: Program, operands: Sequence[Array], result_types: Sequence[Shaped]
    ) -> Sequence[Array]:
        """Runs the kernel on the first device, with its arrays copied there and back."""
        function = self.load(as_executable(program), [0])

        @tagging_failures()
        def call_back(_: ExecutionContext, outputs: list[Buffer], *inputs: Buffer) -> None:
            arguments = [HostMemory.of(np.asarray(x), [0]) for x in inputs]
            for output, result in zip(outputs, function.run(arguments), strict=True):
                as_bytes(np.asarray(output))[:] = result.read([0])[0]

        types = [jax.ShapeDtypeStruct(x.shape, NUMPY[x.dtype]) for x in program.results]
        results = buffer_callback(call_back, types)(*map(to_stored, operands))
        return list(map(from_stored, results, result_types))

    def _connected(self, devices: Devices, groups: Groups) -> Mapping[int, Resource]:
        if groups not in self._communicators:
            self._communicators[groups] = connect(self.card, devices, groups)
        return self._communicators[groups]


@lru_cache(maxsize=1)
def _runtimes_of(card: Card) -> Callable[[int], AclRuntime]:
    return cache(partial(AclRuntime, card))


def acl_runtime(first: int = 0) -> AclRuntime:
    """Returns a runtime of this process's card, which it opens if need be."""
    return _runtimes_of(open_card())(first)
