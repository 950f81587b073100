"""Runs steps on the model. Each is padded to one of a few shapes, so that few are compiled."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.images import ImageRunner
from ling_jax.engine.limits import Limits
from ling_jax.engine.modelled import StepLog
from ling_jax.engine.sampler import Shortlist
from ling_jax.engine.scheduler import MAX_PREFILL_ROWS, Batches, Copy
from ling_jax.images.processor import ImageProcessor
from ling_jax.kernels.rows import Rows
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.cache import Caches, CacheSize
from ling_jax.modules.step import Patches, Step
from sharding.spmd import Function

SMALLEST_PREFILL = 32
BUCKET_RATIO = 4
MAX_MASKS = 4


class Shape(NamedTuple):
    """The padded shape of a replica's step. A stride above 1 has room for drafts."""

    rows: int
    tokens: int
    stride: int | None


def _buckets(smallest: int, largest: int) -> list[int]:
    """Returns sizes that grow geometrically from `smallest`, and end with `largest`."""
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= BUCKET_RATIO
    return [*sizes, largest]


class Runner:
    """Packs the scheduler's work into arrays, runs the model on them, and owns the caches.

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
        self._model = model
        self._size = size
        self._replicas = limits.replicas
        self._table_width = -(-limits.max_model_len // size.page_size)
        self._device = device
        self._weights = self._device.hold(model)
        self._programs: dict[programs.StepFunction, Function] = {}
        self._shortlists = {
            count: partial(programs.shortlist, count=count)
            for count in self._device.shortlist_sizes
            if count < model.config.vocab_size
        }
        self._masks: dict[bytes, Array] = {}  # of forbidden tokens, by their ids
        self._copy = partial(programs.copy, drafts=size.drafts)
        self._compiled: set[object] = set()
        self.compile_seconds = 0.0
        self.log: StepLog | None = None  # if set, it is told of each Executable that is called
        self._images = image_processor and ImageRunner(
            image_processor, self._encode_image, model.config.hidden_size, limits
        )

        rows = min(limits.sequences, size.slots)
        stride = 1 + limits.drafts
        self._decode_shapes = [Shape(n, n * stride, stride) for n in _buckets(1, rows)]
        self._prefill_shapes = [
            Shape(n, tokens, None)
            for n in sorted({1, min(rows, MAX_PREFILL_ROWS)})
            for tokens in _buckets(SMALLEST_PREFILL, limits.prefill_chunk)
        ]
        self.reset()

    def now(self) -> float:
        """Returns the seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def reset(self) -> None:
        """Replaces the caches with empty ones."""
        self.caches: Caches = ()  # freed first
        self.caches = jax.tree.map(self._device.zeros, self._model.cache_shapes(self._size))

    def warm_up(self) -> None:
        """Compiles every shape that generating can take, by running it on padding.

        Decoding comes last, so that it meets the runtime's memory as the larger steps leave it.
        """
        nothing: Batches = [[] for _ in range(self._replicas)]
        steps = [self._pack(nothing, shape) for shape in self._prefill_shapes + self._decode_shapes]
        if self._images:
            for patches in self._images.every_shape():
                self._compile(programs.encode_image, (patches,))  # the largest are slow to run
            steps = [self._with_images(step, nothing) for step in steps] + steps
        for step in steps:
            hidden, _ = self.forward(step)
            for count in self._shortlists:
                self.forward(step, Shortlist(count, np.empty(0, int)))
            if self._size.drafts:
                self.propose(hidden, step, nothing, [[] for _ in nothing])
        self.copy([Copy()] * self._replicas)

    def pack(self, batches: Batches, is_decode: bool = False) -> Step:
        """Returns the smallest step that holds `batches`."""
        rows = max(map(len, batches))
        tokens = max(sum(work.length for work in batch) for batch in batches)
        shapes = self._decode_shapes if is_decode else self._prefill_shapes
        fitting = (shape for shape in shapes if shape.rows >= rows and shape.tokens >= tokens)
        step = self._pack(batches, next(fitting))
        has_images = any(work.sequence.images for batch in batches for work in batch)
        return self._with_images(step, batches) if has_images else step

    def forward(self, step: Step, shortlist: Shortlist | None = None) -> tuple[Array, np.ndarray]:
        """Returns every token's hidden state, and logits [replica, row, token, vocab].

        The logits follow each row's last token or, in a speculative step, each of its tokens.
        Given a shortlist, those outside it may come back as the lowest finite value.
        """
        program = programs.verify if step.is_speculative else programs.forward
        hidden, logits = self._call(program, step)
        rows = step.rows.count // self._replicas
        fetched = self._fetch_logits(logits, shortlist)
        return hidden, fetched.reshape(self._replicas, rows, -1, logits.shape[1])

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
        drafts = self._call(programs.propose, hidden, self._shifted(step, accepted), wanted)
        return self._device.fetch(drafts).reshape(self._replicas, -1, self._size.drafts)

    def logits(self, hidden: Array, step: Step, batches: Batches, of_mtp: bool) -> np.ndarray:
        """Returns a finished step's logits [replica, token, vocab], or the MTP layer's."""
        if of_mtp:
            hidden, _ = self._call(programs.draft, hidden, self._shifted(step, batches))
        logits = self._device.fetch(self._call(programs.logits, hidden))
        return logits.reshape(self._replicas, -1, logits.shape[1])

    def copy(self, copies: list[Copy]) -> None:
        """Makes one copy in each replica."""
        self._call(self._copy, np.array(copies, np.int32))

    def _fetch_logits(self, logits: Array, shortlist: Shortlist | None) -> np.ndarray:
        """Brings logits [token, vocab] to the host: only the best few, if the device picks them."""
        enough = [n for n in self._shortlists if shortlist and n >= shortlist.count]
        if not (shortlist and enough):
            return self._device.fetch(logits)
        forbidden = self._mask(shortlist.forbidden_ids, logits.shape[1])
        best = self._call(self._shortlists[min(enough)], logits, forbidden)
        values, tokens = map(self._device.fetch, best)
        whole = np.full(logits.shape, np.finfo(np.float32).min)
        np.put_along_axis(whole, tokens, values, axis=1)
        return whole

    def _mask(self, token_ids: np.ndarray, vocabulary: int) -> Array:
        """Returns a mask [replica, vocab] of some tokens. It is sent to the device only once."""
        key = token_ids.tobytes()
        if key not in self._masks:
            if len(self._masks) == MAX_MASKS:
                del self._masks[next(iter(self._masks))]
            mask = np.zeros((self._replicas, vocabulary), bool)
            mask[:, token_ids] = True
            sharding = self._model.partitioning.sharding(["tokens", None], mask.shape)
            self._masks[key] = self._device.put(mask, sharding)
        return self._masks[key]

    def _pack(self, batches: Batches, shape: Shape) -> Step:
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
            unused = set(range(count)).difference(used)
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

    def _encode_image(self, patches: Patches) -> np.ndarray:
        return self._device.fetch(self._call(programs.encode_image, patches))

    def _compile(self, program: programs.StepFunction, arguments: tuple[object, ...]) -> Function:
        """Compiles a program if it must. That is timed, so that speeds can leave it out."""
        if program not in self._programs:
            drafts = self._size.drafts
            self._programs[program] = programs.jit_on_each_rank(self._model, program, drafts)
        function = self._programs[program]
        leaves, structure = jax.tree.flatten(arguments)
        key = program, structure, *(x.shape for x in leaves)
        if key not in self._compiled:
            started = time.perf_counter()
            self._device.compile(function, self._weights, self.caches, arguments)
            self.compile_seconds += time.perf_counter() - started
            self._compiled.add(key)
        return function

    def _call(self, program: programs.StepFunction, *arguments: Any) -> Any:
        """Runs a program."""
        function = self._compile(program, arguments)
        if self.log:
            executable = cast(ascend.Jitted, function).compile(
                self._weights, self.caches, arguments
            )
            self.log.add(self.now(), executable, arguments)
        results, self.caches = function(self._weights, self.caches, arguments)
        return results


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
