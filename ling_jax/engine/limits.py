"""How much an engine may run at once, and the caches that this takes."""

from dataclasses import dataclass

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.errors import LingError
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import PAGE_SIZE, CacheSize
from sharding import Layout

MAX_DRAFTS, MAX_SAVED_STATES = 3, 128
DEFAULT_POOL_TOKENS, DEFAULT_SAVED_BYTES = 32768, 2**30  # when no budget is given


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    prefill_chunk: int  # for each replica
    replicas: int = 1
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

    slot, page = (max(1, rank_bytes(model.cache_shapes(x))) for x in (size(1, 0), size(0, 1)))
    context, budget = pages_for(limits.max_model_len, layout), limits.cache_bytes
    saved = MAX_SAVED_STATES if limits.prefix_caching else 0
    if budget is None:
        slots = limits.sequences + min(saved, DEFAULT_SAVED_BYTES // slot)
        return size(slots, max(context, min(context * slots, DEFAULT_POOL_TOKENS // PAGE_SIZE)))
    least = slot + context * page
    if budget < least:
        raise LingError(
            f"cache_bytes is {budget:,}, but one sequence of {limits.max_model_len:,} tokens needs "
            f"{least:,}. Raise it, or lower max_model_len."
        )
    slots = min(limits.sequences + saved, 1 + (budget - least) // 2 // slot)
    return size(slots, min(context * slots, (budget - slots * slot) // page))
