"""Counts one rank's memory, from the shapes and shardings of the model's own arrays."""

from collections import Counter
from dataclasses import dataclass

import jax

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.engine import programs
from ling_jax.engine.limits import page_size, pages_for
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import CacheSize, CacheSpecs, Content
from ling_jax.planner.formats import FORMATS, packed_bytes
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.launches import kernel_workspace
from ling_jax.planner.tasks import peak_activations
from ling_jax.planner.tracing import Batch, deployed_model, trace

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
    activations: int  # an estimate
    kernel_workspace: int  # an estimate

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
    model = deployed_model(deployment)
    layout = deployment.layout
    drafts = workload.drafts
    stack_weights = 0
    mtp_weights = 0
    for parameter in parameters(model):
        size = packed_bytes(parameter, model, FORMATS[deployment.weights])
        if parameter.path[0] == "mtp":
            mtp_weights += size
        else:
            stack_weights += size

    specs = model.cache_spec()
    stack = _unit_bytes(model, specs[: len(model.layers)])
    mtp = _unit_bytes(model, specs[len(model.layers) :])
    loaded = stack + mtp if drafts else stack

    # The largest step sets the workspace. A batch of decodes adds only its logits to that.
    tokens = workload.batched_tokens
    pages = pages_for(max(workload.context, tokens), layout)
    largest = trace(deployment, programs.forward, Batch(1, tokens, 0, pages, is_decode=False))
    peak = peak_activations(largest.tasks, largest.results)
    logits = largest.results[1].size
    workspace = kernel_workspace(deployment, largest)
    context = pages_for(workload.context, layout)

    def per_sequence(unit: UnitBytes, content: Content) -> int:
        return unit[content, "per_sequence"] + context * unit[content, "per_page"]

    state = per_sequence(loaded, "state")
    history = per_sequence(loaded, "history")

    def memory(sequences: int) -> Memory:
        return Memory(
            weights=stack_weights,
            kda_state=sequences * state,
            convolution_history=sequences * history,
            latent_cache=sequences * per_sequence(stack, "keys"),
            index_cache=sequences * per_sequence(loaded, "index"),
            mtp_weights=mtp_weights if drafts else 0,
            mtp_latent_cache=sequences * per_sequence(mtp, "keys") if drafts else 0,
            rollback=sequences * drafts * (state + history),
            activations=peak + sequences * (1 + drafts) * logits,
            kernel_workspace=workspace,
        )

    budget = int(deployment.chip.hbm_gib * 2**30 * workload.memory_share)
    asked = memory(workload.sequences(layout))
    fixed = memory(0).total
    sequence_bytes = memory(1).total - fixed
    most = max(0, budget - fixed) // sequence_bytes
    keys = "keys", "per_page"
    return Fit(
        rank_bytes=asked,
        total_bytes=asked.total,
        budget_bytes=budget,
        fits=asked.total <= budget,
        max_concurrency=min(most, tokens // (1 + drafts)) * layout.dp,
        kda_state_bytes_per_sequence=state,
        convolution_bytes_per_sequence=history,
        latent_bytes_per_token=-(-stack[keys] // page_size(layout)),
        latent_bytes_per_token_with_mtp=-(-(stack[keys] + mtp[keys]) // page_size(layout)),
    )


def _unit_bytes(model: CausalLM, specs: CacheSpecs) -> UnitBytes:
    """Returns the bytes that one slot and one page of these caches take on a rank."""
    size = CacheSize(slots=1, pages=1, page_size=page_size(model.partitioning.layout))
    totals = UnitBytes()
    for spec in jax.tree.leaves(specs):
        totals[spec.content, spec.held] += rank_bytes(spec.whole(size, model.partitioning))
    return totals
