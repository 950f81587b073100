"""Runs an Executable on the emulator, with its temporaries where the buffer plan puts them.

The ranks of one process take turns: each runs as far as its next collective.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ascend_xla_backend.errors import EmulatorFault
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.steps import Branch, Buffer, Collective, Launch, Loop, Steps
from ascend_xla_backend.runtime.emulator.collectives import exchange
from ascend_xla_backend.runtime.emulator.direct import LoadedProgram
from ascend_xla_backend.runtime.host import HostMemory, from_every_process
from ascend_xla_backend.runtime.protocol import Memory

EXECUTED = Counter[tuple[str, str]]()  # the launches of Executables, by kernel and chip
_NAN_BYTE = 0xFF


class LoadedExecutable:
    """A well-formed Executable, ready to run any number of times."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.buffers = executable.buffers
        self.arena_bytes = executable.arena_bytes
        distinct = {id(program): program for program in executable.programs}
        self.programs = {key: LoadedProgram(program) for key, program in distinct.items()}
        self.offsets = {x: x.offset for x in self.buffers if x.role == "temporary"}

    def run(
        self, arguments: Mapping[int, Sequence[np.ndarray]], shuffle: int | None = None
    ) -> dict[int, list[np.ndarray]]:
        """Returns the bytes of each result, for each rank that has `arguments`.

        Other processes must run the other ranks meanwhile. Donated arguments are overwritten.
        """
        ranks = {number: _Rank(self, number, given, shuffle) for number, given in arguments.items()}
        runs = {number: rank.run(self.executable.steps) for number, rank in ranks.items()}
        waiting: dict[int, Collective] = {}
        ready = list(ranks)
        while ready:
            for number in ready:
                if collective := next(runs[number], None):
                    waiting[number] = collective
            ready = self._exchange(waiting, ranks)
        results = self.executable.results
        return {number: list(map(rank.bytes_of, results)) for number, rank in ranks.items()}

    def _exchange(self, waiting: dict[int, Collective], ranks: Mapping[int, "_Rank"]) -> list[int]:
        """Completes a collective for each group that is all waiting at it. Returns their ranks."""
        for step in dict.fromkeys(waiting.values()):
            here = {rank for rank, reached in waiting.items() if reached is step}
            absent = ranks.keys() - here
            groups = [tuple(ranks)] if step.kind == "permute" else step.groups
            ready = [x for group in groups if absent.isdisjoint(group) for x in group if x in here]
            if not ready:
                continue
            sent = {rank: ranks[rank].bytes_of(step.operand) for rank in ready}
            if len(ranks) < self.executable.ranks:
                sent = from_every_process(sent)
            received = exchange(step, sent)
            for rank in ready:
                ranks[rank].bytes_of(step.result)[:] = received[rank]
                del waiting[rank]
            return ready
        for rank, step in waiting.items():
            problem = (
                f"rank {rank} waits at an {step.kind} that the rest of its group never reaches."
            )
            raise EmulatorFault(problem, step.source, fix="Take the same branches on all of them.")
        return []


@dataclass(frozen=True)
class EmulatedFunction:
    """The `Loaded` form of an Executable on the emulator."""

    loaded: LoadedExecutable
    ranks: Sequence[int]
    shuffle: int | None

    def run(self, arguments: Sequence[Memory]) -> Sequence[Memory]:
        executable = self.loaded.executable
        parts = []
        for buffer, memory in zip(executable.arguments, arguments, strict=True):
            own = memory.read(self.ranks)
            if buffer.role == "donated" and isinstance(memory, HostMemory) and memory.is_borrowed:
                own = _copied(own)
            parts.append(own)
        given = {rank: [x[rank] for x in parts] for rank in self.ranks}
        results = self.loaded.run(given, self.shuffle)

        returned = []
        for number, buffer in enumerate(executable.results):
            own = {rank: results[rank][number] for rank in self.ranks}
            if buffer.role not in ("result", "donated") or buffer in executable.results[:number]:
                own = _copied(own)
            returned.append(HostMemory(own))
        return returned


def _copied(parts: Mapping[int, np.ndarray]) -> Mapping[int, np.ndarray]:
    return {rank: part.copy() for rank, part in parts.items()}


class _Rank:
    """One rank's memory during one call."""

    def __init__(
        self,
        loaded: LoadedExecutable,
        number: int,
        arguments: Sequence[np.ndarray],
        shuffle: int | None,
    ) -> None:
        self._programs = loaded.programs
        self._shuffle = shuffle
        self._arena = self._allocate(loaded.arena_bytes)
        self._own = dict(zip(loaded.executable.arguments, arguments, strict=True))
        for buffer in loaded.buffers:
            if buffer.role == "result":
                self._own[buffer] = self._allocate(buffer.size)
            elif buffer.role == "rank":
                self._own[buffer] = np.array(number, np.int32)
            elif buffer.data is not None:
                self._own[buffer] = buffer.data
        start = self._arena.ctypes.data
        self._addresses = {buffer: start + offset for buffer, offset in loaded.offsets.items()}
        self._addresses |= {buffer: array.ctypes.data for buffer, array in self._own.items()}

    def bytes_of(self, buffer: Buffer) -> np.ndarray:
        if buffer.role == "temporary":
            return self._arena[buffer.offset : buffer.offset + buffer.size]
        return self._own[buffer].reshape(-1).view(np.uint8)

    def run(self, steps: Steps) -> Iterator[Collective]:
        """Runs steps, and pauses at each collective for the caller to complete it."""
        for step in steps:
            match step:
                case Launch():
                    addresses = [self._addresses[x] for x in step.operands + step.results]
                    _count(step)
                    self._programs[id(step.program)].launch(addresses, self._shuffle)
                case Collective():
                    yield step
                case Loop():
                    yield from self.run(step.head)
                    while self._integer(step.condition):
                        yield from self.run(step.body + step.head)
                case Branch():
                    index = min(max(self._integer(step.index), 0), len(step.cases) - 1)
                    yield from self.run(step.cases[index])

    def _integer(self, buffer: Buffer) -> int:
        return int.from_bytes(self.bytes_of(buffer).tobytes(), "little", signed=True)

    def _allocate(self, size: int) -> np.ndarray:
        if self._shuffle is None:
            return np.zeros(size, np.uint8)
        return np.full(size, _NAN_BYTE, np.uint8)


def _count(launch: Launch) -> None:
    program = launch.program
    own = () if program.name in launch.kernels else (program.name,)
    for name in own + launch.kernels:
        EXECUTED[name, program.chip.name] += 1
