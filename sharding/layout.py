"""A layout: how many ways layers, requests, tokens, heads and experts are split."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, Literal, get_args

from sharding.errors import ShardingError
from sharding.mesh_axes import MeshAxes, axes_of_degree, mesh_shape
from sharding.rules import DEGREES, Rules
from sharding.topology import MAX_DEVICES, Exchange, Topology, TopologyLike, find_topology

AllReduce = Literal["flat", "hierarchical"]
Partitioner = Literal["manual", "auto"]

# The vendor's recipe, on either machine: TP 8, with whole experts on each rank.
_OFFICIAL = ("a2", "a3")
_CHOICES = ("exchange", "all_reduce", "partitioner")


@dataclass(frozen=True, init=False)
class Layout:
    """How a model is spread over pp x dp x sp x tp devices.

    Attributes:
        pp: Pipeline parallelism, which splits the layers into stages. Each stage has dp x sp x tp
            consecutive devices, to which all the other settings apply.
        stages: The number of layers in each stage. By default they are as even as can be.
        dp: Data parallelism, which splits requests, with their caches.
        sp: Sequence parallelism, which splits the tokens of a prefill step.
        tp: Tensor parallelism, which splits heads, dense MLPs and the vocabulary.
        ep: Expert parallelism. It reuses a stage's devices, so it divides their number.
        cp: Context parallelism, which spreads the paged caches over a replica's devices. It
            divides sp x tp.
        exchange: How tokens are dispatched to their experts. By default it is the method that
            the topology's software uses.
        all_reduce: `hierarchical` sums inside a card or a server first.
        topology: By default as many A2 servers as it takes.
        rules: The degree that splits each logical axis, or None to replicate it. Rows that are
            given replace those of the default table.
        partitioner: `manual` runs a step under `shard_map` with explicit collectives. `auto`
            leaves the collectives to XLA, and needs the xla backend.
    """

    dp: int
    sp: int
    tp: int
    ep: int
    cp: int
    exchange: Exchange
    all_reduce: AllReduce
    topology: Topology
    rules: Rules
    partitioner: Partitioner
    pp: int
    stages: tuple[int, ...]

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
        rules: Mapping[str, str | None] | None = None,
        partitioner: Partitioner = "manual",
        pp: int = 1,
        stages: Sequence[int] = (),
    ) -> None:
        object.__setattr__(self, "pp", _checked_degree("pp", pp))
        object.__setattr__(self, "stages", _checked_stages(stages, pp))
        for name, degree in zip(DEGREES, (dp, sp, tp, ep, cp), strict=True):
            object.__setattr__(self, name, _checked_degree(name, degree))
        if self.devices > MAX_DEVICES:
            raise ShardingError(
                f"The layout comes to {self.devices:,} devices; the limit is {MAX_DEVICES:,}."
            )
        wired = find_topology(topology) if topology else find_topology("a2").holding(self.devices)
        for name, choice, kind in (
            ("exchange", exchange or wired.exchange, Exchange),
            ("all_reduce", all_reduce, AllReduce),
            ("partitioner", partitioner, Partitioner),
        ):
            if choice not in get_args(kind):
                options = " or ".join(get_args(kind))
                raise ShardingError(f"A layout's {name} is {choice!r:.60}. Choose {options}.")
            object.__setattr__(self, name, choice)
        object.__setattr__(self, "topology", wired)
        object.__setattr__(self, "rules", Rules(rules))
        if self.devices > wired.devices:
            raise self._refusal(
                f"it takes {self.devices} devices, and the topology {wired.name} has "
                f"{wired.devices}. {_how_to_grow(wired, self.devices)}"
            )
        if self.stage_devices % self.ep:
            raise self._refusal(
                f"ep={ep} does not divide its {self.stage_devices} devices, dp x sp x tp"
            )
        if sp * tp % self.cp:
            raise self._refusal(f"cp={cp} does not divide a replica's {sp * tp} devices, sp x tp")

    @property
    def devices(self) -> int:
        return self.pp * self.stage_devices

    @property
    def stage_devices(self) -> int:
        return self.dp * self.sp * self.tp

    @property
    def of_one_stage(self) -> "Layout":
        """The layout that each pipeline stage has on its own devices."""
        return replace(self, pp=1, stages=())

    def stage_layers(self, layers: int) -> list[range]:
        """Returns the layers of each stage. The last also has the head, so it takes no extra."""
        if self.pp > layers or (self.stages and sum(self.stages) != layers):
            raise ShardingError(
                f"The layout {self} cannot be used: the model has {layers} layers. Give each stage "
                "at least one, and all of them to some stage."
            )
        each, extra = divmod(layers, self.pp)
        counts = self.stages or [each + (stage < extra) for stage in range(self.pp)]
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The size of each axis of the device mesh, from the outermost."""
        return mesh_shape(self.dp, self.sp, self.tp, self.ep)

    def degree_axes(self, *degrees: str) -> MeshAxes:
        """Returns the mesh axes along which any of these degrees runs, in the mesh's order."""
        shape = self.mesh_shape
        wanted = {axis for degree in degrees for axis in axes_of_degree(shape, degree, self.cp)}
        return tuple(axis for axis in shape if axis in wanted)

    def mesh_axes(self, axis: str | None) -> MeshAxes:
        """Returns the mesh axes that the rules give a logical axis."""
        if axis in ("tokens", "slots"):
            return self.degree_axes("dp")
        if axis == "pages":
            return self.degree_axes("dp", "sp", "tp")
        if axis is not None and axis not in self.rules:
            raise ShardingError(
                f"An array has the logical axis {axis!r:.40}, for which there is no rule. Name it "
                f"one of {', '.join(self.rules)}, or None to replicate it."
            )
        degree = None if axis is None else self.rules[axis]
        taken = self.mesh_axes("experts") if axis == "expert_mlp" else ()
        return tuple(x for x in self.degree_axes(degree) if x not in taken) if degree else ()

    def size(self, mesh_axes: Iterable[str]) -> int:
        """Returns the number of ranks along some mesh axes."""
        shape = self.mesh_shape
        return math.prod(shape[name] for name in mesh_axes)

    def ways(self, axis: str | None) -> int:
        """Returns the number of pieces into which the rules cut a logical axis."""
        return self.size(self.mesh_axes(axis))

    def check(self, extents: Sequence["Extent"]) -> None:
        """Refuses a layout that cuts what must stay whole, or whose rules cannot be computed."""
        if reason := _unsupported_rule(self):
            raise ShardingError(f"The layout {self} cannot be used: {reason}.")
        if reasons := _misfits(self, extents):
            raise self._refusal("; ".join(reasons), extents)

    def misfit(self, extents: Sequence["Extent"]) -> str | None:
        """Says why `check` would refuse it, if it would."""
        return _unsupported_rule(self) or "; ".join(_misfits(self, extents)) or None

    def __str__(self) -> str:
        """The layout as `parse_layout` reads it, with defaults left out."""
        degrees = {name: getattr(self, name) for name in ("pp", *DEGREES)}
        parts = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
        if self.stages:
            parts.append(f"stages={'+'.join(map(str, self.stages))}")
        parts = parts or ["tp=1"]
        if parts == ["tp=8", "ep=8"] and self.topology.name in _OFFICIAL:
            parts = [self.topology.name]
        elif self.topology != find_topology("a2").holding(self.devices):
            parts.append(f"topology={self.topology.name}")
        for name, default in zip(_CHOICES, (self.topology.exchange, "flat", "manual"), strict=True):
            if getattr(self, name) != default:
                parts.append(f"{name}={getattr(self, name)}")
        parts.extend(map(self.rules.setting, self.rules.overridden))
        return ",".join(parts)

    def _refusal(self, reason: str, extents: Sequence["Extent"] = ()) -> ShardingError:
        nearest = "; ".join(map(str, _nearest(self, extents)))
        advice = f"The nearest that can: {nearest}" if nearest else "Change its degrees or rules"
        return ShardingError(f"The layout {self} cannot be used: {reason}. {advice}.")


@dataclass(frozen=True)
class Extent:
    """A logical axis holds `count` things that cannot be cut, such as "attention heads".

    Attributes:
        may_replicate: If the ranks do not divide the count, split the axis as far as they do and
            replicate it over the rest. Otherwise such a layout is refused.
    """

    axis: str
    count: int
    things: str
    may_replicate: bool = False


def parse_layout(layout: str | Layout | None, topology: TopologyLike | None = None) -> Layout:
    """Reads `a2`, `a3`, `dp=2,tp=4,ep=8`, `pp=2,stages=3+5` or `a3,rules.mlp=none`.

    None is one device. `topology` replaces the layout's own.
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
    rule_keys = [key for key in given if key.startswith("rules.")]
    rules = {key.removeprefix("rules."): given.pop(key) for key in rule_keys}
    return Layout(**official | given, rules=rules)


def valid_layouts(like: Layout, devices: int, extents: Sequence[Extent] = ()) -> Iterator[Layout]:
    """Yields every dp, tp and ep on that many devices, with all else as near `like` as fits."""
    if devices % like.pp:
        like = like.of_one_stage
    devices //= like.pp
    sp = math.gcd(like.sp, devices)
    for tp in _divisors(devices // sp):
        for ep in _divisors(devices):
            cp = math.gcd(like.cp, sp * tp)
            layout = replace(like, dp=devices // sp // tp, sp=sp, tp=tp, ep=ep, cp=cp)
            if not layout.misfit(extents):
                yield layout


def _setting(part: str) -> tuple[str, object]:
    key, _, value = (text.strip() for text in part.partition("="))
    key = key.lower().replace("-", "_")
    if key in ("pp", *DEGREES) and value:
        return key, _number(value)
    if key == "stages" and value:
        return key, [_number(count.strip()) for count in value.split("+")]
    if key in _CHOICES and value:
        return key, value.lower().replace("-", "_")
    if key.startswith("rules.") and value:
        return key, None if value.lower() in ("none", "null") else value.lower()
    if key == "topology" and value:
        return key, value
    raise ShardingError(
        f"A layout cannot hold {part!r:.60}. Give a2, a3, or settings such as dp=2,tp=4,ep=8. "
        f"The keys are {', '.join(('pp', *DEGREES, *_CHOICES))}, stages, topology and rules.AXIS."
    )


def _number(text: str) -> int | str:
    """Leaves anything but a whole number as text, for `Layout` to refuse by its name."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text


def _checked_stages(stages: Sequence[int], pp: int) -> tuple[int, ...]:
    if not isinstance(stages, list | tuple) or len(stages) not in (0, pp):
        raise ShardingError(
            f"A layout's stages are {stages!r:.60}, and its pp is {pp}. Give a count of layers "
            "for each stage, as in pp=2,stages=3+5."
        )
    return tuple(_checked_degree("count of layers in a stage", count) for count in stages)


def _how_to_grow(topology: Topology, devices: int) -> str:
    if devices > topology.most_devices:
        return "Give a larger topology. A file's [network] table joins several servers"
    larger = topology.holding(devices)
    if topology.name.lower().endswith(".toml"):
        return f"Set servers = {larger.servers} in its [network] table"
    return f"Give topology={larger.name}, which is {larger.describe(larger.devices)}"


def _checked_degree(name: str, degree: object) -> int:
    if not isinstance(degree, Integral) or isinstance(degree, bool) or degree < 1:
        raise ShardingError(f"A layout's {name} is {degree!r:.60}. Give a whole number from 1.")
    return int(degree)


def _unsupported_rule(layout: Layout) -> str | None:
    """Says why the manual partitioner cannot compute a rule, if there is such a rule.

    It never moves a weight. So ranks that split one must hold the same tokens, as tp ranks do,
    unless the tokens travel to the weight, as they do to experts.
    """
    if layout.partitioner == "auto":
        return None
    for axis in layout.rules:
        split_by, setting = set(layout.mesh_axes(axis)), layout.rules.setting(axis)
        if split_by and axis in ("embed", "latent"):
            return (
                f"{setting} splits an axis that the manual partitioner keeps whole. Set it to "
                "none, or add partitioner=auto"
            )
        if axis != "experts" and not split_by <= set(layout.degree_axes("tp")):
            return (
                f"{setting} splits weights among ranks that hold different tokens, and the "
                "manual partitioner never moves a weight. Set it to tp or none, or add "
                "partitioner=auto"
            )
    return None


def _misfits(layout: Layout, extents: Iterable[Extent]) -> list[str]:
    return [
        f"{extent.count:,} {extent.things} do not divide among {layout.ways(extent.axis)} ranks "
        f"({layout.rules.setting(extent.axis)})"
        for extent in extents
        if not extent.may_replicate and extent.count % layout.ways(extent.axis)
    ]


def _nearest(layout: Layout, extents: Sequence[Extent]) -> list[Layout]:
    """Returns up to three valid layouts, on the same number of devices or one close to it."""
    devices = min(layout.devices, layout.topology.devices)
    counts = {devices, 2 ** int(math.log2(devices))}
    for wanted in (layout.pp * layout.ep, layout.pp * layout.dp * layout.cp):
        if wanted <= layout.topology.devices:
            counts.add(max(wanted, devices))

    def distance(other: Layout) -> float:
        names = ("devices", "pp", *DEGREES)
        return sum(abs(math.log(getattr(other, name) / getattr(layout, name))) for name in names)

    candidates = (x for count in sorted(counts) for x in valid_layouts(layout, count, extents))
    return sorted(candidates, key=distance)[:3]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
