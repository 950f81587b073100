"""However a sequence is cut into steps and batched, its outputs and its cache are the oracle's."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import configure
from ling_jax.modules.cache import CacheSize, empty_local_caches
from ling_jax.modules.step import Step
from tests.recurrent.conftest import HIDDEN

SLOTS, TOKENS, DRAFTS = 4, 80, 3


@dataclass
class Sequence:
    x: np.ndarray
    slot: int
    computed: int = 0


def sequence(length, slot):
    return Sequence(np.random.default_rng(length).standard_normal((length, HIDDEN), "f4"), slot)


class Runner:
    """Runs steps of one layer, and checks each against the oracle."""

    def __init__(self, kind, backend):
        self.layer, self.oracle = kind.layer(), kind.oracle
        configure(self.layer, backend)
        self.forward, self.commit = jax.jit(self.layer.forward), jax.jit(self.layer.commit)
        specs, size = self.layer.cache_spec(DRAFTS), CacheSize(SLOTS, 0)
        self.cache = empty_local_caches(specs, size, self.layer.partitioning, backend)

    def poison(self, slot):
        self.cache = jax.tree.map(lambda x: x.at[slot].set(np.nan), self.cache)

    def feed(self, *pieces, stride=None, accepted=None):
        """Runs (sequence, length) pieces. If `accepted` is given, the step is speculative."""
        spare = sorted({*range(SLOTS)} - {s.slot for s, _ in pieces})
        table = [(n, s.computed, s.slot) for s, n in pieces] + [(0, 0, slot) for slot in spare]
        lengths, positions, slots = np.int32(table).T
        starts = np.int32(np.arange(SLOTS) * stride if stride else lengths.cumsum() - lengths)
        rows = Rows(starts, lengths, positions, slots, stride)
        x = np.full((SLOTS * stride if stride else TOKENS, HIDDEN), 7, np.float32)
        for (s, length), start in zip(pieces, starts, strict=False):
            x[start : start + length] = s.x[s.computed : s.computed + length]
        step = Step(np.zeros(len(x), np.int32), rows, slots[:, None], accepted is not None)
        y, self.cache = self.forward(x, step, self.cache)
        kept = lengths if accepted is None else np.int32(accepted)
        if accepted is not None:
            self.cache = self.commit(replace(rows, lengths=kept), self.cache)
        for (s, length), start, count in zip(pieces, starts, kept, strict=False):
            self.check(s, np.asarray(y)[start : start + length], count)

    def check(self, sequence, y, kept):
        x, first = sequence.x.astype(np.float64), sequence.computed
        sequence.computed += kept
        found = [y, *(np.asarray(x)[sequence.slot] for x in self.held)]
        outputs, _ = self.oracle(self.layer, x[: first + len(y)])
        _, held = self.oracle(self.layer, x[: sequence.computed])
        for ours, theirs in zip(found, [outputs[first:], *held], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=True)

    @property
    def held(self):
        return self.cache.states, *self.cache.histories


@pytest.fixture(
    scope="module",
    params=["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla", "ascend"))],
)
def runner(kind, request):
    with ascend.emulate(shuffle=0):
        yield Runner(kind, request.param)


def test_a_short_prompt_does_not_see_its_neighbour_through_the_convolution(runner):
    runner.feed((sequence(9, slot=0), 9), (sequence(2, slot=1), 2))


def test_prompts_prefilled_together_in_pieces_then_decoded(runner):
    short, long = sequence(5 + 4, slot=3), sequence(70 + 4, slot=1)
    runner.feed((short, 3), (long, 20))
    runner.feed((long, 30), (short, 2))
    runner.feed((long, 20))
    runner.feed((short, 1), stride=1)  # the other's slot is in a padding row
    runner.feed((long, 1), stride=1)
    for _ in range(3):
        runner.feed((short, 1), (long, 1), stride=1)


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (1, None), (20, None)])
def test_a_new_prompt_starts_from_nothing_whatever_its_slot_held(runner, length, stride):
    runner.feed((sequence(50, slot=0), 50))
    runner.feed((sequence(length, slot=0), length), stride=stride)
    runner.poison(slot=0)
    runner.feed((sequence(length, slot=0), length), stride=stride)


def test_decode_rows_can_share_a_step_with_a_prefill(runner):
    first, second = sequence(4, slot=2), sequence(7, slot=0)
    runner.feed((first, 3), (second, 6))
    runner.feed((first, 1), (second, 1), (sequence(70, slot=1), 70))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_stays_in_its_own_sequence(runner):
    before, bad, after = sequence(11, slot=2), sequence(12, slot=0), sequence(13, slot=1)
    bad.x[0] = np.nan
    runner.feed((before, 10), (bad, 10), (after, 10))
    runner.feed((before, 1), (bad, 1), (after, 1), stride=1)


def test_rejected_drafts_leave_nothing_in_the_cache(runner):
    sequences = [sequence(20 + slot, slot) for slot in (2, 0, 3, 1)]
    runner.feed(*((s, 9) for s in sequences))
    runner.feed(*((s, 1 + DRAFTS) for s in sequences), stride=1 + DRAFTS, accepted=[1, 2, 3, 4])
    runner.feed(*((s, 1) for s in sequences), stride=1)
