"""The scheduler, against caches that hold token ids where the real ones hold tensors."""

from collections import Counter
from random import Random

import pytest

from ling_jax.engine.limits import Limits
from ling_jax.engine.scheduler import Scheduler
from ling_jax.engine.sequence import Sequence
from ling_jax.modules.cache import CacheSize

PAGE = 48  # so that saved states fall inside pages


class Simulation:
    """A slot holds the tokens that its state has seen, and a page the tokens written to it."""

    def __init__(self, slots=8, pages=64, sequences=4, chunk=512, drafts=0, **options):
        options = {"drafts": drafts, "prefix_caching": True} | options
        self.limits = Limits(10**6, sequences, chunk, **options)
        self.scheduler = Scheduler(CacheSize(slots, pages, PAGE), self.limits)
        self.states, self.pages = [None] * slots, [[None] * PAGE for _ in range(pages)]
        self.random, self.fed = Random(0), 0

    def add(self, prompt, reply=1):
        sequence = Sequence(list(prompt), len(prompt), len(prompt) + reply)
        self.scheduler.add(sequence)
        return sequence

    def run(self, *prompts, reply=1):
        sequences = [self.add(prompt, reply) for prompt in prompts]
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        return sequences

    def step(self):
        plan = self.scheduler.schedule()
        assert_books_balance(self.scheduler)
        assert [x.sequence for x in plan.decode] == [
            x for x in self.scheduler.running if x.is_decoding
        ]
        assert sum(work.length for work in plan.prefill) <= self.limits.prefill_chunk
        for copy in plan.copies:
            self.states[copy.to_slot] = self.states[copy.from_slot]
            self.pages[copy.to_page] = list(self.pages[copy.from_page])
        for work in plan.decode + plan.prefill:
            self._feed(work.sequence, work.start, work.length)
        return plan

    def _feed(self, sequence, start, length):
        ids, drafts = sequence.token_ids, sequence.drafts
        assert start == sequence.computed and not sequence.finish_reason
        assert start == 0 or self.states[sequence.slot] == ids[:start]
        assert [x for page in sequence.pages for x in self.pages[page]][:start] == ids[:start]
        for position, token in enumerate((ids + drafts)[start : start + length], start):
            self.pages[sequence.pages[position // PAGE]][position % PAGE] = token
        accepted = self.random.randint(0, len(drafts))
        ids += drafts[:accepted]
        sequence.computed += length - len(drafts) + accepted
        self.states[sequence.slot], self.fed = ids[: sequence.computed], self.fed + length
        if sequence.computed == len(ids):
            ids.append(self.random.randrange(10**6))
            count = min(self.limits.drafts, sequence.max_length - len(ids) - 1)
            sequence.drafts = [self.random.randrange(10**6) for _ in range(count)]
            assert sequence.computed + count - 1 <= len(sequence.pages) * PAGE  # MTP's latents
        if len(ids) == sequence.max_length:
            sequence.finish_reason = "length"


def assert_books_balance(scheduler):
    holders = [*scheduler.running, *scheduler.prefixes.entries.values()]
    slots = [holder.slot for holder in holders] + scheduler.slots.free
    pages = [*{page for holder in holders for page in holder.pages}, *scheduler.pages.free]
    assert sorted(slots) == list(range(scheduler.slots.size))
    assert sorted(pages) == list(range(scheduler.pages.size))


def assert_everything_comes_back(scheduler):
    while scheduler.prefixes.evict(scheduler.pages):
        pass
    assert not scheduler.running and not scheduler.waiting
    assert_books_balance(scheduler)


def test_whatever_happens_each_sequence_sees_its_own_past_and_ends():
    seen = Counter()
    for seed in range(300):
        random = Random(seed)
        simulation = Simulation(
            slots=random.randint(1, 8),
            pages=random.randint(7, 20),
            sequences=random.randint(1, 5),
            chunk=random.choice([7, 64, 100, 512]),
            drafts=random.randint(0, 3),
            prefix_caching=random.random() < 0.8,
            prefix_eviction="importance" if seed % 4 else "lru",
        )
        sequences, scheduler = [], simulation.scheduler
        for step in range(5000):
            if len(sequences) < 10 and random.random() < 0.2:
                earlier = random.choice(sequences).token_ids if sequences else []
                prompt = earlier[: random.choice([0, random.randint(0, 200), 200])]
                prompt += random.choices(range(9), k=random.randint(not prompt, 70))
                sequences.append(simulation.add(prompt, random.randint(1, 60)))
            if sequences and random.random() < 0.02:
                random.choice(sequences).cancel()
            if step == 100 and seed % 5 == 0:
                scheduler.restart()
                simulation.states = [None] * len(simulation.states)
            simulation.step()
            if len(sequences) == 10 and not (scheduler.running or scheduler.waiting):
                break
        assert all(sequence.finish_reason for sequence in sequences), seed
        assert_everything_comes_back(scheduler)
        for x in sequences:
            seen.update(
                preempted=x.preemptions > 0, hit=x.cached_tokens > 0, **{x.finish_reason: 1}
            )
    assert min(seen[kind] for kind in ("preempted", "hit", "cancelled", "length")) > 50


@pytest.mark.parametrize(
    ("length", "shared", "cached"),
    [(120, 100, 64), (200, 100, 0), (200, 150, 128), (200, 200, 200), (2000, 1700, 1536)],
)
def test_a_prompt_resumes_at_the_last_saved_state_that_it_shares(length, shared, cached):
    simulation = Simulation()
    simulation.run(range(length))
    [second] = simulation.run([*range(shared), -1])
    assert second.cached_tokens == cached


def test_the_place_where_two_prompts_parted_is_saved_for_a_third():
    simulation = Simulation(slots=16)
    runs = [simulation.run([*range(460), *[-n] * 300])[0] for n in (1, 2, 3)]
    assert [x.cached_tokens for x in runs] == [0, 256, 448]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    simulation.run(*[range(650)] * 4)
    assert simulation.fed == 650 + 3 * 10


def test_the_least_recently_used_prefix_is_evicted():
    simulation = Simulation(slots=3, sequences=1, prefix_eviction="lru")
    a, b, c, d = ([n] * 64 for n in range(4))
    simulation.run(a, b, c)
    simulation.scheduler.prefixes.touch(a)
    simulation.run(d)
    assert [x in simulation.scheduler.prefixes for x in (a, b, c, d)] == [True, False, True, True]


def test_a_hit_counts_as_a_use():
    simulation = Simulation(slots=4, sequences=1, prefix_eviction="lru")
    a, b, c = ([n] * 64 for n in range(3))
    simulation.run(a, b, [*a, 9], c, [9] * 64)
    assert a in simulation.scheduler.prefixes and b not in simulation.scheduler.prefixes


def test_a_long_prompt_does_not_hold_up_a_sequence_that_is_decoding():
    simulation = Simulation(chunk=16)
    short, long = simulation.add([1], reply=20), simulation.add(range(1000))
    for _ in range(20):
        simulation.step()
    assert short.finish_reason == "length" and 0 < long.computed < 1000
