"""How devices are wired, read from data files: those in topologies/, or a user's own."""

import codecs
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any, Literal, get_args

from sharding.errors import ShardingError

Exchange = Literal["all_gather", "all_to_all"]
# A link to each other member; one port into a switch; or the port of the level below.
Wiring = Literal["mesh", "switch", "uplink"]

MAX_DEVICES = 1024
_MAX_FILE_BYTES = 2**20
_FOLDER = Path(__file__).with_name("topologies")
_NETWORK = "network"


@dataclass(frozen=True)
class Level:
    """`size` members, each a device or a whole of the level below, and the links between them."""

    name: str
    size: int
    wiring: Wiring
    gb_per_s: float  # of one device's link, each way
    efficiency: float  # the share of that which a collective reaches
    latency_us: float
    basis: str  # what these figures rest on


@dataclass(frozen=True)
class Topology:
    """Levels run from the innermost outwards, and neighbours there have adjacent ranks."""

    name: str
    chip: str
    exchange: Exchange  # the one that its software uses for experts
    startup_us: float  # of a collective
    all_to_all_us: float  # of an all-to-all, in its place
    levels: tuple[Level, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        """The devices in one whole of each level."""
        return tuple(accumulate((level.size for level in self.levels), mul))

    @property
    def devices(self) -> int:
        return self.spans[-1]

    @property
    def servers(self) -> int:
        return self.levels[-1].size if self.levels[-1].name == _NETWORK else 1

    def with_servers(self, servers: int) -> "Topology":
        if servers == self.servers:
            return self
        *inside, network = self.levels
        if network.name != _NETWORK:
            raise ShardingError(
                f"The topology {self.name} is one server of {self.devices} devices. "
                "Give it a [network] table to join several."
            )
        most = MAX_DEVICES // (self.devices // self.servers)
        if not 1 <= servers <= most:
            raise ShardingError(f"{self.name} can have 1 to {most} servers, not {servers}.")
        name = self.name.removesuffix(f"x{self.servers}") + (f"x{servers}" if servers > 1 else "")
        return replace(self, name=name, levels=(*inside, replace(network, size=servers)))

    def holding(self, devices: int) -> "Topology":
        """With as many servers as `devices` take."""
        return self.with_servers(-(-devices * self.servers // self.devices))


TopologyLike = str | os.PathLike[str] | Topology


def find_topology(topology: TopologyLike) -> Topology:
    """`a2` or `a3`; several servers, as `a2x4`; or a .toml file."""
    if isinstance(topology, Topology):
        return topology
    if isinstance(topology, os.PathLike) or str(topology).lower().endswith(".toml"):
        return _read(Path(topology), os.fspath(topology))
    names = sorted(path.stem for path in _FOLDER.glob("*.toml"))
    match = re.fullmatch(rf"({'|'.join(names)})(?:x([0-9]{{1,9}}))?", str(topology).strip().lower())
    if not match:
        raise ShardingError(
            f"There is no topology {topology!r:.60}. Choose {' or '.join(names)}, several servers "
            f"as in {names[0]}x4, or a .toml file."
        )
    return _shipped(match[1]).with_servers(int(match[2] or 1))


@cache
def _shipped(name: str) -> Topology:
    return _read(_FOLDER / f"{name}.toml", name)


def _read(path: Path, name: str) -> Topology:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ShardingError("this is over the limit of 1 MiB. Check the path.")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
        return _topology(_Table(tomllib.loads(text), "the file"), name)
    except OSError as error:
        raise ShardingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ShardingError as error:
        raise ShardingError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ShardingError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def _topology(table: "_Table", name: str) -> Topology:
    if table.take("format", 1) != 1:
        raise ShardingError("this version reads topologies of format 1. Upgrade ling-jax.")
    entries = table.take("level", None)
    if not isinstance(entries, list) or not entries:
        raise ShardingError("it needs a [[level]] table for each level of a server's links.")
    levels = []
    for number, entry in enumerate(entries, 1):
        level = _Table(entry, f"level {number}")
        levels.append(_level(level, level.text("name", level.where), level.count("size", None)))
    if (entry := table.take(_NETWORK, None)) is not None:
        network = _Table(entry, "[network]")
        levels.append(_level(network, _NETWORK, network.count("servers", 1)))
    if levels[0].wiring == "uplink":
        raise ShardingError("level 1 has no level below it, so its `wiring` cannot be uplink.")
    if (devices := math.prod(level.size for level in levels)) > MAX_DEVICES:
        raise ShardingError(f"it has {devices:,} devices, and the limit is {MAX_DEVICES:,}.")
    startup = table.number("startup_us", 10, 0, 1e6)
    topology = Topology(
        name,
        table.text("chip", "910B3"),
        table.choice("exchange", get_args(Exchange)),
        startup,
        table.number("all_to_all_us", startup, 0, 1e6),
        tuple(levels),
    )
    table.finish()
    return topology


def _level(table: "_Table", name: str, size: int) -> Level:
    level = Level(
        name,
        size,
        table.choice("wiring", ("switch", "mesh", "uplink")),
        table.number("gb_per_s", None, 0.001, 1e6),
        table.number("efficiency", 1, 0.001, 1),
        table.number("latency_us", 0, 0, 1e6),
        table.text("basis", "as its file gives it"),
    )
    table.finish()
    return level


class _Table:
    """Typed access to a TOML table. A key that nothing takes is probably misspelt."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise ShardingError(f"{where} must be a table of keys.")
        self.where, self._values, self._known = where, values, list[str]()

    def take(self, key: str, default: Any) -> Any:
        self._known.append(key)
        return self._values.get(key, default)

    def number(self, key: str, default: float | None, least: float, most: float) -> float:
        value = self.take(key, default)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self._refusal(key, f"a number from {least:g} to {most:,.0f}")
        return float(value)

    def count(self, key: str, default: int | None) -> int:
        if (value := self.number(key, default, 1, MAX_DEVICES)) % 1:
            raise self._refusal(key, "a whole number")
        return int(value)

    def text(self, key: str, default: str) -> str:
        if not isinstance(value := self.take(key, default), str) or not value.isprintable():
            raise self._refusal(key, "a line of text in quotes")
        return value

    def choice(self, key: str, options: tuple[str, ...]) -> Any:
        """The first option is the default."""
        if (value := self.take(key, options[0])) not in options:
            raise self._refusal(key, " or ".join(f'"{option}"' for option in options))
        return value

    def finish(self) -> None:
        if unknown := [key for key in self._values if key not in self._known]:
            raise ShardingError(
                f"{self.where} has an unknown key, `{unknown[0]}`. "
                f"Its keys are {', '.join(self._known)}."
            )

    def _refusal(self, key: str, wanted: str) -> ShardingError:
        found = f"{self._values[key]!r:.60}" if key in self._values else "missing"
        return ShardingError(f"`{key}` in {self.where} is {found}, but it must be {wanted}.")
