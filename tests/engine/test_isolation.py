"""A request's logits and states are those that it would have alone."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from ling_jax import LLM
from ling_jax.engine.scheduler import Work
from ling_jax.engine.sequence import Sequence
from tests.support import BACKENDS, small_checkpoint


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=[pytest.mark.slow] * (x == "pallas")) for x in BACKENDS],
)
def runner(request, tmp_path_factory):
    folder = small_checkpoint(tmp_path_factory.mktemp("isolation") / "model")
    return LLM(folder, request.param, "float32", max_model_len=128, max_num_seqs=4)._engine.runner


def sequence(length, slot):
    ids = np.random.default_rng(length).integers(1, 512, length).tolist()
    return Sequence(ids, length, length, slot=slot, pages=[slot])


def feed(runner, *pieces):
    """Runs one step of (sequence, length) pieces, and gives each one's last logits."""
    batch = [Work(sequence, sequence.computed, length) for sequence, length in pieces]
    for sequence, length in pieces:
        sequence.computed += length
    step = runner.pack([batch], is_decode=all(length == 1 for _, length in pieces))
    return runner.collect(runner.forward(step)).logits[0, :, 0]


def held_for(runner, sequence):
    kda, mla = runner.caches
    slot = sequence.slot
    return [np.asarray(x)[slot].copy() for x in (kda.states, *kda.histories)] + [
        np.asarray(mla.pages)[slot, : sequence.computed].copy()
    ]


def assert_as_if_alone(runner, sequences, logits):
    together = [[row, *held_for(runner, s)] for s, row in zip(sequences, logits, strict=False)]
    for original, found in zip(sequences, together, strict=True):
        runner.reset()
        alone = replace(original, computed=0)
        expected = [feed(runner, (alone, original.computed))[0], *held_for(runner, alone)]
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=5e-5, equal_nan=False)


def test_a_short_prompt_does_not_see_its_neighbour_through_the_convolution(runner):
    long, short = sequence(9, slot=0), sequence(2, slot=1)
    assert_as_if_alone(runner, [long, short], feed(runner, (long, 9), (short, 2)))


def test_prompts_prefilled_together_in_pieces_then_decoded(runner):
    short, long = sequence(5 + 4, slot=3), sequence(70 + 4, slot=1)
    feed(runner, (short, 3), (long, 20))
    feed(runner, (long, 30), (short, 2))
    feed(runner, (long, 20))
    for _ in range(4):
        logits = feed(runner, (short, 1), (long, 1))
    assert_as_if_alone(runner, [short, long], logits)


@pytest.mark.parametrize("length", [1, 20])
def test_a_new_prompt_starts_from_nothing_whatever_its_slot_held(runner, length):
    feed(runner, (sequence(50, slot=0), 50))
    runner.stages[0].caches = jax.tree.map(lambda x: np.asarray(x) * np.nan, runner.caches)
    new = sequence(length, slot=0)
    assert_as_if_alone(runner, [new], feed(runner, (new, length)))


def test_decode_rows_can_share_a_step_with_a_prefill(runner):
    first, second, new = sequence(4, slot=2), sequence(7, slot=0), sequence(70, slot=1)
    feed(runner, (first, 3), (second, 6))
    logits = feed(runner, (first, 1), (second, 1), (new, 70))
    assert_as_if_alone(runner, [first, second, new], logits)
