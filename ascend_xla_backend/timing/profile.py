"""A Program's modelled time, and where it goes."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.program import instructions
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.encode import JUMPS
from ascend_xla_backend.program.program import BUFFERS, Instruction, Tile
from ascend_xla_backend.timing.engine import CAUSES, CORES, ISSUING, MAX_SPANS, Simulation
from ascend_xla_backend.timing.limit import what_limits
from ascend_xla_backend.timing.picture import write_picture
from ascend_xla_backend.timing.report import format_profile
from ascend_xla_backend.timing.roofline import Roofline, roofline_of
from ascend_xla_backend.timing.trace import write_trace


@dataclass(frozen=True)
class Traffic:
    """The bytes that a launch moves. A workspace reaches HBM only if L2 overflows."""

    loaded: int
    stored: int
    workspace: int  # of those two, what passed through the workspace
    hbm_read: int
    hbm_written: int


@dataclass(frozen=True)
class Stall:
    """The time that one line's instructions of one kind spend on the critical path."""

    source: Source | None
    instruction: str
    pipe: str
    time_us: float
    causes: dict[str, float]  # its parts, in microseconds, largest first


@dataclass(frozen=True)
class Span:
    """A time for which a pipe ran an instruction, or waited at a flag."""

    track: str  # such as `cube.M` or `vector1.MTE2`
    instruction: str
    source: Source | None
    start_us: float
    end_us: float

    @property
    def is_wait(self) -> bool:
        return self.instruction in instructions.SYNCHRONISATION


class Profile:
    """The modelled time of one launch, and where it goes. `print` it for a report.

    `critical_path` and `timeline`, and what uses them, run the model again.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._outcome = simulation.run()
        self.program = simulation.program
        self.launch_us = simulation.launch_us
        self.time_us = self.launch_us + self._microseconds(self._outcome.cycles)

    @property
    def busy(self) -> dict[str, float]:
        """The share of the time for which each pipe is busy, as a mean over the launched cores.

        The keys run from `cube.S` to `vector.MTE3`. `L2.read`, `L2.write` and `HBM` follow.
        """
        return self._shares(np.mean, self.time_us * self.program.chip.clock_mhz)

    @property
    def busiest(self) -> dict[str, float]:
        """As `busy`, but on the core that is busiest, and over the time after the launch."""
        return self._shares(np.max, self._outcome.cycles)

    def _shares(self, combine: Callable[[np.ndarray], float], total: float) -> dict[str, float]:
        by_core = {"cube": self._outcome.busy[:, :1], "vector": self._outcome.busy[:, 1:]}
        cycles = {
            f"{core}.{pipe}": combine(by_core[core][..., instructions.ALL_PIPES.index(pipe)])
            for core, pipes in instructions.PIPES.items()
            for pipe in pipes
        } | self._outcome.shared_busy
        return {key: float(x / (total or 1)) for key, x in cycles.items()}

    @property
    def traffic(self) -> Traffic:
        read, written, fetched = (self._outcome.arrays[x] for x in ("read", "written", "fetched"))
        totals = (read.sum(), written.sum(), read[0] + written[0], fetched.sum())
        return Traffic(*map(int, (*totals, self._outcome.written_back)))

    @property
    def buffers(self) -> dict[str, int]:
        """The highest byte that is used in each on-core buffer."""
        tiles = [x for item in self._simulation.statements for x in item.operands]
        return {
            name: max((x.end for x in tiles if isinstance(x, Tile) and x.buffer == name), default=0)
            for name in BUFFERS
        }

    @cached_property
    def roofline(self) -> Roofline:
        """The roofline of the kernel's own arithmetic, operands and results."""
        return roofline_of(self._simulation, self._outcome)

    @property
    def roofline_us(self) -> float:
        return max(vars(self.roofline).values())

    @property
    def guesses(self) -> list[Source | None]:
        """The lines whose branches or addresses depend on values that are computed from tiles."""
        return self._simulation.guessed_lines(self._outcome)

    @cached_property
    def critical_path(self) -> list[Stall]:
        """The chain of waits that sets the time, longest first. With the launch, it adds up."""
        path = self._simulation.run(find_path=True).path
        totals: dict[tuple[Source | None, str, str], np.ndarray]
        totals = defaultdict(lambda: np.zeros(len(CAUSES)))
        for number in np.flatnonzero(path.any(1)):
            item = self._simulation.statements[number]
            core = "cube" if number < self._simulation.cube_statements else "vector"
            name, pipe = describe(item)
            totals[item.source, name, f"{core}.{pipe}"] += path[number]
        stalls = (self._stall(*key, cycles) for key, cycles in totals.items())
        return sorted(stalls, key=lambda stall: -stall.time_us)

    @cached_property
    def timeline(self) -> list[Span]:
        """What the group that ended last did, in order. A very long run is cut short."""
        rows = self._simulation.run(traced_group=self._outcome.last_group).spans
        labels = {n: (*describe(x), x.source) for n, x in enumerate(self._simulation.statements)}
        labels[ISSUING] = "issue", "S", None
        if len(rows) == MAX_SPANS:  # keep only the time for which every core's record is whole
            ends = (rows["end"][rows["core"] == core].max() for core in set(rows["core"]))
            rows = rows[rows["end"] <= min(ends)]
        spans = []
        for core, statement, *cycles in np.sort(rows, order="start").tolist():
            name, pipe, source = labels[statement]
            start, end = (self.launch_us + self._microseconds(x) for x in cycles)
            spans.append(Span(f"{CORES[core]}.{pipe}", name, source, start, end))
        return spans

    @property
    def limit(self) -> str:
        """What limits the kernel, what might help, and which line costs most, in plain words."""
        return what_limits(self, self._simulation, self._outcome)

    def write_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the timeline as JSON that Perfetto opens."""
        write_trace([self], Path(path), overwrite)

    def write_picture(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Draws the timeline as a .png, .svg or .pdf file. It needs the `plot` extra."""
        write_picture([self], Path(path), overwrite)

    def _stall(self, source: Source | None, name: str, pipe: str, cycles: np.ndarray) -> Stall:
        causes = {
            CAUSES[n]: self._microseconds(cycles[n]) for n in np.argsort(-cycles) if cycles[n]
        }
        return Stall(source, name, pipe, sum(causes.values()), causes)

    def _microseconds(self, cycles: float) -> float:
        return float(cycles) / self.program.chip.clock_mhz

    def __str__(self) -> str:
        return format_profile(self)

    def __repr__(self) -> str:
        chip = self.program.chip
        return (
            f"<Profile of {self.program.name} on the {chip.name}: {self.time_us:.1f} us modelled>"
        )


def describe(statement: Let | Instruction) -> tuple[str, str]:
    """Returns a name for a statement, and its pipe."""
    if isinstance(statement, Let) or statement.name in JUMPS:
        return "scalar load" if statement.name == "load" else "scalar code", "S"
    return statement.name, instructions.pipe_of(statement)
