"""Plans one workload under many layouts, and ranks them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ling_jax.planner.inputs import Deployment, Workload, check_inputs
from ling_jax.planner.memory import Fit, fit_memory
from ling_jax.planner.plan import Speed, model_speed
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

    @property
    def name(self) -> str:
        """Its layout, without the topology that the whole sweep shares."""
        return str(self.layout).replace(f",topology={self.layout.topology.name}", "")

    @property
    def tokens_per_s(self) -> float:
        """The throughput of replies that fill the context, counting their prompts' time."""
        if not self.speed:
            return 0.0
        workload = self.workload
        reply = workload.context - workload.prompt_tokens + 1
        prefill_ms = workload.sequences(self.layout) * self.speed.first_token_ms
        decode_ms = (reply - 1) * self.speed.time_per_token_ms
        return 1000 * workload.concurrency * reply / (prefill_ms + decode_ms)

    def meets(self, token_ms: float, first_token_ms: float) -> bool:
        """Returns whether it fits in memory and is within both latency limits."""
        if not (speed := self.speed):
            return False
        return speed.time_per_token_ms <= token_ms and speed.first_token_ms <= first_token_ms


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


def plan_points(deployment: Deployment, workloads: Sequence[Workload]) -> Iterator[Point]:
    """Plans each workload. One that does not fit in memory is not timed."""
    for workload in workloads:
        check_inputs(deployment, workload)
        memory = fit_memory(deployment, workload)
        speed = model_speed(deployment, workload) if memory.fits else None
        yield Point(deployment.layout, workload, memory, speed)


def rank(points: Sequence[Point], token_ms: float, first_token_ms: float) -> list[Point]:
    """Returns each layout's point of highest throughput within the limits, best first.

    Layouts with no such point follow, each with its quickest.
    """

    def merit(point: Point) -> tuple[int, float]:
        if point.meets(token_ms, first_token_ms):
            return 0, -point.tokens_per_s
        if point.speed:
            return 1, point.speed.time_per_token_ms
        return 2, point.memory.total_bytes

    best: dict[Layout, Point] = {}
    for point in sorted(points, key=merit):
        best.setdefault(point.layout, point)
    return list(best.values())
