"""The Executable: all that one rank does in one call of a function.

It is a sequence of launches, collectives, loops and branches over buffers in global memory. As with
a Program, the checker, the runtimes, the timing model and the exporter read it and nothing earlier.
"""

from dataclasses import dataclass

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.executable_text import format_executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import Buffer, Collective, Launch, Steps, reads, walk, writes


@dataclass(frozen=True, eq=False)
class Executable:
    """A compiled function. Each of `ranks` ranks runs the same steps, on buffers of its own.

    Attributes:
        arguments, results: A buffer for each array that the function takes and returns. A result
            that took over a donated argument's memory is that argument's buffer.
    """

    name: str
    chip: Chip
    ranks: int
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    steps: Steps

    @property
    def launches(self) -> list[Launch]:
        """Its launches in order. One in a loop or a branch is listed once."""
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

    @property
    def programs(self) -> list[Program]:
        """The Program of each of its `launches`. Equal kernels share one object."""
        return [launch.program for launch in self.launches]

    @property
    def collectives(self) -> list[Collective]:
        """Its collectives in order."""
        return [step for step in walk(self.steps) if isinstance(step, Collective)]

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer, in the order of first use."""
        used = (x for step in walk(self.steps) for x in (*reads(step), *writes(step)))
        return list(dict.fromkeys((*self.arguments, *used, *self.results)))

    @property
    def arena_bytes(self) -> int:
        """The memory that the temporaries share."""
        return max((x.offset + x.size for x in self.buffers if x.role == "temporary"), default=0)

    @property
    def activation_bytes(self) -> int:
        """The memory that a call takes for its temporaries and its own results."""
        return self.arena_bytes + sum(x.size for x in set(self.results) if x.role == "result")

    @property
    def workspace_bytes(self) -> int:
        """The memory for hand-offs and spills inside a launch, which all launches share."""
        return max((x.groups * x.workspace.size for x in self.programs), default=0)

    def __str__(self) -> str:
        """The text form, which `parse` reads back."""
        return format_executable(self)

    def __repr__(self) -> str:
        return f"<Executable {self.name} for the {self.chip.name}: {len(self.launches)} launches>"
