"""Plans one workload under many layouts, and ranks them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.load import Load
from ling_jax.planner.memory import Fit, fit_memory
from ling_jax.planner.plan import Speed, model_load, model_speed
from ling_jax.planner.traffic import LatencyLimits, Request, uniform
from sharding import Layout
from sharding.collectives import Group
from sharding.layout import valid_layouts


@dataclass(frozen=True)
class Point:
    """The plan of one layout at one concurrency."""

    layout: Layout
    workload: Workload
    memory: Fit
    speed: Speed | None  # None if it does not fit
    load: Load | None

    @property
    def name(self) -> str:
        """Its layout, without the topology that the whole sweep shares."""
        return str(self.layout).replace(f",topology={self.layout.topology.name}", "")

    @property
    def tokens_per_s(self) -> float:
        """The throughput of replies that fill the context, counting their prompts' time."""
        return self.load.output_tokens_per_s if self.load else 0.0

    @property
    def is_within_limits(self) -> bool:
        """Whether it fits in memory, and its users see both latency limits kept."""
        return self.load is not None and self.load.passes()


def all_layouts(deployment: Deployment, devices: int) -> list[Layout]:
    """Returns every valid dp, tp and ep on the topology, with each way to dispatch to experts.

    The hierarchical all-reduce is tried where it differs, with experts on every rank.
    """
    layouts = []
    for layout in valid_layouts(deployment.layout, devices, deployment.extents):
        if layout.ep > 1 and not deployment.has_experts:
            continue
        layouts.append(layout)
        if layout.ep > 1:
            other = "all_gather" if layout.exchange == "all_to_all" else "all_to_all"
            layouts.append(replace(layout, exchange=other))  # type: ignore[arg-type]
        is_widest = layout.ep == devices or not deployment.has_experts
        if is_widest and Group(layout, layout.degree_axes("tp")).neighbours > 1:
            layouts.append(replace(layout, all_reduce="hierarchical"))
    return layouts


def plan_points(
    deployment: Deployment, workloads: Sequence[Workload], limits: LatencyLimits
) -> Iterator[Point]:
    """Plans each workload as a closed loop. One that does not fit in memory is not timed."""
    for workload in workloads:
        check_inputs(deployment, workload)
        memory = fit_memory(deployment, workload)
        if not memory.fits:
            yield Point(deployment.layout, workload, memory, None, None)
            continue
        prompt = workload.prompt_tokens
        request = Request(prompt, max(1, workload.context - prompt))
        traffic = uniform(request, workload.concurrency, request_rate=None)
        load = model_load(deployment, workload, traffic, memory, limits)
        yield Point(deployment.layout, workload, memory, model_speed(deployment, workload), load)


def rank(points: Sequence[Point]) -> list[Point]:
    """Returns each layout's point of highest throughput within the limits, best first.

    Layouts with no such point follow, each with its quickest.
    """

    def merit(point: Point) -> tuple[int, float]:
        if point.is_within_limits:
            return 0, -point.tokens_per_s
        if point.load:
            return 1, point.load.tpot_ms.mean
        return 2, point.memory.total_bytes

    best: dict[Layout, Point] = {}
    for point in sorted(points, key=merit):
        best.setdefault(point.layout, point)
    return list(best.values())
