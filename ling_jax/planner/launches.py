"""Compiles a trace's kernels to Programs, and times them on the timing model."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascend_xla_backend as ascend
from ling_jax.engine.limits import PAGE_SIZE
from ling_jax.engine.programs import Program
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.planner.graph import Call
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.tasks import Task
from ling_jax.planner.tracing import Batch, Trace, trace

# Attention over more (query tile, page) pairs than this is timed at two shorter contexts.
MAX_ATTENTION_STEPS = 8192
SHORTEST_SAMPLE = 16  # pages
# With more tokens than this for each tp rank, other kernels are timed on that many and scaled up.
MAX_RANK_TOKENS = 8192


@dataclass(frozen=True)
class _Launches:
    """A call's kernels. Equal ones, of whatever layer or layout, are compiled and timed once."""

    text: str
    chip: ascend.Chip
    known: tuple[bytes | None, ...]  # the int32 operands that steer them
    equation: Any = field(compare=False)

    def programs(self) -> list[ascend.Program]:
        equation, avals = self.equation, [x.aval for x in self.equation.invars]

        def call(*unknown: Any) -> Any:
            operands = (
                x if data is None else np.frombuffer(data, np.int32).reshape(x.shape)
                for x, data in zip(unknown, self.known, strict=True)
            )
            return equation.primitive.bind(*operands, **equation.params)

        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals)
        return ascend.compile(call, *shapes, target=self.chip)


def kernel_times(deployment: Deployment, program: Program, batch: Batch) -> dict[Task, float]:
    """In microseconds. The kernels of one call share its time equally."""
    short = replace(batch, length=min(batch.length, MAX_RANK_TOKENS * deployment.layout.tp))
    traced, sampled = (trace(deployment, program, x) for x in (batch, short))
    found: dict[Task, float] = {}
    for (call, tasks), sample in zip(_calls(traced).items(), _calls(sampled), strict=True):
        if _is(call, attend):
            time = _attention_us(deployment, traced, call, batch)
        else:
            time = _time_us(_launches(deployment, sampled, sample, short))
            time *= batch.length / short.length
        found.update(dict.fromkeys(tasks, time / len(tasks)))
    return found


def kernel_workspace(deployment: Deployment, traced: Trace) -> int:
    """The most global memory that any one Program takes for its hand-offs and spills."""
    return max(
        _workspace(
            _Launches(_text(x.equation), deployment.chip, (None,) * len(x.inputs), x.equation)
        )
        for x in _calls(traced)
    )


def _calls(traced: Trace) -> dict[Call, list[Task]]:
    calls = defaultdict(list)
    for task in traced.tasks:
        if task.is_kernel:
            assert task.node.call
            calls[task.node.call].append(task)
    return calls


def _is(call: Call, operation: Any) -> bool:
    return call.equation.params["name"] == operation.__name__


def _launches(
    deployment: Deployment, traced: Trace, call: Call, batch: Batch, length: int | None = None
) -> _Launches:
    step = dict(zip(traced.step_values, jax.tree.leaves(batch.step(length)), strict=True))
    operands = [step.get(value) for value in call.inputs]
    if _is(call, mix_experts):
        _, chosen, *_ = (x.aval for x in call.equation.invars)
        assert chosen.dtype == jnp.int32
        operands[1] = _balanced_choices(deployment, batch.tokens, chosen.size)
    known = tuple(None if x is None else x.tobytes() for x in operands)
    return _Launches(_text(call.equation), deployment.chip, known, call.equation)


@lru_cache(maxsize=4)
def _balanced_choices(deployment: Deployment, tokens: int, room: int) -> np.ndarray:
    """The rank gets its even share of the choices, and they fall on its experts at random."""
    config, layout = deployment.config, deployment.layout
    experts = config.num_experts // layout.ep
    count = -(-tokens * config.num_experts_per_tok // layout.mesh_shape["tp_ep"])
    choices = np.full(room, experts, np.int32)
    choices[:count] = np.random.default_rng(0).integers(experts, size=count)
    return choices


def _attention_us(deployment: Deployment, traced: Trace, call: Call, batch: Batch) -> float:
    """Time is linear in the number of queries, and in the mean of their contexts."""

    def time(position: int, length: int) -> float:
        sample = replace(batch, position=position)
        return _time_us(_launches(deployment, traced, call, sample, length))

    heads = deployment.config.num_attention_heads // deployment.layout.tp
    tile = max(1, AttentionSchedule().query_rows // heads)

    def pages_allowed(length: int) -> int:
        return max(MAX_ATTENTION_STEPS // (batch.rows * -(-length // tile)), SHORTEST_SAMPLE)

    if batch.position + batch.length <= pages_allowed(batch.length) * PAGE_SIZE:
        return time(batch.position, batch.length)
    length = min(batch.length, 4 * deployment.chip.groups * tile)  # two tiles for each vector core
    position = batch.position + (batch.length - length) // 2  # which keeps the mean context
    # A power of two, since the kernel takes pages in such groups.
    far = 2 ** int(math.log2(pages_allowed(length))) * PAGE_SIZE
    if position <= far:
        return time(position, length) * batch.length / length
    slope = (time(far, length) - time(far // 2, length)) / (far // 2)
    return (time(far, length) + slope * (position - far)) * batch.length / length


def _text(equation: Any) -> str:
    return _jaxpr_text(equation.params["jaxpr"])


_jaxpr_text = lru_cache(maxsize=128)(str)  # layers share their jaxprs, and printing one is slow


@lru_cache(maxsize=512)
def _time_us(launches: _Launches) -> float:
    return sum(ascend.profile(program).time_us for program in launches.programs())


@lru_cache(maxsize=512)
def _workspace(launches: _Launches) -> int:
    return max(program.groups * program.workspace.size for program in launches.programs())
