"""The modelled time of a collective on a topology's links."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from sharding.topology import Mode, Topology

Kind = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute"]


@dataclass(frozen=True)
class Collective:
    kind: Kind
    groups: tuple[tuple[int, ...], ...]  # the devices of each group that runs it, side by side
    size: int  # bytes of one rank's larger buffer: an all-gather's result, or else the operand

    @property
    def ranks(self) -> int:
        return len(self.groups[0])


class Wire(NamedTuple):
    """What the links alone add to a collective, at their own rates."""

    latency_us: float
    transfer_us: float


def collective_us(collective: Collective, topology: Topology, mode: Mode | None = None) -> float:
    """Returns a collective's modelled time in microseconds, by default in the default mode."""
    mode = mode or topology.mode()
    wire = wire_of(collective, topology)
    start_us = startup_us(collective.kind, collective.size, mode)
    is_direct = collective.kind in ("all-to-all", "permute")
    bandwidth = mode.all_to_all_bandwidth if is_direct else mode.bandwidth
    return start_us + wire.latency_us + wire.transfer_us / bandwidth


def startup_us(kind: Kind, size: int, mode: Mode) -> float:
    if kind == "all-to-all":
        return mode.all_to_all_us
    return mode.small_us if size <= mode.small_bytes else mode.startup_us


@lru_cache(maxsize=4096)
def wire_of(collective: Collective, topology: Topology) -> Wire:
    """Returns the time on the links of the slowest group.

    Each rank sends every other its piece directly, on all its links at once. An all-reduce
    does so twice: to reduce, and to gather. A permute's groups are pairs, and its piece is whole.
    """
    piece = collective.size / (1 if collective.kind == "permute" else collective.ranks)
    rounds = 2 if collective.kind == "all-reduce" else 1
    each = (_round(np.array(group), piece, topology) for group in collective.groups)
    slowest = max(each, key=sum)
    return Wire(rounds * slowest.latency_us, rounds * slowest.transfer_us)


def _round(devices: np.ndarray, piece: float, topology: Topology) -> Wire:
    slowest = Wire(0.0, 0.0)
    port_us = np.zeros(len(devices))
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
            slowest = max(slowest, Wire(level.latency_us, float(port_us.max())), key=sum)
    return slowest
