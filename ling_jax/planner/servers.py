"""Finds the fewest servers that hold a workload, and a layout for them. It compiles nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from ling_jax.errors import LingError
from ling_jax.planner.inputs import MAX_BATCHED_TOKENS, Deployment, Workload
from ling_jax.planner.memory import Fit, persistent_memory
from sharding import Layout, ShardingError
from sharding.exchange import expert_ranks
from sharding.layout import valid_layouts

STEP_TOKENS = (8192, 4096, 2048, 1024)  # the batched tokens that are tried, in turn
ACTIVATION_MARGIN = 2  # the least factor on a token's activations, under another layout


@dataclass(frozen=True)
class Choice:
    """A layout and a size of step with which a workload fits on so many servers.

    Attributes:
        rank_bytes: Its activations are an estimate, unless this is the plan's own layout.
    """

    servers: int
    layout: Layout
    batched_tokens: int
    rank_bytes: int


@dataclass(frozen=True)
class Servers:
    """The servers that a plan takes, and the fewest that hold its workload, if any number does."""

    devices_in_each: int
    used: int
    fewest: Choice | None


def count_servers(deployment: Deployment, workload: Workload, fit: Fit) -> Servers:
    """Searches below a plan's own servers if it fits, and otherwise up to the topology's limit."""
    layout = deployment.layout
    each = layout.topology.server_devices
    used = -(-layout.devices // each)
    most = (used - 1) * each if fit.fits else layout.topology.most_devices
    own_part = [layout.devices] if layout.devices < each and not fit.fits else []
    counts = [*own_part, *range(each, most + 1, each)]
    own = Choice(used, layout, workload.batched_tokens, fit.total_bytes) if fit.fits else None
    return Servers(each, used, next(_choices(deployment, workload, fit, counts), own))


def default_layout(deployment: Deployment) -> Layout:
    """Returns the layout whose tp and ep span its topology, if the model can be split so."""
    devices = deployment.layout.topology.devices
    experts = devices if deployment.has_experts else 1
    spanning = replace(deployment.layout, tp=devices, ep=experts)
    try:
        spanning.check(deployment.extents)
    except ShardingError:
        return _usual_layout(replace(deployment, layout=replace(spanning, tp=1, ep=1)), devices)
    return spanning


def _usual_layout(deployment: Deployment, devices: int) -> Layout:
    """Returns the layout with the widest tp that a server holds, and then the widest ep.

    The rest of the devices are replicas. A tp that already spans servers may stay as wide.
    """
    own = deployment.layout
    topology = own.topology.holding(devices)
    like = replace(own.of_one_stage, dp=1, sp=1, tp=1, ep=1, cp=1, topology=topology)
    widest = max(topology.server_devices, own.tp)
    layouts = [
        layout
        for layout in valid_layouts(like, devices, deployment.extents)
        if layout.tp <= widest and (layout.ep == 1 or deployment.has_experts)
    ]
    return max(layouts, key=lambda layout: (layout.tp, layout.ep))


def _choices(
    deployment: Deployment, workload: Workload, fit: Fit, counts: list[int]
) -> Iterator[Choice]:
    """Yields the ways to fit on each count of devices. cp is used only where it is needed."""

    @cache  # and so more replicas alone need no new model
    def weights_and_sequence(tp: int, ep: int, cp: int) -> tuple[int, int] | None:
        smallest = replace(usual, dp=ep // math.gcd(ep, tp), cp=cp)
        try:
            one = persistent_memory(replace(deployment, layout=smallest), workload, sequences=1)
        except LingError:  # a layer cannot split its sequences
            return None
        weights = one.weights + one.mtp_weights
        return weights, one.total - weights

    sizes = dict.fromkeys(min(size, workload.batched_tokens) for size in STEP_TOKENS)
    for devices in counts:
        usual = _usual_layout(deployment, devices)
        sequences = workload.sequences(usual)
        servers = -(-devices // usual.topology.server_devices)
        for tokens, cp in product(sizes, dict.fromkeys((1, usual.tp))):
            if not (held := weights_and_sequence(usual.tp, usual.ep, cp)):
                continue
            weights, sequence = held
            tokens = max(tokens, sequences * (1 + workload.drafts))
            step = _step_bytes(deployment.layout, workload, fit, usual, tokens)
            total = weights + sequences * sequence + step
            if total <= fit.budget_bytes and tokens <= MAX_BATCHED_TOKENS:
                yield Choice(servers, replace(usual, cp=cp), tokens, total)


def _step_bytes(own: Layout, workload: Workload, fit: Fit, other: Layout, tokens: int) -> int:
    """Estimates a step's activations and workspace under another layout, from the plan's own.

    They grow with the step's tokens, and with the replicas that send tokens to one rank's experts.
    """
    senders, own_senders = (expert_ranks(x.of_one_stage, "dp", "sp").size for x in (other, own))
    factor = max(ACTIVATION_MARGIN, senders / own_senders) * tokens / workload.batched_tokens
    return int(factor * fit.rank_bytes.activations) + fit.rank_bytes.kernel_workspace
