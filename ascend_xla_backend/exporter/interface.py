"""What a library's caller provides: each function's arrays, the constants and the communicators."""

from collections.abc import Iterable

from ascend_xla_backend.program.dtypes import round_up
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.steps import ALIGNMENT, Buffer, Collective

Grouping = tuple[tuple[int, ...], ...]  # every rank, in groups of one size


def arrays_of(executable: Executable) -> list[Buffer]:
    """Lists a function's arrays: its arguments, and then each result that is not one of them."""
    return list(dict.fromkeys(executable.arguments + executable.results))


def arena_bytes(executable: Executable) -> int:
    """Returns the bytes of temporaries at the start of the workspace. The kernels' own follow."""
    return round_up(executable.arena_bytes, ALIGNMENT)


def workspace_bytes(executable: Executable) -> int:
    return arena_bytes(executable) + executable.workspace_bytes


def grouping_of(collective: Collective, ranks: int) -> Grouping | None:
    """Returns the groups whose communicators a collective uses. None, if no data leaves a rank."""
    if collective.kind == "permute":
        moves = any(sender != receiver for sender, receiver in collective.groups)
        return (tuple(range(ranks)),) if moves else None
    return tuple(sorted(collective.groups)) if len(collective.groups[0]) > 1 else None


def groupings_of(executables: Iterable[Executable]) -> list[Grouping]:
    """Lists the distinct groupings of some functions, in the order of first use."""
    used = (grouping_of(step, x.ranks) for x in executables for step in x.collectives)
    return list(dict.fromkeys(filter(None, used)))


class ConstantPool:
    """The bytes that a caller copies to each device once. Equal constants are held once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {b"": 0}

    def offset(self, constant: bytes) -> int:
        """Returns where a constant lies, and adds it if it is new."""
        if constant not in self._offsets:
            self._offsets[constant] = len(self.data)
            self.data += constant.ljust(round_up(len(constant), ALIGNMENT), b"\0")
        return self._offsets[constant]
