"""Fits a workload into one rank's memory, and sizes the caches that it would be served with."""

from dataclasses import dataclass, replace

from ling_jax.engine.limits import MAX_SAVED_STATES, page_size, pages_for
from ling_jax.modules.cache import CacheSize, Content
from ling_jax.planner.costs import pass_buffers
from ling_jax.planner.footprint import Stage, UnitBytes, replay_bytes, stages_of
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.steps import decode_passes, prefill_passes


@dataclass(frozen=True)
class Memory:
    """The bytes on one rank, of the fullest pipeline stage.

    The names are the keys of a plan's JSON. `kda_state` is any recurrent state, and
    `latent_cache` any attention's keys and values. MTP's parts are 0 without drafts.
    """

    weights: int
    kda_state: int
    convolution_history: int
    latent_cache: int
    index_cache: int  # sparse attention's keys
    mtp_weights: int
    mtp_latent_cache: int
    rollback: int  # what the stack holds to undo rejected drafts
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

    @property
    def cache_room(self) -> int:
        """What the budget leaves for a rank's caches."""
        held = self.rank_bytes
        others = held.weights + held.mtp_weights + held.activations + held.kernel_workspace
        return max(0, self.budget_bytes - others)


@dataclass(frozen=True)
class StepBytes:
    """The activations of the largest prefill and decode steps, and the largest workspace."""

    prefill: int
    decode: int
    workspace: int


def fit_memory(deployment: Deployment, workload: Workload, steps: StepBytes | None = None) -> Fit:
    """Returns the memory that a workload takes on each rank, and the concurrency that fits.

    It compiles the largest steps, unless `steps` gives an estimate of them.
    """
    layout = deployment.layout
    sequences = workload.sequences(layout)
    steps = steps or _compiled_step_bytes(deployment, workload)
    stages = stages_of(deployment, workload.drafts)
    fullest = max(stages, key=lambda x: _stage_memory(deployment, workload, x, sequences).total)
    asked = replace(
        _stage_memory(deployment, workload, fullest, sequences),
        activations=max(steps.prefill, steps.decode),
        kernel_workspace=steps.workspace,
    )
    budget = int(deployment.chip.hbm_gib * 2**30 * workload.memory_share)

    def most_sequences(stage: Stage) -> int:
        """At another concurrency, a decode step's activations are taken to be in proportion."""
        one = _stage_memory(deployment, workload, stage, sequences=1)
        weights = one.weights + one.mtp_weights
        sequence_bytes = max(1, one.total - weights)
        free = budget - weights - steps.workspace
        return min(
            (free - steps.prefill) // sequence_bytes,
            free * sequences // (sequences * sequence_bytes + steps.decode),
            workload.batched_tokens // (1 + workload.drafts),
        )

    one = _stage_memory(deployment, workload, fullest, sequences=1)
    keys = fullest.stack.caches["keys", "per_page"]
    mtp_keys = fullest.mtp.caches["keys", "per_page"]
    return Fit(
        rank_bytes=asked,
        total_bytes=asked.total,
        budget_bytes=budget,
        fits=asked.total <= budget,
        max_concurrency=max(min(map(most_sequences, stages)), 0) * layout.dp,
        kda_state_bytes_per_sequence=one.kda_state,
        convolution_bytes_per_sequence=one.convolution_history,
        latent_bytes_per_token=-(-keys // page_size(layout)),
        latent_bytes_per_token_with_mtp=-(-(keys + mtp_keys) // page_size(layout)),
    )


def persistent_memory(deployment: Deployment, workload: Workload, sequences: int) -> Memory:
    """Returns a rank's weights, and its caches for so many sequences. It compiles nothing."""
    stages = stages_of(deployment, workload.drafts)
    each = (_stage_memory(deployment, workload, stage, sequences) for stage in stages)
    return max(each, key=lambda memory: memory.total)


def full_caches(deployment: Deployment, workload: Workload) -> CacheSize:
    """Returns a replica's caches with room for every sequence at the full context."""
    layout = deployment.layout
    sequences = workload.sequences(layout)
    pages = sequences * pages_for(workload.context, layout)
    return CacheSize(sequences, pages, page_size(layout), workload.drafts)


def cache_size(
    deployment: Deployment, workload: Workload, fit: Fit, prefix_caching: bool
) -> CacheSize:
    """Returns the slots and pages that fit, or all that are asked for if not one sequence does.

    Slots take up to half of what one full sequence leaves, as in the engine.
    """
    wanted = full_caches(deployment, workload)
    if not fit.max_concurrency or (fit.fits and not prefix_caching):
        return wanted
    context_pages = pages_for(workload.context, deployment.layout)
    step_bytes = fit.rank_bytes.activations + fit.rank_bytes.kernel_workspace
    units = []
    for stage in stages_of(deployment, workload.drafts):
        one = _stage_memory(deployment, workload, stage, sequences=1)
        paged = one.latent_cache + one.mtp_latent_cache + one.index_cache
        slot_bytes = one.total - one.weights - one.mtp_weights - paged
        spare = max(0, fit.budget_bytes - step_bytes - one.total)
        units.append((spare, max(1, slot_bytes), max(1, paged // context_pages)))
    affordable = 1 + min(spare // 2 // slot_bytes for spare, slot_bytes, _ in units)
    affordable = max(affordable, min(wanted.slots, fit.max_concurrency // deployment.layout.dp))
    slots = min(wanted.slots + MAX_SAVED_STATES * prefix_caching, affordable)
    pages = min((spare - (slots - 1) * slot) // page for spare, slot, page in units)
    return replace(
        wanted, slots=slots, pages=min(context_pages + max(0, pages), slots * context_pages)
    )


def _compiled_step_bytes(deployment: Deployment, workload: Workload) -> StepBytes:
    layout = deployment.layout
    largest_chunk = prefill_passes(layout, workload, workload.batched_tokens, position=0)
    prefill = [pass_buffers(deployment, run) for run in largest_chunk]
    decode = [pass_buffers(deployment, run) for run in decode_passes(layout, workload)]
    return StepBytes(
        prefill=max(x.activations for x in prefill),
        decode=max(x.activations for x in decode),
        workspace=max(x.workspace for x in prefill + decode),
    )


def _stage_memory(
    deployment: Deployment, workload: Workload, stage: Stage, sequences: int
) -> Memory:
    drafts = workload.drafts
    loaded = stage.stack.caches + stage.mtp.caches if drafts else stage.stack.caches
    pages = pages_for(workload.context, deployment.layout)

    def held(unit: UnitBytes, content: Content) -> int:
        return sequences * (unit[content, "per_sequence"] + pages * unit[content, "per_page"])

    rollback = drafts * (held(loaded, "state") + held(loaded, "history"))
    if drafts and deployment.stack.constants.rollback == "replay":
        rollback = sequences * replay_bytes(deployment, stage.layers, drafts)
    return Memory(
        weights=stage.stack.weights,
        kda_state=held(loaded, "state"),
        convolution_history=held(loaded, "history"),
        latent_cache=held(stage.stack.caches, "keys"),
        index_cache=held(loaded, "index"),
        mtp_weights=stage.mtp.weights if drafts else 0,
        mtp_latent_cache=held(stage.mtp.caches, "keys") if drafts else 0,
        rollback=rollback,
    )
