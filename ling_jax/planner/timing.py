"""The modelled time of steps, and where it goes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import ascend_xla_backend as ascend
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
    """`count` runs of a program."""

    program: StepFunction
    batch: Batch
    count: int = 1


@dataclass(frozen=True)
class CollectiveUse:
    """Equal collectives in one part of a model. Bytes are of one rank's larger buffer, in one."""

    place: str
    kind: Kind
    ranks: int
    padded_bytes: int
    balanced_bytes: int
    time_us: float  # of one, at its balanced bytes
    count: int


@dataclass(frozen=True)
class Timing:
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
                each = time / task.node.turns
                use = CollectiveUse(place, collective.kind, collective.ranks, *sizes, each, count=0)
                uses[use] += run.count * task.node.turns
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
    """The cores and the links each take the task that can start first, or else the earliest."""
    makers: dict[Value, Task] = {x: task for task in times for x in task.node.outputs}
    awaited = {task: {makers[x] for x in task.reads if x in makers} for task in times}
    followers = defaultdict(list)
    for task, earlier in awaited.items():
        for maker in earlier:
            followers[maker].append(task)
    order = {task: number for number, task in enumerate(times)}
    ready, inputs_at = [x for x in times if not awaited[x]], dict.fromkeys(times, 0.0)
    free_at = {True: 0.0, False: 0.0}  # the links, and the cores

    def start(task: Task) -> float:
        return max(inputs_at[task], free_at[bool(task.collective)])

    while ready:
        task = min(ready, key=lambda task: (start(task), order[task]))
        ready.remove(task)
        free_at[bool(task.collective)] = end = start(task) + times[task]
        for follower in followers[task]:
            inputs_at[follower] = max(inputs_at[follower], end)
            awaited[follower].remove(task)
            ready += [follower] * (not awaited[follower])
    return max(free_at.values())


def _task_times(deployment: Deployment, program: StepFunction, batch: Batch) -> dict[Task, float]:
    kernels = kernel_times(deployment, program, batch)
    link_us = lru_cache(lambda collective: collective_us(collective, deployment.layout.topology))

    def time(task: Task) -> float:
        if task.collective:
            return link_us(_balanced(task))
        return kernels[task] if task.is_kernel else _glue_us(task, deployment.chip)

    return {task: time(task) * task.node.turns for task in trace(deployment, program, batch).tasks}


def _balanced(task: Task) -> Collective:
    padded = task.collective
    assert padded
    return Collective(padded.kind, padded.groups, math.ceil(padded.size * task.share))


def _glue_us(task: Task, chip: ascend.Chip) -> float:
    """A launch, and then its bytes through HBM or its products on the cube, whichever is slower."""
    traffic, equation, cube_us = float(task.traffic * task.share), task.node.equation, 0.0
    if task.node.name == "dot_general":
        left, (contracted, _) = equation.invars[0].aval, equation.params["dimension_numbers"][0]
        products = equation.outvars[0].aval.size * math.prod(left.shape[x] for x in contracted)
        is_wide = any(x.aval.dtype.itemsize > 2 for x in equation.invars)
        cube_us = products / (_CUBE_PRODUCTS[4 if is_wide else 2] * chip.groups * chip.clock_mhz)
    groups = min(chip.groups, math.ceil(traffic / _GROUP_BYTES))
    launch_us = chip.speeds.launch_us + groups * chip.speeds.launch_group_us
    return launch_us + max(traffic / _hbm_rate(chip), cube_us)


def _hbm_rate(chip: ascend.Chip) -> float:
    """In bytes a microsecond."""
    return chip.speeds.hbm_gb_per_s * chip.speeds.hbm_efficiency * 1000


def _layer_scopes(deployment: Deployment) -> list[str]:
    """Returns the names under which the model's modules ask for their time to be reported."""
    scopes = {module.scope for module in modules_in(deployed_model(deployment))}
    return sorted(scopes - {Module.scope})


def _place(task: Task, scopes: Sequence[str]) -> str:
    return next((name for name in task.node.scope.split("/") if name in scopes), "other")


def _part(task: Task, place: str, layer_scopes: Sequence[str]) -> str:
    if task.collective:
        return "communication"
    return place if task.is_kernel and place in layer_scopes else "glue"
