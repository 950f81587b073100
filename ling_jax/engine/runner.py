"""Runs steps on the model's devices, and brings their results back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ling_jax.engine import drawing, programs, run_ahead
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.drawing import Draws
from ling_jax.engine.images import ImageRunner
from ling_jax.engine.limits import Limits
from ling_jax.engine.modelled import StepLog
from ling_jax.engine.packing import (
    decode_shapes,
    logit_rows,
    pack,
    padded,
    prefill_shapes,
    with_successors,
)
from ling_jax.engine.run_ahead import Links
from ling_jax.engine.scheduler import Batches, Copy
from ling_jax.engine.stage import Stage, start_stages
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.base import Stream
from ling_jax.modules.cache import Caches, CacheSize
from ling_jax.modules.step import Patches, Step

_DRAW = programs.Standalone(drawing.draw)
_FEED = programs.Standalone(run_ahead.feed)


class InFlight(NamedTuple):
    """The results of a step that has been started. They are on the last stage's devices.

    Attributes:
        hidden: Every token's hidden state.
        logits: [token, vocab], if the host wants them.
        tokens: [token], if they were drawn on the device.
    """

    step: Step
    hidden: Array
    logits: Array | None
    tokens: Array | None


class Results(NamedTuple):
    """A step's predictions after each row's last token or, if it is speculative, each token.

    Attributes:
        logits: [replica, row, token, vocab].
        tokens: [replica, row, token].
    """

    logits: np.ndarray | None
    tokens: np.ndarray | None


class Runner:
    """Packs the scheduler's work into arrays, and runs the model's pipeline stages on them.

    Attributes:
        methods: Those by which its devices draw tokens.
        runs_ahead: Whether a decode pass can take its tokens from the last, on the device.
    """

    def __init__(
        self,
        model: CausalLM,
        size: CacheSize,
        limits: Limits,
        device: JaxDevices,
        forbidden_ids: np.ndarray,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        """`forbidden_ids` are never drawn on the device."""
        self._vocabulary = model.config.vocab_size
        self._size = size
        self._replicas = limits.replicas
        self._table_width = -(-limits.max_model_len // size.page_size)
        self._device = device
        self.stages = start_stages(model, size, device)
        self._last = self.stages[-1]
        self.methods = device.methods
        is_whole_model = len(self.stages) == jax.process_count() == 1
        self.runs_ahead = device.is_asynchronous and is_whole_model and not limits.drafts
        forbidden = np.zeros((self._replicas, self._vocabulary), bool)
        forbidden[:, forbidden_ids] = True
        self._forbidden = self._last.put(forbidden)
        self._no_tokens = self._last.put(np.zeros(self._replicas, np.int32))
        self._copy = partial(programs.copy, drafts=size.drafts)
        self.log: StepLog | None = None  # if set, it is told of each Executable that is called
        # It is told of each call on the devices first, if other processes are to repeat them.
        self.announce: Callable[..., None] = lambda *call: None
        self._images = image_processor and ImageRunner(
            image_processor, self.encode_image, model.config.hidden_size, limits
        )

        rows = min(limits.sequences, size.slots)
        self._decode_shapes = decode_shapes(rows, limits.drafts, len(self.stages))
        self._prefill_shapes = prefill_shapes(rows, limits.prefill_chunk, len(self.stages))
        self.reset()

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far."""
        return sum(stage.compile_seconds for stage in self.stages)

    @property
    def caches(self) -> Caches:
        """Every layer's cache, whichever stage has it."""
        return tuple(cache for stage in self.stages for cache in stage.caches)

    def now(self) -> float:
        """Returns the seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def reset(self) -> None:
        """Replaces the caches with empty ones."""
        for stage in self.stages:
            stage.reset()

    def warm_up(self) -> None:
        """Compiles every shape that generating can take, by running it on padding.

        Decoding comes last, so that it meets the runtime's memory as the larger steps leave it.
        """
        nothing: Batches = [[] for _ in range(self._replicas)]
        shapes = self._prefill_shapes + self._decode_shapes
        steps = [pack(nothing, shape, self._table_width) for shape in shapes]
        if self._images:
            for patches in self._images.every_shape():
                # The largest are slow to run.
                self.stages[0].compile(programs.encode_image, (patches,))
            steps = [self._with_images(step, nothing) for step in steps] + steps
        drawn: dict[int, Array | None] = {}  # by their number
        for step in steps:
            for draws in drawing.every_kind(self.methods, logit_rows(step)):
                started = self.forward(step, draws)
                self.collect(started)
            if self._size.drafts:
                self.propose(started.hidden, step, nothing, [[] for _ in nothing])
            if self.runs_ahead and step.rows.stride:
                drawn[step.rows.count] = started.tokens
        for step, tokens in product(steps[-len(self._decode_shapes) :], drawn.values()):
            self._fed(step, None, tokens)
        self.copy([Copy()] * self._replicas)

    def pack(
        self, batches: Batches, is_decode: bool = False, ahead: Sequence[Batches] = ()
    ) -> Step:
        """Returns the smallest step that holds `batches`.

        `ahead` are the decode passes that will still be in flight when this one runs. A padding
        row overwrites the replay buffer of its slot, so it must have none of theirs. There are
        always enough others, since `micro_batches` puts the smaller passes first.
        """
        rows = max(map(len, batches))
        tokens = max(sum(work.length for work in batch) for batch in batches)
        shapes = self._decode_shapes if is_decode else self._prefill_shapes
        fitting = (shape for shape in shapes if shape.rows >= rows and shape.tokens >= tokens)
        step = pack(batches, next(fitting), self._table_width, ahead if is_decode else ())
        has_images = any(work.sequence.images for batch in batches for work in batch)
        return self._with_images(step, batches) if has_images else step

    def forward(
        self,
        step: Step,
        draws: Draws | None = None,
        wants_logits: bool = True,
        links: Links | None = None,
        drawn: Array | None = None,
    ) -> InFlight:
        """Starts a step through every stage. Others may be started before it is collected.

        Args:
            draws: Has the device draw a token from each row of logits.
            links: Has some rows take their tokens from those that an earlier step has `drawn`.
        """
        self.announce("forward", step, draws, wants_logits)
        fed = self._fed(step, links, drawn) if self.runs_ahead and step.rows.stride else step
        incoming: tuple[Stream, ...] = ()
        for stage, following in pairwise(self.stages):
            stream = self._call(stage, programs.advance, fed, *incoming)
            incoming = (stage.hand_over(stream, following),)
        program = programs.verify if step.is_speculative else programs.forward
        hidden, logits = self._call(self._last, program, fed, *incoming)
        tokens = self._call(self._last, _DRAW, logits, self._forbidden, draws) if draws else None
        return InFlight(step, hidden, logits if wants_logits else None, tokens)

    def collect(self, started: InFlight) -> Results:
        """Waits for a step, and returns what the host wanted of it."""
        self.announce("collect")
        rows = started.step.rows.count // self._replicas

        def by_row(x: Array | None) -> np.ndarray | None:
            if x is None:
                return None
            return self._fetch(self._last, x).reshape(self._replicas, rows, -1, *x.shape[1:])

        return Results(by_row(started.logits), by_row(started.tokens))

    def propose(
        self, hidden: Array, step: Step, accepted: Batches, counts: list[list[int]]
    ) -> np.ndarray:
        """Commits the `accepted` tokens of a step that has just run, and drafts the next ones.

        It returns the drafts [replica, row, draft]. Only each row's first `counts` are valid.
        """
        rows = step.rows
        lengths = [[work.length for work in batch] for batch in accepted]
        step = replace(step, rows=replace(rows, lengths=padded(lengths, rows.count)))
        wanted = np.arange(self._size.drafts) < padded(counts, rows.count)[:, None]
        return self.draft(hidden, self._shifted(step, accepted), wanted)

    def draft(self, hidden: Array, shifted: Step, wanted: np.ndarray) -> np.ndarray:
        """Runs the part of `propose` that is on the devices."""
        self.announce("draft", shifted, wanted)
        if shifted.is_speculative:
            for stage in self.stages[:-1]:
                self._call(stage, programs.commit, shifted.rows)
        drafts = self._call(self._last, programs.propose, hidden, shifted, wanted)
        return self._fetch(self._last, drafts).reshape(self._replicas, -1, self._size.drafts)

    def logits(self, hidden: Array, step: Step, batches: Batches, of_mtp: bool) -> np.ndarray:
        """Returns a finished step's logits [replica, token, vocab], or the MTP layer's."""
        return self.all_logits(hidden, self._shifted(step, batches) if of_mtp else None)

    def all_logits(self, hidden: Array, shifted: Step | None) -> np.ndarray:
        """Runs the part of `logits` that is on the devices. `shifted` asks for the MTP layer's."""
        self.announce("all_logits", shifted)
        if shifted:
            hidden, _ = self._call(self._last, programs.draft, hidden, shifted)
        logits = self._fetch(self._last, self._call(self._last, programs.logits, hidden))
        return logits.reshape(self._replicas, -1, self._vocabulary)

    def copy(self, copies: list[Copy]) -> None:
        """Makes one copy in each replica."""
        self.announce("copy", copies)
        for stage in self.stages:
            self._call(stage, self._copy, np.array(copies, np.int32))

    def encode_image(self, patches: Patches) -> np.ndarray:
        """Runs the vision tower on an image for each replica."""
        self.announce("encode_image", patches)
        first = self.stages[0]
        return self._fetch(first, self._call(first, programs.encode_image, patches))

    def _fed(self, step: Step, links: Links | None, drawn: Array | None) -> Step:
        """Returns a decode step whose tokens and lengths are on the device.

        One with no links takes this way too. JAX would compile the model again for host arrays.
        """
        rows = step.rows
        links = links or run_ahead.link([[]] * self._replicas, rows.count, {})
        drawn = self._no_tokens if drawn is None else drawn
        fed = self._call(self._last, _FEED, step.token_ids, rows.lengths, drawn, links)
        token_ids, lengths = fed
        return replace(step, token_ids=token_ids, rows=replace(rows, lengths=lengths))

    def _with_images(self, step: Step, batches: Batches) -> Step:
        """A step in which no sequence has an image does without this, as a text model's does."""
        assert self._images, "Prompts with images are refused if the model has no tower."
        return self._images.with_features(self._images.with_positions(step, batches), batches)

    def _shifted(self, step: Step, batches: Batches) -> Step:
        """Returns the step as the MTP layer takes it."""
        step = with_successors(step, batches)
        if self._images and (step.is_image is not None or step.axis_positions is not None):
            return self._images.with_features(step, batches, shift=1)
        return step

    def _call(self, stage: Stage, program: programs.StepFunction, *arguments: Any) -> Any:
        """Starts a program on a stage."""
        if self.log:
            executable = stage.executable(program, arguments)
            self.log.add(self.now(), executable, arguments, stage.number)
        return stage.call(program, arguments)

    def _fetch(self, stage: Stage, x: Array) -> np.ndarray:
        """Waits for one of a stage's results, and returns it on the host."""
        if self.log:
            self.log.wait()
        if len(self.stages) > 1 and jax.process_count() > 1:
            return stage.broadcast(x)
        return self._device.fetch(x)
