"""Lists the ways to deploy a model on the machines on offer, and rejects those that cannot run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ling_jax.errors import LingError
from ling_jax.planner.footprint import footprint, stages_of
from ling_jax.planner.inputs import MAX_CONCURRENCY, Deployment, Workload
from ling_jax.planner.memory import Fit, StepBytes, fit_memory
from ling_jax.planner.report import format_bytes
from ling_jax.planner.traffic import Traffic
from sharding import Layout, ShardingError, Topology
from sharding.exchange import expert_ranks

PIPELINE_DEPTHS = (1, 2, 4)
USUAL_SEQUENCES = 128  # on one replica. More run together only if the clients need that
LARGEST_INSTANCE = 4  # times the smallest that holds the weights, unless one server is larger
_ACTIVATION_BYTES = 48  # for each token and channel of a step, until the step has been compiled


@dataclass(frozen=True)
class Candidate:
    """One instance of the model. Equal copies of it share the traffic, and nothing else.

    Its workload's concurrency is the most that it is planned for.
    """

    deployment: Deployment
    workload: Workload

    @property
    def layout(self) -> Layout:
        return self.deployment.layout

    @property
    def most_copies(self) -> int:
        return self.layout.topology.devices // self.layout.devices

    def cards(self, copies: int = 1) -> int:
        return self.layout.topology.cards(copies * self.layout.devices)

    def serving(self, concurrency: int) -> Workload:
        return replace(self.workload, concurrency=concurrency)


@dataclass(frozen=True)
class Rejection:
    """Why a layout in one weight format is not the answer."""

    layout: Layout
    weights: str
    reason: str


def estimated_fit(deployment: Deployment, workload: Workload) -> Fit:
    """Fits a workload with estimated activations, which grow with the ranks that send tokens."""
    senders = expert_ranks(deployment.layout.of_one_stage, "dp").size
    token_bytes = senders * deployment.config.hidden_size * _ACTIVATION_BYTES
    logit_bytes = 4 * deployment.config.vocab_size
    decoded = workload.sequences(deployment.layout) * (1 + workload.drafts)
    steps = StepBytes(
        workload.batched_tokens * token_bytes, decoded * (token_bytes + logit_bytes), 0
    )
    return fit_memory(deployment, workload, steps)


def candidates_of(
    base: Deployment, workloads: Sequence[Workload], traffic: Traffic
) -> Iterator[Candidate | Rejection]:
    """Yields each layout on the base's topology with each of `workloads`, or why it has none."""
    topology = base.layout.topology
    budget = base.chip.hbm_gib * 2**30 * workloads[0].memory_share
    weights = stages_of(base, drafts=0)[0].stack.weights
    layers = len(footprint(base).layers)
    counts = _instance_sizes(topology, weights / budget)
    layouts = [x for count in counts for x in _layouts(base, count) if x.pp <= layers]
    for layout in sorted(layouts, key=lambda x: (x.stage_devices, x.tp, x.ep)):  # to reuse models
        deployment = replace(base, layout=layout)
        if weights / layout.devices > budget:
            each = f"{format_bytes(weights / layout.devices)} of each rank's {format_bytes(budget)}"
            yield Rejection(layout, base.weights, f"the weights need {each}")
        elif reason := layout.misfit(deployment.extents):
            yield Rejection(layout, base.weights, reason)
        else:
            try:
                yield from _that_fit(deployment, workloads, traffic)
            except (LingError, ShardingError) as error:  # a module cannot be split so
                yield Rejection(layout, base.weights, str(error))


def _instance_sizes(topology: Topology, least: float) -> list[int]:
    """Returns the powers of two and the whole offer, as far as larger instances are of any use."""
    powers = (2**n for n in range(topology.devices.bit_length()))
    sizes = sorted({*powers, topology.devices})
    smallest = next((size for size in sizes if size >= least), sizes[-1])
    largest = max(topology.server_devices, LARGEST_INSTANCE * smallest)
    return [size for size in sizes if smallest / 2 <= size <= largest]


def _layouts(base: Deployment, devices: int) -> Iterator[Layout]:
    """Replicas share a layout only if they share experts. Otherwise copies serve as well."""
    topology = base.layout.topology
    for pp in (depth for depth in PIPELINE_DEPTHS if devices % depth == 0):
        each = devices // pp
        if each <= topology.server_devices or not base.has_experts:
            yield Layout(pp=pp, tp=each, topology=topology)
        if base.has_experts and each > 1:
            widths = (2**n for n in range(topology.server_devices.bit_length()))
            for tp, exchange in product(widths, ("all_gather", "all_to_all")):
                if each % tp == 0:
                    degrees = {"pp": pp, "dp": each // tp, "tp": tp, "ep": each}
                    yield Layout(**degrees, exchange=exchange, topology=topology)


def _that_fit(
    deployment: Deployment, workloads: Sequence[Workload], traffic: Traffic
) -> Iterator[Candidate | Rejection]:
    layout = deployment.layout
    fits = [estimated_fit(deployment, replace(x, concurrency=1)) for x in workloads]
    copies = layout.topology.devices // layout.devices
    needed = -(-(traffic.clients or 1) // copies)
    wanted = min(MAX_CONCURRENCY, max(USUAL_SEQUENCES * layout.dp, needed))
    for workload, fit in zip(workloads, fits, strict=True):
        if fit.max_concurrency:
            yield Candidate(
                deployment, replace(workload, concurrency=min(wanted, fit.max_concurrency))
            )
    if not any(fit.max_concurrency for fit in fits):
        least = min(fits, key=lambda fit: fit.total_bytes)
        each = (
            f"{format_bytes(least.total_bytes)} of each rank's {format_bytes(least.budget_bytes)}"
        )
        yield Rejection(layout, deployment.weights, f"one sequence needs {each}")
