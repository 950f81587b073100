"""A layout: how many ways requests, tokens, heads and experts are split, and how the ranks talk."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

from sharding.axes import MESH_AXES, RULES
from sharding.errors import ShardingError
from sharding.topology import MAX_DEVICES, Exchange, Topology, TopologyLike, find_topology

AllReduce = Literal["flat", "hierarchical"]

_DEGREES = ("dp", "sp", "tp", "ep", "cp")
# The vendor's recipe, on either machine: TP 8, with whole experts on each rank.
_OFFICIAL = ("a2", "a3")


@dataclass(frozen=True, init=False)
class Layout:
    """It takes dp x sp x tp devices.

    Attributes:
        dp: Splits requests, with their caches.
        sp: Splits the tokens of a prefill step.
        tp: Splits heads, dense MLPs and the vocabulary.
        ep: Splits the experts among the same devices, so it divides their number.
        cp: Spreads the latent cache over a replica's devices, so it divides sp x tp.
        exchange: How tokens reach their experts. By default as the topology's software does it.
        all_reduce: `hierarchical` sums inside a card or a server first.
        topology: By default as many A2 servers as it takes.
    """

    dp: int
    sp: int
    tp: int
    ep: int
    cp: int
    exchange: Exchange
    all_reduce: AllReduce
    topology: Topology

    def __init__(
        self,
        *,
        dp: int = 1,
        sp: int = 1,
        tp: int = 1,
        ep: int = 1,
        cp: int = 1,
        exchange: Exchange | None = None,
        all_reduce: AllReduce = "flat",
        topology: TopologyLike | None = None,
    ) -> None:
        for name, degree in zip(_DEGREES, (dp, sp, tp, ep, cp), strict=True):
            object.__setattr__(self, name, _checked_degree(name, degree))
        if self.devices > MAX_DEVICES:
            raise ShardingError(
                f"dp x sp x tp comes to {self.devices:,} devices; the limit is {MAX_DEVICES:,}."
            )
        wired = find_topology(topology) if topology else find_topology("a2").holding(self.devices)
        for name, choice, kind in (
            ("exchange", exchange or wired.exchange, Exchange),
            ("all_reduce", all_reduce, AllReduce),
        ):
            if choice not in get_args(kind):
                options = " or ".join(get_args(kind))
                raise ShardingError(f"A layout's {name} is {choice!r:.60}. Choose {options}.")
            object.__setattr__(self, name, choice)
        object.__setattr__(self, "topology", wired)
        if self.devices > wired.devices:
            raise self._refusal(
                f"it takes {self.devices} devices, and the topology {wired.name} has "
                f"{wired.devices}. Add servers, as in topology=a2x2"
            )
        if self.devices % self.ep:
            raise self._refusal(f"ep={ep} does not divide its {self.devices} devices, dp x sp x tp")
        if sp * tp % self.cp:
            raise self._refusal(f"cp={cp} does not divide a replica's {sp * tp} devices, sp x tp")

    @property
    def devices(self) -> int:
        return self.dp * self.sp * self.tp

    @property
    def mesh_shape(self) -> dict[str, int]:
        """ep takes all that it can from tp, whose ranks are neighbours, and then from sp."""
        tp_ep = math.gcd(self.ep, self.tp)
        sp_ep = math.gcd(self.ep // tp_ep, self.sp)
        dp_ep = self.ep // tp_ep // sp_ep
        sizes = self.dp // dp_ep, dp_ep, self.sp // sp_ep, sp_ep, tp_ep, self.tp // tp_ep
        return dict(zip(MESH_AXES, sizes, strict=True))

    def ways(self, axis: str | None) -> int:
        """The pieces into which a logical axis is cut."""
        return math.prod(self.mesh_shape[name] for name in RULES[axis])

    def check(self, extents: Sequence["Extent"]) -> None:
        """Refuses a layout that would cut what must stay whole."""
        if reasons := _misfits(self, extents):
            raise self._refusal("; ".join(reasons), extents)

    def __str__(self) -> str:
        """As `parse_layout` reads it, with defaults left out."""
        parts = [f"{name}={getattr(self, name)}" for name in _DEGREES if getattr(self, name) > 1]
        parts = parts or ["tp=1"]
        if parts == ["tp=8", "ep=8"] and self.topology.name in _OFFICIAL:
            parts = [self.topology.name]
        elif self.topology != find_topology("a2").holding(self.devices):
            parts.append(f"topology={self.topology.name}")
        parts += [f"exchange={self.exchange}"] * (self.exchange != self.topology.exchange)
        parts += [f"all_reduce={self.all_reduce}"] * (self.all_reduce != "flat")
        return ",".join(parts)

    def _refusal(self, reason: str, extents: Sequence["Extent"] = ()) -> ShardingError:
        nearest = "; ".join(map(str, _nearest(self, extents)))
        return ShardingError(
            f"The layout {self} cannot be used: {reason}. The nearest that can: {nearest}."
        )


@dataclass(frozen=True)
class Extent:
    """A logical axis holds `count` things that cannot be cut, such as "attention heads"."""

    axis: str
    count: int
    things: str


def parse_layout(layout: str | Layout | None, topology: TopologyLike | None = None) -> Layout:
    """Reads `a2`, `a3`, `dp=2,tp=4,ep=8` or `a3,all_reduce=hierarchical`. None is one device.

    `topology` replaces the layout's own.
    """
    if isinstance(layout, Layout):
        return replace(layout, topology=find_topology(topology)) if topology else layout
    if not isinstance(layout, str | None):
        raise ShardingError(f"A layout is a string or a sharding.Layout, not {layout!r:.60}.")
    parts = [] if layout is None else [part.strip() for part in layout.strip(" ,").split(",")]
    official: dict[str, Any] = {}
    if parts and parts[0].lower() in _OFFICIAL:
        machine = find_topology(parts.pop(0))
        official = {"tp": 8, "ep": 8, "exchange": machine.exchange, "topology": machine}
    given: dict[str, Any] = {}
    for part in parts:
        key, value = _setting(part)
        if key in given:
            raise ShardingError(f"The layout {layout!r:.60} gives {key} twice. Leave one out.")
        given[key] = value
    if topology:
        given["topology"] = topology
    return Layout(**official | given)


def valid_layouts(like: Layout, devices: int, extents: Sequence[Extent] = ()) -> Iterator[Layout]:
    """Those of every dp, tp and ep on that many devices, and otherwise as near `like` as fits."""
    sp = math.gcd(like.sp, devices)
    for tp in _divisors(devices // sp):
        for ep in _divisors(devices):
            cp = math.gcd(like.cp, sp * tp)
            layout = replace(like, dp=devices // sp // tp, sp=sp, tp=tp, ep=ep, cp=cp)
            if not _misfits(layout, extents):
                yield layout


def _setting(part: str) -> tuple[str, Any]:
    key, _, value = (text.strip() for text in part.partition("="))
    key = key.lower().replace("-", "_")
    if key in _DEGREES and value:
        return key, int(value) if re.fullmatch(r"[0-9]{1,9}", value) else value
    if key in ("exchange", "all_reduce") and value:
        return key, value.lower().replace("-", "_")
    if key == "topology" and value:
        return key, value
    raise ShardingError(
        f"A layout cannot hold {part!r:.60}. Give a2, a3, or settings such as dp=2,tp=4,ep=8. "
        f"The keys are {', '.join(_DEGREES)}, exchange, all_reduce and topology."
    )


def _checked_degree(name: str, degree: object) -> int:
    if not isinstance(degree, Integral) or isinstance(degree, bool) or degree < 1:
        raise ShardingError(f"A layout's {name} is {degree!r:.60}. Give a whole number from 1.")
    return int(degree)


def _misfits(layout: Layout, extents: Iterable[Extent]) -> list[str]:
    return [
        f"{x.count:,} {x.things} do not divide among {layout.ways(x.axis)} ranks"
        for x in extents
        if x.count % layout.ways(x.axis)
    ]


def _nearest(layout: Layout, extents: Sequence[Extent]) -> list[Layout]:
    """On the same devices, as far as the topology has them; then on a number close to that."""
    devices = min(layout.devices, layout.topology.devices)
    counts = {devices, 2 ** int(math.log2(devices))}
    for wanted in (layout.ep, layout.dp * layout.cp):
        if wanted <= layout.topology.devices:
            counts.add(max(wanted, devices))

    def distance(other: Layout) -> float:
        names = ("devices", *_DEGREES)
        return sum(abs(math.log(getattr(other, name) / getattr(layout, name))) for name in names)

    candidates = (x for count in sorted(counts) for x in valid_layouts(layout, count, extents))
    return sorted(candidates, key=distance)[:3]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
