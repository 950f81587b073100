"""Fits a mode's start-up and bandwidth to measured collectives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sharding.cost import Collective, Kind, collective_us, wire_of
from sharding.topology import Mode, Topology

_STARTUPS_US = np.geomspace(0.5, 5000, 461)  # in steps of 2%
_BANDWIDTHS = np.geomspace(0.01, 10, 346)
_SMALL_GAIN = 0.75  # a second start-up time must cut the error to this share, to be worth having
_LEAST_ON_EACH_SIDE = 3  # measurements, of the size at which the start-up changes


class Measurement(NamedTuple):
    """One collective among the first `ranks` devices. `size` is one rank's larger buffer."""

    kind: Kind
    ranks: int
    size: int
    time_us: float

    @property
    def collective(self) -> Collective:
        return Collective(self.kind, (tuple(range(self.ranks)),), self.size)

    def modelled_us(self, topology: Topology, mode: Mode) -> float:
        return collective_us(self.collective, topology.holding(self.ranks), mode)


class _Line(NamedTuple):
    startup_us: float
    bandwidth: float


def fit_mode(
    name: str, measurements: Sequence[Measurement], topology: Topology, base: Mode | None = None
) -> Mode:
    """Returns the mode with the least absolute error in the logarithms of the times.

    That pays little heed to outliers, which small messages have. An all-to-all has constants of
    its own. Those for which there is no measurement stay as in `base`, or the default mode.
    """
    mode = replace(base or topology.mode(), name=name)
    if exchanges := [x for x in measurements if x.kind == "all-to-all"]:
        line, _ = _fit_line(exchanges, topology)
        mode = replace(mode, all_to_all_us=line.startup_us, all_to_all_bandwidth=line.bandwidth)
    if others := [x for x in measurements if x.kind != "all-to-all"]:
        line, error = _fit_line(others, topology)
        mode = replace(mode, startup_us=line.startup_us, bandwidth=line.bandwidth)
        mode = replace(mode, small_bytes=0, small_us=0.0)
        mode = _with_small_messages(mode, others, topology, error)
    return mode


def _with_small_messages(
    mode: Mode, measurements: Sequence[Measurement], topology: Topology, error: float
) -> Mode:
    """HCCL can run small messages on the vector cores, where they start far sooner than others."""
    ordered = sorted(measurements, key=lambda x: x.size)
    best = mode
    least = _SMALL_GAIN * error
    for count in range(_LEAST_ON_EACH_SIDE, len(ordered) - _LEAST_ON_EACH_SIDE + 1):
        if ordered[count - 1].size == ordered[count].size:
            continue
        large, large_error = _fit_line(ordered[count:], topology)
        small, small_error = _fit_line(ordered[:count], topology, np.array([large.bandwidth]))
        if small_error + large_error < least and small.startup_us < large.startup_us:
            least = small_error + large_error
            best = replace(
                mode,
                startup_us=large.startup_us,
                bandwidth=large.bandwidth,
                small_bytes=(ordered[count - 1].size + ordered[count].size) // 2,
                small_us=small.startup_us,
            )
    return best


def _fit_line(
    measurements: Sequence[Measurement], topology: Topology, bandwidths: np.ndarray = _BANDWIDTHS
) -> tuple[_Line, float]:
    """Tries every start-up and bandwidth. Among equals, it takes the bandwidth nearest to 1."""
    errors = np.zeros((len(_STARTUPS_US), len(bandwidths)))
    for measurement in measurements:
        wire = wire_of(measurement.collective, topology.holding(measurement.ranks))
        modelled = _STARTUPS_US[:, None] + wire.latency_us + wire.transfer_us / bandwidths
        errors += np.abs(np.log(modelled / measurement.time_us))
    preferred = errors + 0.02 * np.abs(np.log(bandwidths))
    startup, bandwidth = np.unravel_index(preferred.argmin(), errors.shape)
    line = _Line(round(float(_STARTUPS_US[startup]), 1), round(float(bandwidths[bandwidth]), 2))
    return line, float(errors[startup, bandwidth])
