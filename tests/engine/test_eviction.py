"""Eviction by importance, against plain LRU."""

from itertools import islice
from random import Random

import pytest
from bench_eviction import chats_and_documents, computed_tokens, no_pattern

from ling_jax import LLM, LingError
from ling_jax.engine import reuse
from ling_jax.engine.pool import Pool
from ling_jax.engine.prefix_cache import PrefixCache, Snapshot
from ling_jax.engine.reuse import Kind, ReuseHistory
from ling_jax.modules.cache import CacheSize

KIND = Kind("reply", 3)


def cache_of(*prefixes):
    """A page holds one token here, and prefixes share the pages of their common opening."""
    slots, pages = Pool(9), Pool(99)
    cache, page_of = PrefixCache(slots, pages), {}
    for prefix in prefixes:
        openings = [tuple(prefix[: n + 1]) for n in range(len(prefix))]
        new = {opening: pages.take() for opening in openings if opening not in page_of}
        page_of |= new
        slot = slots.take()
        cache.add(prefix, Snapshot(len(prefix), slot, tuple(map(page_of.get, openings))), KIND)
        slots.release([slot])
        pages.release(new.values())
    return cache, slots, pages


@pytest.mark.parametrize(
    ("make_trace", "most"), [(chats_and_documents, 0.8), (no_pattern, 1.02)], ids=["chats", "none"]
)
def test_importance_recomputes_less_than_lru_on_chats_and_no_more_without_a_pattern(
    make_trace, most
):
    trace = list(islice(make_trace(Random(1)), 150))
    unavoidable = computed_tokens(trace, CacheSize(10**4, 10**5), "lru")
    lru, ours = (computed_tokens(trace, CacheSize(48, 256), x) for x in ("lru", "importance"))
    assert lru > unavoidable and ours - unavoidable <= most * (lru - unavoidable)


def test_for_a_slot_the_entry_goes_that_is_cheapest_to_recompute_from_its_parent():
    long, other, longer = [1] * 20, [2] * 5, [1] * 22
    cache, slots, _ = cache_of(longer, other, long)
    cache.evict(slots)
    assert [x in cache for x in (long, other, longer)] == [True, True, False]


def test_for_a_page_no_entry_goes_that_would_free_none():
    opening, whole = [1], [1] * 20
    cache, _, pages = cache_of(opening, whole)
    cache.evict(pages)
    assert opening in cache and len(pages.free) == 98


def test_a_kind_of_prefix_is_as_likely_to_be_reused_as_the_earlier_ones_were():
    history, lone = ReuseHistory(), Kind("reply", 7)
    for n in range(8):
        history.note_save(b"chat %d" % n, KIND)
        history.note_save(b"document %d" % n, lone)
        history.note_prompt(b"chat %d, continued" % n)
    assert history.chance(history.note_save(b"another chat", KIND)) == 9 / 11
    assert history.chance(history.note_save(b"another document", lone)) == 1 / 11


def test_old_history_is_forgotten(monkeypatch):
    monkeypatch.setattr(reuse, "HISTORY", 4)
    history = ReuseHistory()
    for n in range(50):
        history.note_save(b"%d." % n, KIND)
        history.note_prompt(b"%d.." % n)
    records = [history.note_save(b"new %d" % n, KIND) for n in range(4)]
    assert history.chance(records[-1]) == 1 / 6


def test_an_unknown_policy_is_refused():
    with pytest.raises(LingError, match="Choose importance or lru"):
        LLM(prefix_eviction="fifo")
