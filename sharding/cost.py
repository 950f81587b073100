"""The modelled time of a collective on a topology's links."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sharding.topology import Topology

Kind = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute"]


@dataclass(frozen=True)
class Collective:
    kind: Kind
    groups: tuple[tuple[int, ...], ...]  # the devices of each group that runs it, side by side
    size: int  # bytes of one rank's larger buffer: an all-gather's result, or else the operand

    @property
    def ranks(self) -> int:
        return len(self.groups[0])


def collective_us(collective: Collective, topology: Topology) -> float:
    """Returns a collective's modelled time in microseconds.

    Each rank sends every other its piece directly, on all its links at once. An all-reduce
    does so twice: to reduce, and to gather. A permute's groups are pairs, and its piece is whole.
    """
    piece = collective.size / (1 if collective.kind == "permute" else collective.ranks)
    rounds = 2 if collective.kind == "all-reduce" else 1
    startup = topology.all_to_all_us if collective.kind == "all-to-all" else topology.startup_us
    slowest = max(_round_us(np.array(group), piece, topology) for group in collective.groups)
    return startup + rounds * slowest


def _round_us(devices: np.ndarray, piece: float, topology: Topology) -> float:
    slowest, port_us = 0.0, np.zeros(len(devices))
    for level, span in zip(topology.levels, topology.spans, strict=True):
        member = devices // (span // level.size)
        # [device, member]: its peers in each other member of this level.
        population = np.bincount(member, minlength=topology.devices)
        siblings = (member // level.size * level.size)[:, None] + np.arange(level.size)
        peers = np.where(siblings == member[:, None], 0, population[siblings])
        pieces = peers.max(1) if level.wiring == "mesh" else peers.sum(1)
        own_us = pieces * piece / (level.gb_per_s * level.efficiency * 1000)
        port_us = own_us + (port_us if level.wiring == "uplink" else 0)
        if pieces.any():
            slowest = max(slowest, level.latency_us + float(port_us.max()))
    return slowest
