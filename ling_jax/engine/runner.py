"""Runs steps on the model. Each is padded to one of a few shapes, so that few are compiled."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from ling_jax.engine import programs
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.images import ImageRunner
from ling_jax.engine.limits import Limits
from ling_jax.engine.micro_batches import piece_tokens
from ling_jax.engine.modelled import StepLog
from ling_jax.engine.sampler import Shortlist
from ling_jax.engine.scheduler import MAX_PREFILL_ROWS, Batches, Copy
from ling_jax.engine.stage import Stage, start_stages
from ling_jax.images.processor import ImageProcessor
from ling_jax.kernels.rows import Rows
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.base import Stream
from ling_jax.modules.cache import Caches, CacheSize
from ling_jax.modules.step import Patches, Step

SMALLEST_PREFILL = 32
BUCKET_RATIO = 4
MAX_MASKS = 4


class Shape(NamedTuple):
    """The padded shape of a replica's step. A stride above 1 has room for drafts."""

    rows: int
    tokens: int
    stride: int | None


class InFlight(NamedTuple):
    """The results of a step that has been started. They are on the last stage's devices.

    Attributes:
        hidden: Every token's hidden state.
        logits: [token, vocab]. Only the best of them, if there are `tokens` to say which they are.
    """

    step: Step
    hidden: Array
    logits: Array
    tokens: Array | None = None


def _buckets(smallest: int, largest: int) -> list[int]:
    """Returns sizes that grow geometrically from `smallest`, and end with `largest`."""
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= BUCKET_RATIO
    return [*sizes, largest]


class Runner:
    """Packs the scheduler's work into arrays, and runs the model's pipeline stages on them.

    Every data-parallel replica pads its batch to the same shape, and the step's arrays hold the
    replicas' parts end to end.
    """

    def __init__(
        self,
        model: CausalLM,
        size: CacheSize,
        limits: Limits,
        device: JaxDevices,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self._vocabulary = model.config.vocab_size
        self._size = size
        self._replicas = limits.replicas
        self._table_width = -(-limits.max_model_len // size.page_size)
        self._device = device
        self.stages = start_stages(model, size, device)
        self._last = self.stages[-1]
        self._shortlists = {
            count: partial(programs.shortlist, count=count)
            for count in self._device.shortlist_sizes
            if count < self._vocabulary
        }
        self._masks: dict[bytes, Array] = {}  # of forbidden tokens, by their ids
        self._copy = partial(programs.copy, drafts=size.drafts)
        self.log: StepLog | None = None  # if set, it is told of each Executable that is called
        # It is told of each call on the devices first, if other processes are to repeat them.
        self.announce: Callable[..., None] = lambda *call: None
        self._images = image_processor and ImageRunner(
            image_processor, self.encode_image, model.config.hidden_size, limits
        )

        rows = min(limits.sequences, size.slots)
        stride = 1 + limits.drafts
        decode_rows = math.ceil(rows / len(self.stages))
        prefill_tokens = piece_tokens(limits.prefill_chunk, len(self.stages))
        self._decode_shapes = [Shape(n, n * stride, stride) for n in _buckets(1, decode_rows)]
        self._prefill_shapes = [
            Shape(n, tokens, None)
            for n in sorted({1, min(rows, MAX_PREFILL_ROWS)})
            for tokens in _buckets(SMALLEST_PREFILL, prefill_tokens)
        ]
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
        steps = [self._pack(nothing, shape) for shape in self._prefill_shapes + self._decode_shapes]
        if self._images:
            for patches in self._images.every_shape():
                # The largest are slow to run.
                self.stages[0].compile(programs.encode_image, (patches,))
            steps = [self._with_images(step, nothing) for step in steps] + steps
        for step in steps:
            started = self.forward(step)
            self.collect(started)
            for count in self._shortlists:
                self.collect(self.forward(step, Shortlist(count, np.empty(0, int))))
            if self._size.drafts:
                self.propose(started.hidden, step, nothing, [[] for _ in nothing])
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
        step = self._pack(batches, next(fitting), ahead if is_decode else ())
        has_images = any(work.sequence.images for batch in batches for work in batch)
        return self._with_images(step, batches) if has_images else step

    def forward(self, step: Step, shortlist: Shortlist | None = None) -> InFlight:
        """Starts a step through every stage. Others may be started before it is collected."""
        self.announce("forward", step, shortlist if self._shortlists else None)
        incoming: tuple[Stream, ...] = ()
        for stage, following in pairwise(self.stages):
            stream = self._call(stage, programs.advance, step, *incoming)
            incoming = (stage.hand_over(stream, following),)
        program = programs.verify if step.is_speculative else programs.forward
        hidden, logits = self._call(self._last, program, step, *incoming)

        enough = [n for n in self._shortlists if shortlist and n >= shortlist.count]
        if not (shortlist and enough):
            return InFlight(step, hidden, logits)
        forbidden = self._mask(shortlist.forbidden_ids)
        best = self._call(self._last, self._shortlists[min(enough)], logits, forbidden)
        return InFlight(step, hidden, *best)

    def collect(self, started: InFlight) -> np.ndarray:
        """Waits for a step, and returns its logits [replica, row, token, vocab].

        The logits follow each row's last token or, in a speculative step, each of its tokens.
        If it had a shortlist, those outside that may come back as the lowest finite value.
        """
        self.announce("collect")
        logits = self._fetch(self._last, started.logits)
        if started.tokens is not None:
            best = logits
            logits = np.full((len(best), self._vocabulary), np.finfo(np.float32).min)
            np.put_along_axis(logits, self._fetch(self._last, started.tokens), best, axis=1)
        rows = started.step.rows.count // self._replicas
        return logits.reshape(self._replicas, rows, -1, self._vocabulary)

    def propose(
        self, hidden: Array, step: Step, accepted: Batches, counts: list[list[int]]
    ) -> np.ndarray:
        """Commits the `accepted` tokens of a step that has just run, and drafts the next ones.

        It returns the drafts [replica, row, draft]. Only each row's first `counts` are valid.
        """
        rows = step.rows
        lengths = [[work.length for work in batch] for batch in accepted]
        step = replace(step, rows=replace(rows, lengths=_padded(lengths, rows.count)))
        wanted = np.arange(self._size.drafts) < _padded(counts, rows.count)[:, None]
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

    def _mask(self, token_ids: np.ndarray) -> Array:
        """Returns a mask [replica, vocab] of some tokens. It is sent to the device only once."""
        key = token_ids.tobytes()
        if key not in self._masks:
            if len(self._masks) == MAX_MASKS:
                del self._masks[next(iter(self._masks))]
            mask = np.zeros((self._replicas, self._vocabulary), bool)
            mask[:, token_ids] = True
            self._masks[key] = self._last.put(mask)
        return self._masks[key]

    def _pack(self, batches: Batches, shape: Shape, ahead: Sequence[Batches] = ()) -> Step:
        """Returns `batches` as a ragged batch of the given shape."""
        count, tokens, stride = shape
        lengths, positions, slots = np.zeros((3, self._replicas, count), np.int32)
        table = np.zeros((self._replicas, count, self._table_width), np.int32)
        for replica, batch in enumerate(batches):
            for row, work in enumerate(batch):
                lengths[replica, row] = work.length
                positions[replica, row] = work.start
                table[replica, row, : len(work.sequence.pages)] = work.sequence.pages
            # A step's slots must be distinct, so padding rows get ones that the batch does not use.
            used = [work.sequence.slot for work in batch]
            reserved = [work.sequence.slot for other in ahead for work in other[replica]]
            unused = sorted(set(range(count + len(reserved))).difference(used, reserved))
            slots[replica] = [*used, *unused][:count]
        widths = np.full_like(lengths, stride) if stride else lengths
        starts = widths.cumsum(1, np.int32) - widths
        rows = Rows(_flat(starts), _flat(lengths), _flat(positions), _flat(slots), stride)
        page_table = _flat(table).reshape(-1, self._table_width)
        token_ids = _token_ids(batches, starts, tokens, shift=0)
        return Step(token_ids, rows, page_table, is_speculative=(stride or 1) > 1)

    def _with_images(self, step: Step, batches: Batches) -> Step:
        """A step in which no sequence has an image does without this, as a text model's does."""
        assert self._images, "Prompts with images are refused if the model has no tower."
        return self._images.with_features(self._images.with_positions(step, batches), batches)

    def _shifted(self, step: Step, batches: Batches) -> Step:
        """Returns the step as the MTP layer takes it, with each token's successor in its place."""
        starts = np.reshape(step.rows.starts, (len(batches), -1))
        replica_tokens = len(step.token_ids) // len(batches)
        step = replace(step, token_ids=_token_ids(batches, starts, replica_tokens, shift=1))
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


def _flat(x: np.ndarray) -> Array:
    """Flattens a host array for a step, which takes it in place of a JAX array."""
    return cast(Array, x.ravel())


def _padded(values: list[list[int]], size: int) -> Array:
    """Pads each replica's values with zeros, and joins them into one array of `size`."""
    width = size // len(values)
    padded = [row + [0] * (width - len(row)) for row in values]
    return _flat(np.array(padded, np.int32))


def _token_ids(batches: Batches, starts: np.ndarray, size: int, shift: int) -> Array:
    """Lays out each row's tokens and drafts, from `shift` tokens past the row's start."""
    flat = np.zeros((len(batches), size), np.int32)
    for replica, batch in enumerate(batches):
        for work, start in zip(batch, starts[replica].tolist(), strict=False):
            first = work.start + shift
            known = work.sequence.token_ids[first : first + work.length]
            ids = (known + work.sequence.drafts)[: work.length]
            flat[replica, start : start + len(ids)] = ids
    return _flat(flat)
