"""Compiles a trace's kernels to Programs, and times them on the timing model."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

import ascend_xla_backend as ascend
from ascend_xla_backend.jax_internals import type_of
from ling_jax.engine.limits import page_size
from ling_jax.engine.programs import StepFunction
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.grouped_attention.api import attend_grouped
from ling_jax.kernels.sparse.api import attend_gathered, index_scores, top_k
from ling_jax.modules.base import modules_in
from ling_jax.planner.graph import Call
from ling_jax.planner.indices import Indices
from ling_jax.planner.inputs import Deployment
from ling_jax.planner.tasks import Task
from ling_jax.planner.tracing import Batch, Trace, deployed_model, trace
from sharding.exchange import expert_ranks

# Attention over more (query tile, page) pairs than this is timed at two shorter contexts.
MAX_ATTENTION_STEPS = 8192
SHORTEST_SAMPLE = 16  # pages
MAX_SAMPLED_SCORES = 2**23  # for top-k
# Past this many tokens for each sp and tp rank, other kernels are timed on so many and scaled up.
MAX_RANK_TOKENS = 8192
# The ragged batch's lengths and positions are these operands of an attention call.
_LENGTHS = 3
_POSITIONS = 4


@dataclass(frozen=True)
class _Launches:
    """The kernels of one call. Equal calls, in any layer or layout, are compiled and timed once."""

    text: str
    chip: ascend.Chip
    known: tuple[bytes | None, ...]  # the int32 operands that control addresses or branches
    equation: JaxprEqn = field(compare=False)

    def programs(self) -> list[ascend.Program]:
        """Compiles the call, with the known operands as constants."""
        equation = self.equation
        avals = [type_of(variable) for variable in equation.invars]

        def call(*unknown: Array) -> Sequence[Array]:
            operands = (
                x if data is None else np.frombuffer(data, np.int32).reshape(x.shape)
                for x, data in zip(unknown, self.known, strict=True)
            )
            return equation.primitive.bind(*operands, **equation.params)

        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals)
        return ascend.compile(call, *shapes, target=self.chip)


def kernel_times(
    deployment: Deployment, program: StepFunction, batch: Batch, traced: Trace
) -> dict[Task, float]:
    """Returns the microseconds of each kernel in `traced`, for one iteration of any loop around it.

    The kernels of one call share its time equally.
    """
    layout = deployment.layout
    short = replace(batch, length=min(batch.length, MAX_RANK_TOKENS * layout.tp * layout.sp))
    sampled = trace(deployment, program, short)
    indices = Indices(layout, traced, batch)
    short_indices = Indices(layout, sampled, short)
    found: dict[Task, float] = {}
    for (call, tasks), sample in zip(_calls(traced).items(), _calls(sampled), strict=True):
        if rule := _BY_CONTEXT.get(call.equation.params["name"]):
            time = rule(_CallTimer(deployment, call, indices.operands(call)), batch)
        else:
            timer = _CallTimer(deployment, sample, short_indices.operands(sample))
            is_experts = call.equation.params["name"] == _name(mix_experts)
            time = _experts_us(timer, short) if is_experts else timer.time_us({})
            time *= batch.length / short.length
        found.update(dict.fromkeys(tasks, time / len(tasks)))
    return found


def kernel_workspace(deployment: Deployment, traced: Trace) -> int:
    """Returns the most global memory that one Program takes for its hand-offs and spills."""
    sizes = []
    for call in _calls(traced):
        unknown = (None,) * len(call.inputs)
        launches = _Launches(_text(call.equation), deployment.chip, unknown, call.equation)
        sizes.append(_workspace(launches))
    return max(sizes)


def _calls(traced: Trace) -> dict[Call, list[Task]]:
    """Groups a trace's kernels by the call that launches them."""
    calls = defaultdict(list)
    for task in traced.tasks:
        if task.is_kernel:
            assert task.node.call
            calls[task.node.call].append(task)
    return calls


@dataclass(frozen=True)
class _CallTimer:
    """Times a call, with some of its int32 operands replaced."""

    deployment: Deployment
    call: Call
    operands: list[Any]  # None where they are not known

    def shape(self, number: int) -> tuple[int, ...]:
        """Returns the shape of one of the call's operands."""
        return tuple(type_of(self.call.equation.invars[number]).shape)

    def hint(self, name: str) -> int:
        """Returns the amount of some data-dependent work, from the module that declares it."""
        hints = (module.work_hints() for module in modules_in(deployed_model(self.deployment)))
        return next(each[name] for each in hints if name in each)

    def time_us(self, changes: Mapping[int, np.ndarray | int]) -> float:
        """Returns the call's time, given new values for some operands by their position."""
        equation = self.call.equation
        operands = list(self.operands)
        for number, value in changes.items():
            operands[number] = np.broadcast_to(np.asarray(value, np.int32), self.shape(number))
        known = tuple(None if x is None else x.tobytes() for x in operands)
        return _time_us(_Launches(_text(equation), self.deployment.chip, known, equation))


def _experts_us(call: _CallTimer, batch: Batch) -> float:
    """Times the experts, if the rank's even share of the routing falls on them at random."""
    layout = call.deployment.layout
    pieces = expert_ranks(layout, "sp").size if batch.is_decode else layout.sp
    choices = batch.tokens * call.hint("experts_per_token")
    count = -(-choices // (expert_ranks(layout, "tp").size * pieces))
    own_experts = call.shape(3)[0]
    return call.time_us({1: _choices(own_experts, count, call.shape(1))})


@lru_cache(maxsize=4)
def _choices(experts: int, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Draws `count` expert ids. The other entries are past the rank's experts, and are skipped."""
    choices = np.full(shape, experts, np.int32)
    choices.flat[:count] = np.random.default_rng(0).integers(experts, size=count)
    return choices


def _attention_us(call: _CallTimer, batch: Batch) -> float:
    """Times attention, taking it to be linear in the queries and in their mean context."""
    whole = int(call.operands[_LENGTHS][0])
    start = int(call.operands[_POSITIONS][0])
    tile = max(1, AttentionSchedule().query_rows // call.shape(0)[1])
    page = page_size(call.deployment.layout)

    def time(position: int, length: int) -> float:
        return call.time_us({_POSITIONS: position, _LENGTHS: length})

    def pages_allowed(length: int) -> int:
        return max(MAX_ATTENTION_STEPS // (batch.rows * -(-length // tile)), SHORTEST_SAMPLE)

    if not whole or start + whole <= pages_allowed(whole) * page:
        return time(start, whole)
    longest = min(whole, 4 * call.deployment.chip.groups * tile)  # two tiles for each vector core
    # A power of two, since the kernel takes pages in such groups.
    far = 2 ** int(math.log2(pages_allowed(longest))) * page

    def time_of_middle(length: int) -> float:
        position = start + (whole - length) // 2  # which keeps the mean context
        return _extrapolated(lambda x: time(x, length), position, far)

    # A core's first tile costs more than its later ones, so the time is not in proportion.
    return _extrapolated(time_of_middle, whole, longest)


def _scores_us(call: _CallTimer, batch: Batch) -> float:
    """Times sparse attention's indexer at the mean number of keys."""
    counts = call.operands[-1]
    page = call.shape(2)[1]
    far = max(MAX_ATTENTION_STEPS // len(counts), 8 * SHORTEST_SAMPLE) * page
    return _extrapolated(lambda x: call.time_us({-1: x}), int(counts.mean()), far)


def _top_k_us(call: _CallTimer, batch: Batch) -> float:
    """Times sparse attention's top-k at the mean number of scores."""
    counts = call.operands[-1]
    far = max(MAX_SAMPLED_SCORES // len(counts), 4096)
    return _extrapolated(lambda x: call.time_us({-1: x}), int(counts.mean()), far)


def _gathered_us(call: _CallTimer, batch: Batch) -> float:
    """Times sparse attention, if the chosen latents lie at random and evenly over cp ranks."""
    pages, page, _ = call.shape(1)
    run = call.hint("gathered_run")
    counts = call.operands[-1]
    if counts is None:
        context = batch.position + (batch.length + 1) // 2
        counts = -(-min(context, call.hint("gathered_tokens")) // call.deployment.layout.cp)
    blocks = np.random.default_rng(0).integers(pages * page // run, size=call.shape(2))
    return call.time_us({2: blocks * run, -1: counts})


def _extrapolated(time: Callable[[int], float], size: int, far: int) -> float:
    """Returns `time(size)`. Past `far`, it extrapolates from the times at `far` and half of it."""
    if size <= far:
        return time(size)
    return time(far) + (time(far) - time(far // 2)) * (size - far) / (far - far // 2)


def _name(jitted: Callable[..., Array | tuple[Array, ...]]) -> str:
    return str(jitted.__name__)


_BY_CONTEXT = {
    _name(attend): _attention_us,
    _name(attend_grouped): _attention_us,
    _name(index_scores): _scores_us,
    _name(top_k): _top_k_us,
    _name(attend_gathered): _gathered_us,
}


def _text(equation: JaxprEqn) -> str:
    return _jaxpr_text(equation.params["jaxpr"])


_jaxpr_text = lru_cache(maxsize=128)(str)  # layers share their jaxprs, and printing one is slow


@lru_cache(maxsize=512)
def _time_us(launches: _Launches) -> float:
    return sum(ascend.profile(program).time_us for program in launches.programs())


@lru_cache(maxsize=512)
def _workspace(launches: _Launches) -> int:
    return max(program.groups * program.workspace.size for program in launches.programs())
