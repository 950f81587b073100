from hypothesis import given
from hypothesis import strategies as st

from ling_jax.engine.scheduler import Scheduler
from ling_jax.engine.sequence import Sequence

PAGES, PAGE_SIZE = 10, 4
# The step that it arrives at, its prompt's length, its reply's, and the step it is cancelled at.
REQUEST = st.tuples(st.integers(0, 20), st.integers(1, 30), st.integers(1, 10), st.integers(0, 200))


@given(st.lists(REQUEST, max_size=12), st.integers(1, 4), st.integers(1, 16))
def test_every_request_ends_nothing_is_shared_and_everything_comes_back(requests, slots, chunk):
    scheduler = Scheduler(slots, PAGES, PAGE_SIZE, chunk)
    sequences = [Sequence([0] * prompt, prompt, prompt + reply) for _, prompt, reply, _ in requests]
    for step in range(21 + sum(s.max_length for s in sequences)):
        for sequence, (arrival, _, _, cancelled) in zip(sequences, requests, strict=True):
            if step == arrival:
                scheduler.add(sequence)
            if step == cancelled:
                sequence.finish_reason = sequence.finish_reason or "cancelled"
        batch, running = scheduler.schedule(), scheduler.running

        assert sorted([s.slot for s in running] + scheduler.free_slots) == list(range(slots))
        held = [page for sequence in running for page in sequence.pages]
        assert sorted(held + scheduler.free_pages) == list(range(PAGES))
        decoding = [s for s in running if s.computed >= s.prompt_length]
        assert [work.sequence for work in batch[: len(decoding)]] == decoding
        assert sum(work.length for work in batch) <= max(chunk, len(decoding))
        for work in batch:
            sequence = work.sequence
            assert work.start == sequence.computed and not sequence.finish_reason
            sequence.computed += work.length
            assert sequence.computed <= min(
                len(sequence.token_ids), len(sequence.pages) * PAGE_SIZE
            )
            if sequence.computed == len(sequence.token_ids):
                sequence.token_ids.append(0)
            if len(sequence.token_ids) == sequence.max_length:
                sequence.finish_reason = "length"

    assert all(sequence.finish_reason for sequence in sequences)
    assert scheduler.schedule() == [] and len(scheduler.free_pages) == PAGES
