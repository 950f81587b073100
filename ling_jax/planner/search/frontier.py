"""Finds the frontier of throughput for each card against speed for each user."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ling_jax.planner.search.instance import Instance
from ling_jax.planner.traffic import NO_LIMITS

MAX_POINTS = 10


@dataclass(frozen=True)
class Point:
    """One instance in a closed loop of so many clients."""

    instance: Instance
    clients: int
    first_token_ms: float
    token_ms: float
    output_tokens_per_s: float

    @property
    def tokens_per_s_per_card(self) -> float:
        """An instance on one of a card's two dies is half of that card."""
        layout = self.instance.candidate.layout
        cards = layout.topology.cards(2 * layout.devices) / 2
        return self.output_tokens_per_s / cards

    @property
    def tokens_per_s_per_user(self) -> float:
        """A reply of one token has no time per token, so its first token's stands in."""
        return 1000 / (self.token_ms or self.first_token_ms)


def steady_points(instance: Instance) -> Iterator[Point]:
    """Yields the instance's steady state with 1, 2, 4 and more clients, up to all that fit."""
    most = instance.most_clients
    for clients in sorted({min(2**n, most) for n in range(most.bit_length() + 1)} - {0}):
        state = instance.steady(clients)
        tokens_per_s = state.requests_per_s * instance.traffic.mean_output
        yield Point(instance, clients, state.first_token_ms, state.token_ms, tokens_per_s)


def unbeaten(points: Iterable[Point]) -> list[Point]:
    """Returns the points that no other beats in both ways, the fastest for a user first."""
    frontier: list[Point] = []
    for point in sorted(points, key=lambda x: (-x.tokens_per_s_per_user, -x.tokens_per_s_per_card)):
        if not frontier or point.tokens_per_s_per_card > frontier[-1].tokens_per_s_per_card:
            frontier.append(point)
    return frontier


def simulated_frontier(steady: Sequence[Point]) -> list[Point]:
    """Simulates some points along the steady frontier, and along that of the timed candidates."""
    timed = [point for point in steady if point.instance.is_timed]
    chosen = dict.fromkeys([*_spread(unbeaten(steady)), *_spread(unbeaten(timed))])
    return unbeaten(map(_simulated, chosen))


def _spread(points: list[Point]) -> list[Point]:
    places = np.linspace(0, len(points) - 1, min(MAX_POINTS, len(points))).round().astype(int)
    return [points[place] for place in places]


def _simulated(point: Point) -> Point:
    instance = point.instance
    load = instance.simulate(instance.traffic.with_clients(point.clients), NO_LIMITS)
    times = load.ttft_ms.mean, load.tpot_ms.mean
    return Point(instance, point.clients, *times, load.output_tokens_per_s)
