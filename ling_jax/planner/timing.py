"""Adds up the modelled time of steps, and attributes it to the model's parts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import ascend_xla_backend as ascend
from ascend_xla_backend.jax_internals import type_of
from ling_jax.engine.programs import StepFunction
from ling_jax.modules.base import Module, modules_in
from ling_jax.planner.graph import Value
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.launches import kernel_times
from ling_jax.planner.tasks import Task
from ling_jax.planner.tracing import Batch, deployed_model, trace
from sharding.cost import Collective, Kind, collective_us

# Format 1 of a plan's JSON always has these parts. A model's other scopes come after them.
_FORMAT_1_SCOPES = ("kda", "mla", "moe")
_OUTSIDE_LAYERS = ("embedding", "head")  # named scopes whose kernels count as glue
_CUBE_PRODUCTS = {2: 4096, 4: 1024}  # in a cycle of one core, by the bytes of an operand
_GROUP_BYTES = 2**18  # assumed: glue is launched on one core group for each so many that it moves


@dataclass(frozen=True)
class Pass:
    """A program that runs `count` times on one batch."""

    program: StepFunction
    batch: Batch
    count: int = 1


@dataclass(frozen=True)
class CollectiveUse:
    """A group of equal collectives in one part of a model.

    The sizes are those of one rank's larger buffer, in one of the collectives.
    """

    place: str
    kind: Kind
    ranks: int
    padded_bytes: int
    balanced_bytes: int
    time_us: float  # of one, at its balanced bytes
    count: int


@dataclass(frozen=True)
class Timing:
    """The modelled time of some passes, in total and by part."""

    total_ms: float
    parts_ms: dict[str, float]  # they add up; communication is the part that work does not hide
    hidden_ms: float  # the rest of the communication
    collectives: list[CollectiveUse]


def time_passes(
    deployment: Deployment, passes: Iterable[Pass], overlap: bool, copied_bytes: int = 0
) -> Timing:
    """Times passes that run one after another, and write `copied_bytes` to memory besides."""
    scopes = _layer_scopes(deployment)
    parts = dict.fromkeys((*_FORMAT_1_SCOPES, *scopes, "glue", "communication"), 0.0)
    unused = set(scopes).difference(_FORMAT_1_SCOPES)
    parts["glue"] = copied_bytes / _hbm_rate(deployment.chip)
    hidden = 0.0
    uses = Counter[CollectiveUse]()
    for run in passes:
        times = _task_times(deployment, run.program, run.batch)
        for task, time in times.items():
            place = _place(task, (*scopes, *_OUTSIDE_LAYERS))
            unused.discard(place)
            parts[_part(task, place, scopes)] += run.count * time
            if collective := task.collective:
                sizes = collective.size, _balanced(task).size
                each = time / task.node.trip_count
                use = CollectiveUse(place, collective.kind, collective.ranks, *sizes, each, count=0)
                uses[use] += run.count * task.node.trip_count
        if overlap:
            hidden += run.count * max(0, sum(times.values()) - overlapped_us(times))
    parts["communication"] -= hidden
    return Timing(
        sum(parts.values()) / 1000,
        {part: time / 1000 for part, time in parts.items() if part not in unused},
        hidden / 1000,
        [replace(use, count=count) for use, count in uses.items()],
    )


def overlapped_us(times: Mapping[Task, float]) -> float:
    """Returns the time of the tasks when collectives overlap computation, by list scheduling.

    The cores and the links each take the task that can start first. Ties go by program order.
    """
    producers: dict[Value, Task] = {value: task for task in times for value in task.node.outputs}
    awaited = {task: {producers[x] for x in task.reads if x in producers} for task in times}
    consumers = defaultdict(list)
    for task, earlier in awaited.items():
        for producer in earlier:
            consumers[producer].append(task)
    order = {task: number for number, task in enumerate(times)}
    ready = [task for task in times if not awaited[task]]
    inputs_at = dict.fromkeys(times, 0.0)
    free_at = {"links": 0.0, "cores": 0.0}

    def resource(task: Task) -> str:
        return "links" if task.collective else "cores"

    def start(task: Task) -> float:
        return max(inputs_at[task], free_at[resource(task)])

    while ready:
        task = min(ready, key=lambda task: (start(task), order[task]))
        ready.remove(task)
        end = start(task) + times[task]
        free_at[resource(task)] = end
        for consumer in consumers[task]:
            inputs_at[consumer] = max(inputs_at[consumer], end)
            awaited[consumer].remove(task)
            if not awaited[consumer]:
                ready.append(consumer)
    return max(free_at.values())


def _task_times(deployment: Deployment, program: StepFunction, batch: Batch) -> dict[Task, float]:
    """Returns each task's microseconds in one pass, over all iterations of its loops."""
    traced = trace(deployment, program, batch)
    kernels = kernel_times(deployment, program, batch, traced)
    link_us = lru_cache(lambda collective: collective_us(collective, deployment.layout.topology))

    def time(task: Task) -> float:
        if task.collective:
            return link_us(_balanced(task))
        return kernels[task] if task.is_kernel else _glue_us(task, deployment.chip)

    return {task: time(task) * task.node.trip_count for task in traced.tasks}


def _balanced(task: Task) -> Collective:
    """Returns a task's collective at the size that it has when routing is balanced."""
    padded = task.collective
    assert padded
    return Collective(padded.kind, padded.groups, math.ceil(padded.size * task.share))


def _glue_us(task: Task, chip: ascend.Chip) -> float:
    """Times a fusion as a launch, plus the slower of its HBM traffic and its matrix products."""
    traffic = float(task.traffic * task.share)
    equation = task.node.equation
    cube_us = 0.0
    if task.node.name == "dot_general":
        left = type_of(equation.invars[0])
        (contracted, _), _ = equation.params["dimension_numbers"]
        products = type_of(equation.outvars[0]).size * math.prod(left.shape[x] for x in contracted)
        is_wide = any(type_of(x).dtype.itemsize > 2 for x in equation.invars)
        cube_us = products / (_CUBE_PRODUCTS[4 if is_wide else 2] * chip.groups * chip.clock_mhz)
    groups = min(chip.groups, math.ceil(traffic / _GROUP_BYTES))
    launch_us = chip.speeds.launch_us + groups * chip.speeds.launch_group_us
    return launch_us + max(traffic / _hbm_rate(chip), cube_us)


def _hbm_rate(chip: ascend.Chip) -> float:
    """Returns the achievable memory bandwidth, in bytes a microsecond."""
    return chip.speeds.hbm_gb_per_s * chip.speeds.hbm_efficiency * 1000


def _layer_scopes(deployment: Deployment) -> list[str]:
    """Returns the names under which the model's modules ask for their time to be reported."""
    scopes = {module.scope for module in modules_in(deployed_model(deployment))}
    return sorted(scopes - {Module.scope})


def _place(task: Task, scopes: Sequence[str]) -> str:
    """Returns the outermost of `scopes` that a task was traced in."""
    return next((name for name in task.node.scope.split("/") if name in scopes), "other")


def _part(task: Task, place: str, layer_scopes: Sequence[str]) -> str:
    """Returns the column of a plan's times to which a task belongs."""
    if task.collective:
        return "communication"
    return place if task.is_kernel and place in layer_scopes else "glue"
