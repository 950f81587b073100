"""Defines how much an engine may run at once, and sizes its caches to match."""

from dataclasses import dataclass, replace

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.errors import LingError
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import PAGE_SIZE, CacheSize
from sharding import Layout

MAX_DRAFTS = 3
MAX_SAVED_STATES = 128  # entries in the prefix cache
# These apply when no memory budget is given.
DEFAULT_POOL_TOKENS = 32768
DEFAULT_SAVED_BYTES = 2**30
# The share of a card's free memory for weights and caches. The rest is for activations and HCCL.
CARD_SHARE = 0.9


@dataclass(frozen=True)
class Limits:
    """The engine's limits. The arguments of `LLM` with the same names describe them."""

    max_model_len: int
    max_num_seqs: int
    prefill_chunk: int  # for each replica
    replicas: int = 1  # the degree of data parallelism
    drafts: int = 0
    prefix_caching: bool = False
    cache_bytes: int | None = None  # on each device

    @property
    def sequences(self) -> int:
        """The most sequences that run on one replica."""
        return -(-self.max_num_seqs // self.replicas)


def page_size(layout: Layout) -> int:
    """Returns the tokens in one of a sequence's pages, which lies across the cp ranks."""
    return PAGE_SIZE * layout.cp


def pages_for(tokens: int, layout: Layout) -> int:
    """Returns the number of pages that hold `tokens` tokens."""
    return -(-tokens // page_size(layout))


def sequence_bytes(model: CausalLM, drafts: int, tokens: int) -> int:
    """Returns the bytes of cache that one sequence takes on each device."""
    layout = model.partitioning.layout
    size = CacheSize(1, pages_for(tokens, layout), page_size(layout), drafts)
    return rank_bytes(model.cache_shapes(size))


def size_caches(model: CausalLM, limits: Limits) -> CacheSize:
    """Returns a replica's slots and pages, always enough for one sequence of full length.

    Of what a budget leaves after that, slots take up to half, and pages the rest.
    """
    layout = model.partitioning.layout

    def size(slots: int, pages: int) -> CacheSize:
        return CacheSize(slots, pages, page_size(layout), limits.drafts)

    slot_bytes = max(1, rank_bytes(model.cache_shapes(size(slots=1, pages=0))))
    page_bytes = max(1, rank_bytes(model.cache_shapes(size(slots=0, pages=1))))
    context_pages = pages_for(limits.max_model_len, layout)
    saved_states = MAX_SAVED_STATES if limits.prefix_caching else 0
    budget = limits.cache_bytes
    if budget is None:
        slots = limits.sequences + min(saved_states, DEFAULT_SAVED_BYTES // slot_bytes)
        pool_pages = min(context_pages * slots, DEFAULT_POOL_TOKENS // PAGE_SIZE)
        return size(slots, max(context_pages, pool_pages))

    least = slot_bytes + context_pages * page_bytes
    if budget < least:
        raise LingError(
            f"cache_bytes is {budget:,}, but one sequence of {limits.max_model_len:,} tokens needs "
            f"{least:,}. Raise it, or lower max_model_len."
        )
    affordable_slots = 1 + (budget - least) // 2 // slot_bytes
    slots = min(limits.sequences + saved_states, affordable_slots)
    affordable_pages = (budget - slots * slot_bytes) // page_bytes
    return size(slots, min(context_pages * slots, affordable_pages))


def smallest_caches(model: CausalLM, limits: Limits) -> CacheSize:
    """Returns the slot and the pages of one sequence of full length."""
    layout = model.partitioning.layout
    return CacheSize(1, pages_for(limits.max_model_len, layout), page_size(layout), limits.drafts)


def fit_caches(model: CausalLM, limits: Limits, card_bytes: int, weight_bytes: int) -> CacheSize:
    """Returns the default caches, or smaller ones if the weights leave too little of a card."""
    size = size_caches(model, limits)
    room = int(CARD_SHARE * card_bytes) - weight_bytes
    if rank_bytes(model.cache_shapes(size)) <= room:
        return size
    if room <= sequence_bytes(model, limits.drafts, limits.max_model_len):
        return smallest_caches(model, limits)
    return size_caches(model, replace(limits, cache_bytes=room))
