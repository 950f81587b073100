"""Groups a step's work into passes through the model, and says what each must bring back."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from ling_jax.engine.drawing import Draw, Draws, Method, pack_draws
from ling_jax.engine.micro_batches import micro_batches
from ling_jax.engine.packing import logit_rows
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.engine.run_ahead import MAX_STOP_IDS
from ling_jax.engine.runner import Results
from ling_jax.engine.scheduler import Batches, Plan, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.engine.speculation import Prediction
from ling_jax.modules.step import Step


@dataclass(frozen=True)
class Pass:
    """One pass through the model, with a micro-batch for each replica.

    Attributes:
        methods: Those by which the device can draw tokens.
    """

    batches: Batches
    is_decode: bool
    methods: tuple[Method, ...]

    @cached_property
    def works(self) -> list[Work]:
        return [work for batch in self.batches for work in batch]

    @property
    def rows(self) -> dict[Sequence, int]:
        """Each sequence's row in its replica's batch."""
        return {work.sequence: row for batch in self.batches for row, work in enumerate(batch)}

    @property
    def scored(self) -> list[bool]:
        """The values of `of_mtp` among the sequences that want the logits after every token."""
        sequences = (work.sequence for work in self.works)
        return sorted({x.of_mtp for x in sequences if isinstance(x, Scoring) and x.wants_logits})

    @property
    def wants_logits(self) -> bool:
        """Whether the host draws any of its tokens."""
        return sum(isinstance(x.sequence, Generation) for x in self.works) > len(self._on_device)

    @property
    def can_feed_next(self) -> bool:
        """Whether the next decode pass needs nothing of this one but the tokens that it draws."""
        if not self.is_decode or self.scored or len(self._on_device) < len(self.works):
            return False
        are_new = all(work.start + 1 == work.sequence.length for work in self.works)
        return are_new and all(len(x.stop_ids) <= MAX_STOP_IDS for x in self._on_device)

    def draws(self, step: Step) -> Draws | None:
        """Returns what the device is to draw from the logits of the step that holds this pass."""
        return pack_draws(list(self._draws(step)), logit_rows(step)) if self._on_device else None

    def predictions(self, results: Results, replica: int, row: int) -> list[Prediction]:
        """Returns a generation's tokens, if the device drew them, and otherwise its logits."""
        if self.batches[replica][row].sequence in self._on_device:
            assert results.tokens is not None
            return list(results.tokens[replica, row].tolist())
        assert results.logits is not None
        return list(results.logits[replica, row])

    @cached_property
    def _on_device(self) -> set[Generation]:
        sequences = (work.sequence for work in self.works)
        generations = (x for x in sequences if isinstance(x, Generation))
        return {x for x in generations if x.sampler.method in self.methods}

    def _draws(self, step: Step) -> Iterator[Draw]:
        rows = step.rows.count // len(self.batches)
        each_row = logit_rows(step) // step.rows.count
        for replica, batch in enumerate(self.batches):
            for row, work in enumerate(batch, replica * rows):
                sequence = work.sequence
                if isinstance(sequence, Generation) and sequence in self._on_device:
                    sampler = sequence.sampler
                    first = work.start + work.length - len(sequence.drafts)
                    for offset in range(each_row if sampler.params.temperature else 0):
                        key = sampler.key(first + offset)
                        yield Draw(row * each_row + offset, sampler.params, key)


def passes_for(plans: list[Plan], stages: int, methods: tuple[Method, ...]) -> list[Pass]:
    """Pairs up the replicas' micro-batches, those that decode and then those that prefill."""
    split = [micro_batches(plan, stages) for plan in plans]
    decodes = [[each.decode for each in own if each.decode] for own in split]
    prefills = [[each.prefill for each in own if each.prefill] for own in split]
    return [
        Pass([batch or [] for batch in batches], is_decode, methods)
        for kind, is_decode in ((decodes, True), (prefills, False))
        for batches in zip_longest(*kind)
    ]
