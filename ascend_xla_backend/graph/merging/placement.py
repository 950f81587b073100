"""Deals the members of a merged launch to core groups, and estimates their time together.

No barrier spans the chip. So members that depend on one another form a chain, which runs on one
core group with that group's barrier between its links. Independent chains run side by side where
they fit, and else one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.merging.workload import Core, Workload

_ALL_CORES = frozenset(Core)


class Member(NamedTuple):
    """A launch's workload, and the numbers of the earlier members that must finish before it."""

    workload: Workload
    follows: frozenset[int]


class Link(NamedTuple):
    """A member in a chain, and whether the group's three cores meet at a barrier before it."""

    member: int
    waits: bool


@dataclass(frozen=True)
class Chain:
    """Members that run in order on the same `groups` core groups.

    A member that was compiled for more groups than the chain has does the work of each in turn.
    """

    links: tuple[Link, ...]
    groups: int
    cores: frozenset[Core]
    cycles: float


class Seat(NamedTuple):
    """A chain's place. Its groups start at `first_group`, and wrap round after the launch's last.

    A chain that uses only the first vector core may be moved to the second by `swaps_lanes`.
    """

    chain: Chain
    first_group: int
    swaps_lanes: bool

    @property
    def cores(self) -> frozenset[Core]:
        return frozenset([Core.SECOND_LANE]) if self.swaps_lanes else self.chain.cores


class Placement(NamedTuple):
    """A launch on `groups` core groups, each of which runs its `seats` in order."""

    groups: int
    seats: tuple[Seat, ...]
    cycles: float  # estimated, with the cost of the launch


def place(members: Sequence[Member], chip: Chip) -> Placement | None:
    """Returns the fastest placement, or None if a chain holds work that one group cannot take."""
    chains = []
    for numbers in _connected(members):
        workloads = [members[number].workload for number in numbers]
        if len(numbers) > 1 and not all(x.groups == 1 or x.is_bounded for x in workloads):
            return None
        groups = workloads[0].groups if len(numbers) == 1 else 1
        chains.append(_chain(members, numbers, groups, chip))
    chains.sort(key=lambda chain: -chain.cycles)

    # More groups cost nothing to launch beyond `launch_groups`, so only the most are then tried.
    fewest = max(chain.groups for chain in chains)
    most = min(sum(chain.groups for chain in chains), chip.groups)
    counts = [*range(fewest, min(most, int(chip.speeds.launch_groups))), most]
    traffic = sum(member.workload.traffic for member in members)
    return min((_deal(chains, count, traffic, chip) for count in counts), key=lambda x: x.cycles)


def _connected(members: Sequence[Member]) -> list[list[int]]:
    """Returns the connected components of the members' dependencies, each in order."""
    components: list[set[int]] = []
    for number, member in enumerate(members):
        joined = [x for x in components if x & member.follows]
        components = [x for x in components if x not in joined]
        components.append({number}.union(*joined))
    return sorted(map(sorted, components))


def _chain(members: Sequence[Member], numbers: Sequence[int], groups: int, chip: Chip) -> Chain:
    links = []
    cores: frozenset[Core] = frozenset()
    cycles = 0.0
    unfinished: set[int] = set()  # the members since the last barrier
    for number in numbers:
        workload, follows = members[number]
        # One core's own work is in order once its pipes have drained.
        involved = workload.cores.union(*(members[x].workload.cores for x in follows & unfinished))
        waits = bool(follows & unfinished) and len(involved) > 1
        if waits:
            unfinished.clear()
            cycles += 2 * chip.speeds.core_flag_cycles
        unfinished.add(number)
        links.append(Link(number, waits))
        cores |= _ALL_CORES if waits else workload.cores
        cycles += workload.fetch_cycles + workload.cycles * workload.groups / groups
    return Chain(tuple(links), groups, cores, cycles)


def _deal(chains: Sequence[Chain], groups: int, traffic: float, chip: Chip) -> Placement:
    """Seats each chain where it can start soonest."""
    speeds = chip.speeds
    free = [[0.0] * len(Core) for _ in range(groups)]  # the time at which each core is done
    firsts = {0}  # the groups that are worth trying as a chain's first
    seats = []

    for chain in chains:
        swaps = (False, True) if chain.cores == {Core.FIRST_LANE} else (False,)
        # When each group could begin, twice over so that a span may wrap round. None of a seat's
        # groups waits for another.
        starts = {}
        for swap in swaps:
            cores = Seat(chain, 0, swap).cores
            starts[swap] = 2 * [max([own[core] for core in cores], default=0.0) for own in free]
        spans = {
            (first, swap): starts[swap][first : first + chain.groups]
            for first in sorted(firsts)
            for swap in swaps
        }
        (first, swap), span = min(spans.items(), key=lambda x: (max(x[1]), sum(x[1])))
        seat = Seat(chain, first, swap)
        for core in seat.cores:
            for group, start in enumerate(span, first):
                free[group % groups][core] = start + chain.cycles
        firsts.add((seat.first_group + chain.groups) % groups)
        seats.append(seat)

    hbm_rate = speeds.hbm_gb_per_s * speeds.hbm_efficiency * 1000 / chip.clock_mhz
    working = max(max(map(max, free)), traffic / hbm_rate)
    # Each core jumps over the code of the chains that are not its own, and misses its cache.
    jumping = (len(chains) - 1) * speeds.memory_latency_cycles
    launching = speeds.time_to_launch(groups) * chip.clock_mhz
    return Placement(groups, tuple(seats), launching + jumping + working)
