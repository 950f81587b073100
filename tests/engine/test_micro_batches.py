from hypothesis import given
from hypothesis import strategies as st

from ling_jax.engine.micro_batches import micro_batches, piece_tokens
from ling_jax.engine.scheduler import Copy, Plan, Work
from ling_jax.engine.sequence import Sequence


def work(start, length):
    return Work(Sequence([], 0, 0), start, length)


def tokens_of(works):
    return [(x.sequence, at) for x in works for at in range(x.start, x.start + x.length)]


def test_one_stage_has_a_decode_pass_and_then_a_prefill_pass():
    plan = Plan([Copy(1, 2)], [work(5, 1), work(9, 1)], [work(0, 700), work(64, 300)])
    assert micro_batches(plan, 1) == [Plan(plan.copies, plan.decode), Plan(prefill=plan.prefill)]


def test_a_chunk_is_cut_only_into_pieces_that_repay_reading_the_weights_again():
    def lengths(tokens):
        passes = micro_batches(Plan(prefill=[work(0, tokens)]), 4)
        return [each.prefill[0].length for each in passes]

    assert lengths(200) == [200]
    assert lengths(600) == [256, 256, 88]
    assert lengths(2048) == [512] * 4


@given(st.integers(0, 20), st.lists(st.integers(1, 600), max_size=4), st.integers(1, 5))
def test_every_token_is_in_one_micro_batch_and_in_order(rows, prompts, stages):
    plan = Plan([Copy(1, 2)], [work(7, 1) for _ in range(rows)], [work(3, n) for n in prompts])
    passes = micro_batches(plan, stages)
    decodes = [each.decode for each in passes if each.decode]
    pieces = [each.prefill for each in passes if each.prefill]

    assert [each.copies for each in passes] == [plan.copies] + [[]] * (len(passes) - 1)
    assert not any(each.decode and each.prefill for each in passes)
    assert len(decodes) == min(rows, stages)
    assert all(len(batch) - rows // stages in (0, 1) for batch in decodes)
    assert sorted(id(x) for batch in decodes for x in batch) == sorted(map(id, plan.decode))
    assert len(pieces) <= stages
    assert all(len(tokens_of(piece)) <= piece_tokens(sum(prompts), stages) for piece in pieces)
    assert tokens_of(x for piece in pieces for x in piece) == tokens_of(plan.prefill)
