"""How devices are wired, read from data files: those in topologies/, or a user's own."""

import math
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ling_common.schema import (
    Number,
    Table,
    Violation,
    Whole,
    is_format,
    number_from,
    validate,
    whole_from,
)
from ling_common.text import parse_toml, read_text
from sharding.errors import ShardingError

Exchange = Literal["all_gather", "all_to_all"]
# A link to each other member; one port into a switch; or the port of the level below.
Wiring = Literal["mesh", "switch", "uplink"]

MAX_DEVICES = 1024
_MAX_FILE_MIB = 1
_FOLDER = Path(__file__).with_name("topologies")
_NETWORK = "network"
_CARD = "card"
DEFAULT_MODE = "default"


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
class Mode:
    """What collectives cost when they are issued in one way, such as from a captured graph.

    Attributes:
        bandwidth: A factor on every link's rate, in an all-reduce, all-gather or reduce-scatter.
            It may exceed 1, since those can relay a piece within a card.
        all_to_all_bandwidth: The same factor for an all-to-all or a transfer between two ranks.
        small_bytes: Up to this size, `small_us` takes the place of `startup_us`.
    """

    name: str
    startup_us: float
    all_to_all_us: float
    bandwidth: float = 1.0
    all_to_all_bandwidth: float = 1.0
    small_bytes: int = 0
    small_us: float = 0.0
    basis: str = "as its file gives it"


@dataclass(frozen=True)
class Topology:
    """How a cluster's devices are linked.

    Levels run from the innermost outwards, and neighbours there have adjacent ranks.

    Attributes:
        servers_in_chassis: How many of its `servers` make one server as it is sold.
        modes: The ways to issue collectives whose costs are known. The first is the default.
    """

    name: str
    chip: str
    exchange: Exchange  # the one that its software uses for experts
    startup_us: float  # of a collective
    all_to_all_us: float  # of an all-to-all, in its place
    levels: tuple[Level, ...]
    servers_in_chassis: int = 1
    modes: tuple[Mode, ...] = ()

    def mode(self, name: str = DEFAULT_MODE) -> Mode:
        """Returns the mode of that name, or the default if this topology has none such."""
        default, *others = self.modes or [Mode(DEFAULT_MODE, 0, 0)]
        default = replace(default, startup_us=self.startup_us, all_to_all_us=self.all_to_all_us)
        return next((mode for mode in others if mode.name == name), default)

    def cards(self, devices: int) -> int:
        """Returns the cards that hold so many devices. An A3 card has two dies, each a device."""
        innermost = self.levels[0]
        return -(-devices // (innermost.size if innermost.name == _CARD else 1))

    def describe(self, devices: int) -> str:
        """Counts devices as their maker does, as in `8 dies on 4 cards, half of a server`."""
        cards = self.cards(devices)
        held = _counted(cards, "card")
        if self.cards(2) == 1:
            held = f"{_counted(devices, 'die')} on {held}"
        if 2 * devices == self.server_devices:
            return f"{held}, half of a server"
        servers = _counted(-(-devices // self.server_devices), "server")
        return f"{held}, {'in ' if devices % self.server_devices else ''}{servers}"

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

    @property
    def server_devices(self) -> int:
        """The devices in one server as it is sold."""
        return self.devices // self.servers * self.servers_in_chassis

    @property
    def most_devices(self) -> int:
        """The most devices that adding servers can give."""
        each = self.devices // self.servers
        return MAX_DEVICES // each * each if self.levels[-1].name == _NETWORK else each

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
        """Returns this topology with as many servers as `devices` need."""
        return self.with_servers(-(-devices * self.servers // self.devices))


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


TopologyLike = str | os.PathLike[str] | Topology


def find_topology(topology: TopologyLike) -> Topology:
    """Returns a topology by name (`a2`, `a3`, or several servers as in `a2x4`) or from a file."""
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


def published_startups_us() -> tuple[float, float]:
    """Returns the least and the most that a small collective takes to start, in shipped modes."""
    modes = [mode for path in _FOLDER.glob("*.toml") for mode in _shipped(path.stem).modes]
    each = [mode.small_us if mode.small_bytes else mode.startup_us for mode in modes]
    return min(each), max(each)


@cache
def _shipped(name: str) -> Topology:
    return _read(_FOLDER / f"{name}.toml", name)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("not a line of text")
    return text


_Line = Annotated[str, AfterValidator(_printable), Field(description="a line of text in quotes")]
_Count = Annotated[Whole, whole_from(1, MAX_DEVICES)]
_Microseconds = Annotated[Number, number_from(0, 1e6)]


class _LinksTable(Table):
    """The keys that a [[level]] and the [network] share."""

    wiring: Wiring = Field("switch", description='"switch" or "mesh" or "uplink"')
    gb_per_s: Annotated[Number, number_from(0.001, 1e6)]
    efficiency: Annotated[Number, number_from(0.001, 1)] = 1.0
    latency_us: _Microseconds = 0.0
    basis: _Line = "as its file gives it"

    def as_level(self, name: str, size: int) -> Level:
        return Level(
            name, size, self.wiring, self.gb_per_s, self.efficiency, self.latency_us, self.basis
        )


class _LevelTable(_LinksTable):
    name: _Line = ""
    size: _Count


class _NetworkTable(_LinksTable):
    servers: _Count = 1
    servers_in_chassis: _Count = 1


class _ModeTable(Table):
    """The keys of a [mode.NAME], which the top of the file has too, for the default mode."""

    startup_us: _Microseconds = 10.0
    all_to_all_us: _Microseconds = 0.0  # by default `startup_us`
    bandwidth: Annotated[Number, number_from(0.001, 1000)] = 1.0
    all_to_all_bandwidth: Annotated[Number, number_from(0.001, 1000)] = 1.0
    small_bytes: Annotated[Whole, whole_from(0, 2**40)] = 0
    small_us: _Microseconds = 0.0
    basis: _Line = "as its file gives it"

    def as_mode(self, name: str) -> Mode:
        values = {key: getattr(self, key) for key in _ModeTable.model_fields}
        if "all_to_all_us" not in self.model_fields_set:
            values["all_to_all_us"] = self.startup_us
        return Mode(name, **values)


class _TopologyFile(_ModeTable):
    chip: _Line = "910B3"
    exchange: Exchange = Field("all_gather", description='"all_gather" or "all_to_all"')
    mode: dict[str, _ModeTable] = Field({}, description="a [mode.NAME] table for each mode")
    level: list[_LevelTable] = Field(min_length=1)
    network: _NetworkTable | None = Field(None, description="a table of keys")


def _read(path: Path, name: str) -> Topology:
    text = read_text(path, ShardingError, _MAX_FILE_MIB)
    values = parse_toml(text, str(path), ShardingError)
    try:
        if not is_format(values.pop("format", 1), 1):
            raise ShardingError("this version reads topologies of format 1. Upgrade ling-jax.")
        return _topology(validate(_TopologyFile, values, _explain), name)
    except ShardingError as error:
        raise ShardingError(f"{path}: {error}") from None


def _topology(file: _TopologyFile, name: str) -> Topology:
    levels = [
        table.as_level(table.name or f"level {number}", table.size)
        for number, table in enumerate(file.level, 1)
    ]
    if file.network:
        levels.append(file.network.as_level(_NETWORK, file.network.servers))
    if levels[0].wiring == "uplink":
        raise ShardingError("level 1 has no level below it, so its `wiring` cannot be uplink.")
    devices = math.prod(level.size for level in levels)
    if devices > MAX_DEVICES:
        raise ShardingError(f"it has {devices:,} devices, and the limit is {MAX_DEVICES:,}.")
    default = file.as_mode(DEFAULT_MODE)
    return Topology(
        name,
        file.chip,
        file.exchange,
        default.startup_us,
        default.all_to_all_us,
        tuple(levels),
        servers_in_chassis=file.network.servers_in_chassis if file.network else 1,
        modes=(default, *(table.as_mode(key) for key, table in file.mode.items())),
    )


def _explain(fault: Violation) -> ShardingError:
    match fault.location:
        case ("level", int(index), _):
            where = f"level {index + 1}"
        case ("level", *_):
            return ShardingError("it needs a [[level]] table for each level of a server's links.")
        case ("network", _):
            where = "[network]"
        case ("mode", name, _):
            where = f"[mode.{name!s:.40}]"
        case _:
            where = "the file"
    if fault.kind == "unknown":
        return ShardingError(f"{where} has an unknown key, `{fault.key}`.", fix=fault.fix)
    return ShardingError(f"`{fault.key}` in {where} is {fault.found}.", fix=fault.fix)
