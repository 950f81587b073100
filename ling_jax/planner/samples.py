"""Chooses the few steps that stand for all those of a workload, and finds what each costs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ling_jax.engine.micro_batches import piece_tokens
from ling_jax.engine.scheduler import MAX_PREFILL_ROWS
from ling_jax.planner.costs import PassCost, pass_costs
from ling_jax.planner.footprint import footprint
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.routing import busiest_rank
from ling_jax.planner.stages import StageCost, stage_costs
from ling_jax.planner.steps import Pass, decode_passes, middle_chunk, prefill_passes
from ling_jax.planner.traffic import Traffic
from sharding.exchange import expert_ranks

RATIO = 8  # between the sizes of the steps that are timed
SMALLEST_CHUNK = 32
LINEAR_FROM = 8192  # tokens, past which a chunk's time is taken to be in proportion to its size
_NEAR = 1.1  # lengths within this ratio are not timed apart

T = TypeVar("T")


@dataclass(frozen=True)
class Grid(Generic[T]):
    """Steps of one kind: some of each size, and then those of one size at other lengths.

    `by_keys` starts with one of `by_tokens`, or is empty if the length does not vary.
    """

    by_tokens: list[T]
    by_keys: list[T]


@dataclass(frozen=True)
class Sample:
    """What a step costs each stage.

    Attributes:
        tokens: Its tokens in prefill, or its rows in decode.
        keys: The mean number of keys that one of its tokens attends to.
    """

    tokens: int
    keys: float
    stages: list[StageCost]


@dataclass(frozen=True)
class Samples:
    """All that a simulation needs of a model on some hardware, whatever the stack."""

    prefill: Grid[Sample]
    decode: Grid[Sample]


def chosen_steps(
    deployment: Deployment, workload: Workload, traffic: Traffic
) -> tuple[Grid[list[Pass]], Grid[list[Pass]]]:
    """Returns the passes of the prefill steps to time, and of the decode steps."""
    return _prefill_steps(deployment, workload, traffic), _decode_steps(
        deployment, workload, traffic
    )


def passes_in(grids: Iterable[Grid[list[Pass]]]) -> list[Pass]:
    return [run for grid in grids for step in grid.by_tokens + grid.by_keys for run in step]


def take_samples(deployment: Deployment, workload: Workload, traffic: Traffic) -> Samples:
    """Times the chosen steps from their Executables."""
    grids = chosen_steps(deployment, workload, traffic)
    costs = pass_costs(deployment, passes_in(grids), workload.overlap)
    return samples_from(deployment, workload, grids, costs)


def samples_from(
    deployment: Deployment,
    workload: Workload,
    grids: Iterable[Grid[list[Pass]]],
    costs: Mapping[Pass, PassCost],
) -> Samples:
    def sampled(steps: Sequence[list[Pass]]) -> list[Sample]:
        return [_sample(deployment, workload, step, costs) for step in steps]

    return Samples(*(Grid(sampled(x.by_tokens), sampled(x.by_keys)) for x in grids))


def _prefill_steps(
    deployment: Deployment, workload: Workload, traffic: Traffic
) -> Grid[list[Pass]]:
    """A chunk of short prompts holds several, and a long prompt's is timed at its middle."""
    layout = deployment.layout
    budget = workload.batched_tokens
    together = min(MAX_PREFILL_ROWS, workload.sequences(layout))
    typical = traffic.typical_prompt
    longest = traffic.prompts[-1]
    shortest = SMALLEST_CHUNK if traffic.shares_prefixes else traffic.prompts[0]
    smallest = piece_tokens(min(budget, max(shortest, min(typical, SMALLEST_CHUNK))), layout.pp)
    largest = min(budget, together * longest, max(LINEAR_FROM, typical))
    count = 1 + math.ceil(math.log(largest / smallest, RATIO)) if largest >= 2 * smallest else 1
    sizes = np.geomspace(smallest, largest, count).round().astype(int).tolist()

    def step(size: int) -> list[Pass]:
        rows = max(1, min(together, size // typical))
        position = middle_chunk(workload.prompt_tokens, size) if size == budget else 0
        return prefill_passes(layout, workload, size // rows, position, rows)

    steps = [step(size) for size in sizes]
    if traffic.prompts[0] == longest <= smallest:
        return Grid(steps, [])
    reference = min(steps, key=lambda passes: abs(math.log(passes[0].batch.tokens / typical)))
    batch = reference[0].batch
    last = max(longest - batch.length, min(batch.length, workload.context - batch.length))
    positions = {0, last} if batch.position in (0, last) or longest > 4 * budget else {0}
    others = [
        prefill_passes(layout, workload, batch.length, position, batch.rows)
        for position in sorted(positions - {batch.position})
    ]
    return Grid(steps, [reference, *others])


def _decode_steps(deployment: Deployment, workload: Workload, traffic: Traffic) -> Grid[list[Pass]]:
    if traffic.mean_output == 1:
        return Grid([], [])
    layout = deployment.layout
    most = workload.sequences(layout)
    counts = [RATIO**n for n in range(math.ceil(math.log(most, RATIO))) if 2 * RATIO**n <= most]
    shortest = 1 + workload.drafts
    longest = max(shortest, traffic.context)
    typical = max(shortest, traffic.typical_context)
    typical = longest if longest < _NEAR * typical else typical
    steps = [decode_passes(layout, workload, rows, typical) for rows in (*counts, most)]
    lengths = sorted({shortest, longest} - {typical})
    others = [decode_passes(layout, workload, most, length) for length in lengths]
    return Grid(steps, [steps[-1], *others])


def _sample(
    deployment: Deployment, workload: Workload, step: list[Pass], costs: Mapping[Pass, PassCost]
) -> Sample:
    batch = step[0].batch
    wait = _routing_factor(deployment, workload, batch.tokens)
    stages = stage_costs(deployment, Counter(step), costs, wait)
    tokens = batch.rows if batch.is_decode else batch.tokens
    return Sample(tokens, batch.position + batch.length / 2, stages)


def _routing_factor(deployment: Deployment, workload: Workload, tokens: int) -> float:
    model = footprint(deployment)
    if not model.experts_per_token:
        return 1.0
    layout = deployment.layout.of_one_stage
    routed = tokens * expert_ranks(layout, "dp").size
    ranks = expert_ranks(layout).size
    return busiest_rank(
        routed, model.experts, model.experts_per_token, ranks, workload.routing_skew
    )
