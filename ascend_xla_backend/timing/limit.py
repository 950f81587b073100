"""Says what limits a kernel, what might help, and which of its lines costs most."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ascend_xla_backend.program.instructions import ALL_PIPES, pipe_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Instruction
from ascend_xla_backend.timing.costs import start_up_cycles
from ascend_xla_backend.timing.engine import Simulation, SimulationResult
from ascend_xla_backend.timing.roofline import own_bytes

if TYPE_CHECKING:
    from ascend_xla_backend.timing.profile import Profile, Stall

SATURATED = 0.75  # of the time after the launch
FETCH_BOUND = 0.4  # of the critical path
# The compiler splits a tile of over about a fifth of the Unified Buffer, so a tile of up to a tenth
# of it can double.
SMALL_TILE = 0.1
SHORT_TRANSFER = 2048  # bytes, which move in less time than memory takes to answer

# Each resource's name and remedy. The shared ones come first, since a pipe that waits for one of
# them is busy too, and so does arithmetic, since what feeds it has little to gain.
_RESOURCES = {
    "HBM": ("HBM's bandwidth", "move fewer bytes"),
    "L2.read": ("L2's read bandwidth", "use each block more once it is loaded"),
    "L2.write": ("L2's write bandwidth", "store less, or in a narrower type"),
    "cube.M": ("the cube's arithmetic", "only fewer or narrower products will help"),
    "vector.V": ("vector arithmetic", "do less of it, or give it to the cube"),
    "cube.MTE2": ("the cube's loading", "load less, in rows of 512 bytes or more"),
    "cube.MTE1": ("the path from L1 to L0", "use larger and squarer matmuls"),
    "cube.FIX": ("the cube's storing", "use deeper matmuls, or narrower results"),
    "vector.MTE2": ("the vector cores' loading", "load less, in rows of 512 bytes or more"),
    "vector.MTE3": ("the vector cores' storing", "store less, in rows of 512 bytes or more"),
    "cube.S": ("the cube's scalar unit", "use less scalar code and fewer small operations"),
    "vector.S": (
        "the vector cores' scalar units",
        "use less scalar code and fewer small operations",
    ),
}

_Key = TypeVar("_Key")


def what_limits(profile: Profile, simulation: Simulation, outcome: SimulationResult) -> str:
    """Returns a sentence with the finding and its remedy, and one that names the costliest line."""
    finding, remedy = _Adviser(profile, simulation, outcome).advise()
    return f"{finding}: {remedy}.{_costliest_line(profile)}"


def _costliest_line(profile: Profile) -> str:
    stalls = [x for x in profile.critical_path if x.source]
    if not stalls:
        return ""
    source, time_us = _totals(stalls, lambda x: x.source)[0]
    instruction, _ = _totals((x for x in stalls if x.source == source), lambda x: x.instruction)[0]
    share = time_us / profile.time_us
    return (
        f" The costliest line is {source}, with {share:.0%} of the time, chiefly in {instruction}."
    )


def _totals(stalls: Iterable[Stall], key: Callable[[Stall], _Key]) -> list[tuple[_Key, float]]:
    """Adds up the stalls' times by a key, and gives the longest first."""
    times: dict[_Key, float] = defaultdict(float)
    for stall in stalls:
        times[key(stall)] += stall.time_us
    return sorted(times.items(), key=lambda item: -item[1])


@dataclass(frozen=True)
class _Adviser:
    profile: Profile
    simulation: Simulation
    outcome: SimulationResult

    def advise(self) -> tuple[str, str]:
        """Returns the finding and the remedy."""
        profile = self.profile
        launch = profile.launch_us / (profile.time_us or 1)
        if launch >= 0.5:
            return (
                f"The launch takes {launch:.0%} of the time",
                "give the kernel more work, or fuse it",
            )
        if fetching := self._fetching():
            return fetching
        busiest = profile.busiest
        pipe = next((x for x in _RESOURCES if busiest[x] >= SATURATED), None)
        is_shared = pipe is not None and pipe.startswith(("HBM", "L2"))
        if pipe:
            name, _ = _RESOURCES[pipe]
            where = "" if is_shared else " on the busiest core"
            finding = f"It is limited by {name}, busy for {busiest[pipe]:.0%} of the run{where}"
            remedy = self._remedy(pipe)
        else:
            finding, remedy = self._waiting()
        used = profile.program.groups
        groups = profile.program.chip.groups
        if not is_shared and 4 * used <= 3 * groups:
            finding += f", and it has work for only {used} of the {groups} core groups"
            remedy = "cut it into more parallel grid steps"
        return finding, remedy

    def _fetching(self) -> tuple[str, str] | None:
        """Returns the advice for a kernel that mostly waits for its own code, if this is one."""
        profile = self.profile
        chip = profile.program.chip
        waits = {"cube": 0.0, "vector": 0.0}
        for stall in profile.critical_path:
            waits[stall.pipe.partition(".")[0]] += stall.causes.get("fetch", 0)
        share = sum(waits.values()) / ((profile.time_us - profile.launch_us) or 1)
        if share < FETCH_BOUND:
            return None
        core = max(waits, key=lambda name: waits[name])
        cache_kib = chip.cube_icache_kib if core == "cube" else chip.vector_icache_kib
        finding = (
            f"It waits for instruction fetch for {share:.0%} of the run, with about "
            f"{self.simulation.code_bytes[core] / 1024:,.0f} KiB of {core} code and a cache of "
            f"{cache_kib} KiB"
        )
        if self._can_use_larger_blocks():
            return finding, "use larger blocks, so that each instruction does more"
        # What a loop carries is stored and loaded at every iteration, so a short body is slower.
        return finding, "roll it into a jax.lax.fori_loop, with a long body that fits the cache"

    def _remedy(self, pipe: str) -> str:
        profile = self.profile
        _, remedy = _RESOURCES[pipe]
        if pipe == "vector.V":
            spent = self.outcome.busy[:, 1:, ALL_PIPES.index("V")].sum()
            if self._start_up_cycles() > spent / 2 and self._can_use_larger_blocks():
                return "most of that is the start-up of short instructions, so use larger blocks"
            own = profile.roofline.vector_us * profile.program.chip.clock_mhz
            if own * 2 * profile.program.chip.groups < spent / 10:
                return (
                    "under a tenth of that is the kernel's own arithmetic, so write its costliest "
                    "line with other operations"
                )
        elif pipe.endswith(".S") and self._can_use_larger_blocks():
            return "use larger blocks, and so fewer grid steps"
        elif pipe in ("vector.MTE2", "vector.MTE3"):
            transfers = sum(n for x, n in self._executed() if pipe_of(x) in ("MTE2", "MTE3"))
            is_short = profile.traffic.loaded + profile.traffic.stored < SHORT_TRANSFER * transfers
            if is_short and self._can_use_larger_blocks():
                return "most of that is the start-up of short transfers, so use larger blocks"
        elif pipe == "cube.MTE2":
            moved = self.outcome.arrays[2:]["read"].sum()  # past the workspace and the constants
            if moved >= 2 * own_bytes(profile.program, self.outcome):
                return "use larger blocks, so that each is loaded fewer times"
        return remedy

    def _waiting(self) -> tuple[str, str]:
        """Returns the advice for a kernel in which no resource is saturated."""
        pipes = [pipe for pipe, _ in _totals(self.profile.critical_path, lambda x: x.pipe)]
        names = [_RESOURCES[pipe][0] for pipe in pipes if pipe in _RESOURCES][:2]
        finding = f"Its pipes wait for each other, most of all for {' and '.join(names)}"
        if self._can_use_larger_blocks():
            return finding, "use larger blocks, or overlap more steps with pl.Buffered"
        return finding, "shorten the chain of operations that depend on each other"

    def _executed(self) -> list[tuple[Instruction, int]]:
        """Lists the tile instructions that ran, each with its count over all the cores."""
        pairs = zip(self.simulation.statements, self.outcome.counts.tolist(), strict=True)
        return [(x, n) for x, n in pairs if n and isinstance(x, Instruction) and x.tiles]

    def _start_up_cycles(self) -> float:
        chip = self.profile.program.chip
        return sum(n * start_up_cycles(x, chip) for x, n in self._executed() if pipe_of(x) == "V")

    def _can_use_larger_blocks(self) -> bool:
        """Whether each core has steps to merge, and their tiles would grow and not be split."""
        program = self.profile.program
        executed = self._executed()
        elements = (
            tile.rows * tile.columns for x, _ in executed for tile in x.tiles if tile.buffer == "UB"
        )
        if 4 * max(elements, default=0) > SMALL_TILE * program.chip.capacity("UB"):
            return False
        transfers: dict[Tensor, int] = defaultdict(int)
        for instruction, count in executed:
            for operand in instruction.operands:
                if isinstance(operand, Window) and operand.tensor.role in ("input", "output"):
                    transfers[operand.tensor] += count
        return max(transfers.values(), default=0) > 2 * program.groups
