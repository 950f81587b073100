"""Defines how much an engine may run at once, and sizes its caches to match."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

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

Eviction = Literal["importance", "lru"]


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
    prefix_eviction: Eviction = "importance"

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
    """Returns the bytes of cache that one sequence takes on a device of the fullest stage."""
    layout = model.partitioning.layout
    size = CacheSize(1, pages_for(tokens, layout), page_size(layout), drafts)
    return max(_stage_bytes(model, size))


def size_caches(model: CausalLM, limits: Limits) -> CacheSize:
    """Returns a replica's slots and pages, always enough for one sequence of full length.

    Every pipeline stage has the same numbers of them, for its own layers.
    """
    layout = model.partitioning.layout
    if limits.cache_bytes is not None:
        least = sequence_bytes(model, limits.drafts, limits.max_model_len)
        if limits.cache_bytes < least:
            raise LingError(
                f"cache_bytes is {limits.cache_bytes:,}, but one sequence of "
                f"{limits.max_model_len:,} tokens needs {least:,}. Raise it, or lower "
                "max_model_len."
            )
        return _within(model, limits, [limits.cache_bytes] * layout.pp)

    smallest = smallest_caches(model, limits)
    slot_bytes = max(1, *_stage_bytes(model, replace(smallest, pages=0)))
    slots = limits.sequences + min(_saved_states(limits), DEFAULT_SAVED_BYTES // slot_bytes)
    pool_pages = min(smallest.pages * slots, DEFAULT_POOL_TOKENS // PAGE_SIZE)
    return replace(smallest, slots=slots, pages=max(smallest.pages, pool_pages))


def smallest_caches(model: CausalLM, limits: Limits) -> CacheSize:
    """Returns the slot and the pages of one sequence of full length."""
    layout = model.partitioning.layout
    return CacheSize(1, pages_for(limits.max_model_len, layout), page_size(layout), limits.drafts)


def fit_caches(
    model: CausalLM, limits: Limits, card_bytes: int, weight_bytes: Sequence[int]
) -> CacheSize:
    """Returns the default caches, or smaller ones if a stage's weights leave too little room."""
    rooms = [int(CARD_SHARE * card_bytes) - weights for weights in weight_bytes]

    def fits(size: CacheSize) -> bool:
        needs = _stage_bytes(model, size)
        return all(need <= room for need, room in zip(needs, rooms, strict=True))

    default = size_caches(model, limits)
    if fits(default):
        return default
    smallest = smallest_caches(model, limits)
    return _within(model, limits, rooms) if fits(smallest) else smallest


def _within(model: CausalLM, limits: Limits, budgets: Sequence[int]) -> CacheSize:
    """Returns the caches that fill a budget for each stage, which has room for one sequence.

    Of what is left after that sequence, slots take up to half, and pages the rest.
    """
    smallest = smallest_caches(model, limits)
    slot_bytes = _stage_bytes(model, replace(smallest, pages=0))
    page_bytes = _stage_bytes(model, replace(smallest, slots=0, pages=1))
    stages = list(zip(budgets, slot_bytes, page_bytes, strict=True))

    slots = limits.sequences + _saved_states(limits)
    for budget, slot, page in stages:
        if slot:
            slots = min(slots, 1 + (budget - slot - smallest.pages * page) // 2 // slot)
    pages = smallest.pages * slots
    for budget, slot, page in stages:
        if page:
            pages = min(pages, (budget - slots * slot) // page)
    return replace(smallest, slots=slots, pages=pages)


def _saved_states(limits: Limits) -> int:
    return MAX_SAVED_STATES if limits.prefix_caching else 0


def _stage_bytes(model: CausalLM, size: CacheSize) -> list[int]:
    """Returns the bytes of cache on a device of each pipeline stage."""
    return list(map(rank_bytes, model.cache_shapes_by_stage(size)))
