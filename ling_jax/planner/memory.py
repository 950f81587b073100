"""Counts one rank's memory, from the shapes and shardings of the model's own arrays."""

from collections import Counter
from dataclasses import dataclass, replace

import jax

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.engine.limits import page_size, pages_for
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize, CacheSpecs, Content
from ling_jax.planner.formats import FORMATS, packed_bytes
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.steps import compile_pass, decode_passes, deployed_model, prefill_passes

# One rank's bytes for one slot or one page, by what the arrays hold and how they are held.
UnitBytes = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Memory:
    """The bytes on one rank. MTP's parts are 0 without drafts.

    The names are the keys of a plan's JSON. `kda_state` is any recurrent state, and
    `latent_cache` any attention's keys and values.
    """

    weights: int
    kda_state: int
    convolution_history: int
    latent_cache: int
    index_cache: int  # sparse attention's keys
    mtp_weights: int
    mtp_latent_cache: int
    rollback: int  # a copy of the state and the history for each draft
    activations: int = 0  # the buffer plan of the step that takes most
    kernel_workspace: int = 0

    @property
    def total(self) -> int:
        """The sum of all the parts."""
        return sum(vars(self).values())


@dataclass(frozen=True)
class Fit:
    """Whether a workload fits in a rank's memory, and what each sequence and token adds."""

    rank_bytes: Memory
    total_bytes: int
    budget_bytes: int
    fits: bool
    max_concurrency: int
    kda_state_bytes_per_sequence: int
    convolution_bytes_per_sequence: int
    latent_bytes_per_token: int
    latent_bytes_per_token_with_mtp: int


def fit_memory(deployment: Deployment, workload: Workload) -> Fit:
    """Returns the memory that a workload takes on each rank, and the concurrency that fits."""
    layout = deployment.layout
    sequences = workload.sequences(layout)
    largest_chunk = prefill_passes(layout, workload, workload.batched_tokens, position=0)
    prefill = [compile_pass(deployment, run) for run in largest_chunk]
    decode = [compile_pass(deployment, run) for run in decode_passes(layout, workload)]
    prefill_bytes = max(x.activation_bytes for x in prefill)
    decode_bytes = max(x.activation_bytes for x in decode)
    workspace = max(x.workspace_bytes for x in prefill + decode)
    asked = replace(
        persistent_memory(deployment, workload, sequences),
        activations=max(prefill_bytes, decode_bytes),
        kernel_workspace=workspace,
    )

    # At another concurrency, a decode step's activations are taken to be in proportion.
    budget = int(deployment.chip.hbm_gib * 2**30 * workload.memory_share)
    weights = asked.weights + asked.mtp_weights
    one = persistent_memory(deployment, workload, sequences=1)
    sequence_bytes = one.total - weights
    free = budget - weights - workspace
    most = min(
        (free - prefill_bytes) // sequence_bytes,
        free * sequences // (sequences * sequence_bytes + decode_bytes),
        workload.batched_tokens // (1 + workload.drafts),
    )

    stack, mtp = _cache_bytes(deployed_model(deployment))
    keys = "keys", "per_page"
    return Fit(
        rank_bytes=asked,
        total_bytes=asked.total,
        budget_bytes=budget,
        fits=asked.total <= budget,
        max_concurrency=max(most, 0) * layout.dp,
        kda_state_bytes_per_sequence=one.kda_state,
        convolution_bytes_per_sequence=one.convolution_history,
        latent_bytes_per_token=-(-stack[keys] // page_size(layout)),
        latent_bytes_per_token_with_mtp=-(-(stack[keys] + mtp[keys]) // page_size(layout)),
    )


def persistent_memory(deployment: Deployment, workload: Workload, sequences: int) -> Memory:
    """Returns a rank's weights, and its caches for so many sequences. It compiles nothing."""
    model = deployed_model(deployment)
    drafts = workload.drafts
    stack_weights = 0
    mtp_weights = 0
    for parameter in parameters(model):
        size = packed_bytes(parameter, model, FORMATS[deployment.weights])
        if parameter.path[0] == "mtp":
            mtp_weights += size
        else:
            stack_weights += size

    stack, mtp = _cache_bytes(model)
    loaded = stack + mtp if drafts else stack
    pages = pages_for(workload.context, deployment.layout)

    def held(unit: UnitBytes, content: Content) -> int:
        return sequences * (unit[content, "per_sequence"] + pages * unit[content, "per_page"])

    return Memory(
        weights=stack_weights,
        kda_state=held(loaded, "state"),
        convolution_history=held(loaded, "history"),
        latent_cache=held(stack, "keys"),
        index_cache=held(loaded, "index"),
        mtp_weights=mtp_weights if drafts else 0,
        mtp_latent_cache=held(mtp, "keys") if drafts else 0,
        rollback=drafts * (held(loaded, "state") + held(loaded, "history")),
    )


def _cache_bytes(model: CausalLM) -> tuple[UnitBytes, UnitBytes]:
    """Returns the bytes of a slot and a page in the layer stack, and in the MTP layer."""
    specs = model.cache_spec()
    layers = len(model.layers)
    return _unit_bytes(model, specs[:layers]), _unit_bytes(model, specs[layers:])


def _unit_bytes(model: CausalLM, specs: CacheSpecs) -> UnitBytes:
    """Returns the bytes that one slot and one page of these caches take on a rank."""
    size = CacheSize(slots=1, pages=1, page_size=page_size(model.partitioning.layout))
    totals = UnitBytes()
    for spec in jax.tree.leaves(specs):
        totals[spec.content, spec.held] += rank_bytes(spec.whole(size, model.partitioning))
    return totals
