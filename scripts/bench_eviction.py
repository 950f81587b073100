"""Counts the prompt tokens that the scheduler recomputes, under each way of evicting prefixes.

python scripts/bench_eviction.py

A token is recomputed if a cache with room for everything would have supplied it.
"""

from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from ling_jax.engine.limits import Eviction, Limits
from ling_jax.engine.scheduler import Scheduler
from ling_jax.engine.sequence import Sequence
from ling_jax.modules.cache import CacheSize

REQUESTS = 600
OPEN_CHATS = 12
# Slots and pages: the server's default, and then where states, pages and both are short.
MEMORIES = CacheSize(144, 256), CacheSize(24, 1024), CacheSize(144, 160), CacheSize(32, 256)


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]


def text(random: Random, least: int, most: int) -> list[int]:
    return [random.getrandbits(60)] * random.randint(least, most)


def chats_and_documents(random: Random) -> Iterator[Turn]:
    """Chats of about eight turns share a system prompt. One request in five is a lone document."""
    system = text(random, 1000, 1000)
    chats = [system] * OPEN_CHATS
    for _ in range(REQUESTS):
        if random.random() < 0.2:
            yield Turn(text(random, 4000, 12000), text(random, 50, 200))
            continue
        chat = random.randrange(OPEN_CHATS)
        turn = Turn(chats[chat] + text(random, 20, 200), text(random, 50, 400))
        chats[chat] = turn.prompt + turn.reply if random.random() < 7 / 8 else system
        yield turn


def no_pattern(random: Random) -> Iterator[Turn]:
    """Each request asks something new of any one of many documents, all as likely."""
    documents = [text(random, 200, 4000) for _ in range(60)]
    for _ in range(REQUESTS):
        yield Turn(random.choice(documents) + text(random, 20, 200), text(random, 50, 400))


TRACES: dict[str, Callable[[Random], Iterator[Turn]]] = {
    "Chats and documents": chats_and_documents,
    "No pattern": no_pattern,
}


def computed_tokens(trace: list[Turn], size: CacheSize, eviction: Eviction) -> int:
    """Serves one request at a time. A reply is written at once, since its steps save nothing."""
    limits = Limits(2**20, 1, 512, prefix_caching=True, prefix_eviction=eviction)
    scheduler = Scheduler(size, limits)
    computed = 0
    for prompt, reply in trace:
        sequence = Sequence(list(prompt), len(prompt), len(prompt) + len(reply))
        scheduler.add(sequence)
        while not sequence.is_decoding:
            sequence.computed += sum(work.length for work in scheduler.schedule().prefill)
        sequence.token_ids += reply
        scheduler.schedule()
        sequence.computed = len(sequence.token_ids) - 1
        sequence.finish_reason = "length"
        computed += len(prompt) - sequence.cached_tokens
    return computed


def main() -> None:
    print("| Trace | Slots | Pages | By LRU | By importance | Change | Of all prefill |")
    print("|---" * 7 + "|")
    for name, make_trace in TRACES.items():
        trace = list(make_trace(Random(0)))
        least = computed_tokens(trace, CacheSize(10**4, 10**5), "lru")
        for size in MEMORIES:
            lru = computed_tokens(trace, size, "lru")
            ours = computed_tokens(trace, size, "importance")
            counts = f"{size.slots} | {size.pages:,} | {lru - least:,} | {ours - least:,}"
            changes = f"{(ours - least) / (lru - least) - 1:+.0%} | {ours / lru - 1:+.0%}"
            print(f"| {name} | {counts} | {changes} |", flush=True)


if __name__ == "__main__":
    main()
