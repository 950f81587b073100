"""What one rank holds, from the shapes and shardings of the model's own arrays."""

from dataclasses import dataclass

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.engine import programs
from ling_jax.engine.limits import page_size, pages_for
from ling_jax.modules.step import CacheSize, KdaCache, MlaCache
from ling_jax.planner.formats import FORMATS, packed_bytes
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.launches import kernel_workspace
from ling_jax.planner.tasks import peak_activations
from ling_jax.planner.tracing import Batch, abstract_model, trace


@dataclass(frozen=True)
class Memory:
    """In bytes, on one rank. MTP's parts are 0 without drafts."""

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
        return sum(vars(self).values())


@dataclass(frozen=True)
class Fit:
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
    model, config, drafts = abstract_model(deployment), deployment.config, workload.drafts
    weights = {False: 0, True: 0}  # by whether they are the MTP layer's
    for parameter in parameters(model):
        is_mtp = parameter.name.startswith(f"model.layers.{config.num_hidden_layers}.")
        weights[is_mtp] += packed_bytes(parameter, config, FORMATS[deployment.weights])

    layout, page = deployment.layout, page_size(deployment.layout)
    unit = model.cache_shapes(CacheSize(slots=1, pages=1, page_size=page))
    main, mtp = unit[: config.num_hidden_layers], unit[config.num_hidden_layers :]
    state = rank_bytes([x.states for x in main if isinstance(x, KdaCache)])
    history = rank_bytes([x.histories for x in main if isinstance(x, KdaCache)])
    latent, mtp_latent = (
        rank_bytes([x.pages for x in part if isinstance(x, MlaCache)]) for part in (main, mtp)
    )
    paged = [x for x in (unit if drafts else main) if isinstance(x, MlaCache)]
    keys, recent = rank_bytes([x.index_keys for x in paged]), rank_bytes([x.recent for x in paged])

    # The largest step sets the workspace. A batch of decodes adds only its logits to that.
    tokens = workload.batched_tokens
    pages = pages_for(max(workload.context, tokens), layout)
    largest = trace(deployment, programs.forward, Batch(1, tokens, 0, pages, is_decode=False))
    peak, logits = peak_activations(largest.tasks, largest.results), largest.results[1].size
    workspace, context = kernel_workspace(deployment, largest), pages_for(workload.context, layout)

    def memory(sequences: int) -> Memory:
        return Memory(
            weights=weights[False],
            kda_state=sequences * state,
            convolution_history=sequences * history,
            latent_cache=sequences * context * latent,
            index_cache=sequences * (context * keys + recent),
            mtp_weights=weights[True] if drafts else 0,
            mtp_latent_cache=sequences * context * mtp_latent if drafts else 0,
            rollback=sequences * drafts * (state + history),
            activations=peak + sequences * (1 + drafts) * logits,
            kernel_workspace=workspace,
        )

    budget = int(deployment.chip.hbm_gib * 2**30 * workload.memory_share)
    asked, fixed = memory(workload.sequences(deployment.layout)), memory(0).total
    most = max(0, budget - fixed) // (memory(1).total - fixed)
    return Fit(
        asked,
        asked.total,
        budget,
        asked.total <= budget,
        min(most, tokens // (1 + drafts)) * deployment.layout.dp,
        state,
        history,
        -(-latent // page),
        -(-(latent + mtp_latent) // page),
    )
