"""A loaded model, and what can be asked of it."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np
from jax.typing import DTypeLike

import ascend_xla_backend as ascend
from ling_jax.chat.messages import Message, Tool
from ling_jax.checkpoint.quantise import resolve_width
from ling_jax.engine.modelled import StepLog
from ling_jax.engine.requests import Scoring
from ling_jax.errors import LingError, as_ling_errors
from ling_jax.files import JsonObject
from ling_jax.images.reading import ImageSource
from ling_jax.kernels.backend import dtype_name
from ling_jax.llm import loading, options
from ling_jax.llm.outputs import Output, Stream
from ling_jax.llm.prompts import Conversation, ImagePrompt, Prompt, Thinking, as_conversation
from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.models.abstract import extents
from ling_jax.sampling import SamplingParams, whole_number
from sharding import Layout, hosts, parse_layout

Images = Sequence[ImageSource] | None


class LLM:
    """A checkpoint of any registered family, ready to generate.

    Args:
        model: A checkpoint's folder or hub id. None is the bundled demo model.
        backend: `cpu`, `xla`, `pallas`, `ascend` or `auto`.
        dtype: The type of matmul operands and paged caches: `bfloat16` or `float32`.
        layout: `a2`, `a3`, a string such as `dp=2,tp=4,ep=8`, or a `sharding.Layout`. None is one
            device. On a CPU its devices are made here, if JAX has not computed anything yet.
        quantize: `int8`, `int4` or `w8a8`, to quantise the float matrices as they load.
        device: Where `ascend` runs: on the `emulator`, or on cards (`npu`), with a device for each
            rank. A card's `LingError`s are also `ascend_xla_backend.DeviceError`s.
        chip: The chip that `ascend` emulates, unless an enclosing `emulate` names another.
            By default the layout's. On a card it is the card's own, or a chip file that extends it.
        max_model_len: The most tokens in a prompt and its reply. By default the model's whole
            context, up to 32,768.
        rope_scaling: Replaces the config's, such as `{"rope_type": "yarn", "factor": 4}`, or the
            same as JSON. YaRN stretches the model's context by its factor.
        max_num_seqs: The most sequences that run together.
        prefill_chunk: The most prompt tokens in one step, for each data-parallel replica.
        drafts: The tokens, 0 to 3, that the MTP layer guesses for each step to check.
        prefix_caching: Keep computed prefixes, for later prompts that begin with them.
        prefix_eviction: Which of them go when memory is short: the least by `importance`, or the
            least recently used (`lru`).
        cache_bytes: The memory on each device for cache pages and state slots. By default there
            are pages for 32,768 tokens or one full context, and up to 1 GiB of saved states, or
            as much of that as fits on a card.
        coordinator, num_processes, process_id: Spread the layout over several processes, which all
            make the same calls. `coordinator` is the `host:port` at which process 0 listens.
        peer_timeout: The seconds to wait for a process that has not come, or has gone silent.
    """

    @as_ling_errors()
    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        dtype: DTypeLike = "bfloat16",
        layout: str | Layout | None = None,
        *,
        quantize: str | None = None,
        device: str = "emulator",
        chip: str | ascend.Chip | None = None,
        max_model_len: int | None = None,
        rope_scaling: JsonObject | str | None = None,
        max_num_seqs: int = 16,
        prefill_chunk: int = 512,
        drafts: int = 0,
        prefix_caching: bool = False,
        prefix_eviction: str = "importance",
        cache_bytes: int | None = None,
        coordinator: str | None = None,
        num_processes: int | None = None,
        process_id: int | None = None,
        peer_timeout: float = hosts.DEFAULT_TIMEOUT,
        _before_loading: Callable[[Callable[[Prompt], list[int]]], object] | None = None,
        _log_steps: bool = False,
    ) -> None:
        backend = options.backend_for(backend, device)
        self.device = device
        self.dtype = dtype_name(dtype)
        self.layout = parse_layout(layout)
        width = resolve_width(quantize)
        runs_on = options.find_device(backend, device, chip, self.layout)
        checkpoint = loading.read_checkpoint(model, rope_scaling)
        config = checkpoint.config
        self.layout.check(extents(config))
        limits = options.engine_limits(
            config,
            self.layout,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            prefill_chunk=prefill_chunk,
            drafts=drafts,
            prefix_caching=prefix_caching,
            cache_bytes=cache_bytes,
            prefix_eviction=prefix_eviction,
        )
        options.check_drafts(checkpoint.location.name, config, limits)
        self._assets = checkpoint.assets

        options.join_processes(coordinator, num_processes, process_id, peer_timeout)
        with hosts.together(config, limits, str(self.layout), backend, device, self.dtype, width):
            described = loading.describe_on_devices(config, backend, self.dtype, self.layout)
            self.backend = described.backend
            self._encoder = loading.prompt_encoder(checkpoint, described, limits)
            if _before_loading:  # the command line checks its prompts
                _before_loading(self.encode)
            seeds = np.random.SeedSequence(hosts.shared_entropy())
            self._model, self._engine = loading.start_engine(
                checkpoint, described, limits, width, runs_on
            )
            self._encoder = loading.prompt_encoder(checkpoint, self._model, limits)
            self._request_builder = RequestBuilder(self._encoder, seeds)
        if _log_steps and self.backend == "ascend":  # the command line reports their modelled times
            self._engine.runner.log = StepLog(self.layout)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, or fetching compiled steps from the cache on disk."""
        return self._engine.runner.compile_seconds

    def encode(self, prompt: Prompt, *, images: Images = None) -> list[int]:
        """The token ids that the model would be given."""
        return self._encoder.encode(_with_images(prompt, images), reply_room=1)

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        images: Images = None,
    ) -> list[Output]:
        """A reply to each prompt, batched. Text is taken raw, with no chat template.

        `images` go with a single prompt. In a batch, give an `ImagePrompt` for each that has some.
        """
        batch: Sequence[Any] = [prompts] if _is_one_prompt(prompts) else list(prompts)  # type: ignore[arg-type]
        if images is not None:
            if len(batch) != 1:
                raise LingError("images go with one prompt. For a batch, use ImagePrompt.")
            batch = [_with_images(batch[0], images)]
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise LingError(f"There are {len(batch)} prompts, but {len(each)} SamplingParams.")
        streams: list[Stream] = []
        try:
            streams.extend(map(self.stream, batch, each))
            return [stream.output for stream in streams]
        except LingError as error:
            if len(batch) > 1 and len(streams) < len(batch):
                raise LingError(f"Prompt {len(streams) + 1}: {error}") from None
            raise
        finally:
            for stream in streams:
                stream.close()

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | Thinking = Thinking.MODEL_DEFAULT,
    ) -> Output:
        """The assistant's next turn. To batch several, give `generate` a Conversation for each."""
        return self.generate([Conversation(messages, tools, enable_thinking)], params)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, images: Images = None
    ) -> Stream:
        """A reply that is computed as it is read."""
        if not isinstance(params, SamplingParams | None):
            raise LingError(f"params must be a SamplingParams, not {params!r:.60}.")
        prompt = _with_images(prompt, images)
        [request] = self._request_builder.build(prompt, params or SamplingParams())
        return Stream(self._engine, request)

    def logits(
        self, token_ids: Prompt, *, images: Images = None, decode_from: int | None = None
    ) -> np.ndarray:
        """float32 [T, vocab]: row t predicts token t + 1.

        Tokens from position `decode_from` on are fed one at a time, as they are when generating.
        `images` replace the runs of placeholders among the ids, as in an `ImagePrompt`.
        """
        return self._score(_with_images(token_ids, images), decode_from, of_mtp=False)

    def mtp_logits(self, token_ids: Prompt, *, images: Images = None) -> np.ndarray:
        """float32 [T - 1, vocab] from the MTP layer: row t sees token t + 1, and predicts t + 2."""
        if not self._model.config.num_nextn_predict_layers:
            raise LingError(f"{self._encoder.name} {self._model.config.why_no_mtp}. Use `logits`.")
        return self._score(_with_images(token_ids, images), None, of_mtp=True)[:-1]

    def _score(self, prompt: Prompt, decode_from: int | None, of_mtp: bool) -> np.ndarray:
        ids, images = self._encoder.prepare(prompt, reply_room=0)
        chunked = len(ids) if decode_from is None else whole_number("decode_from", decode_from, 0)
        scoring = Scoring(ids, min(chunked, len(ids)), len(ids), images=images, of_mtp=of_mtp)
        self._engine.submit(scoring)
        try:
            while not scoring.finish_reason:
                self._engine.step()
        finally:
            scoring.cancel()
        return np.stack(scoring.logits)


def _with_images(prompt: Prompt, images: Images) -> Prompt:
    """The encoder refuses a prompt that cannot take images so."""
    return prompt if images is None else ImagePrompt(cast(str, prompt), images)


def _is_one_prompt(prompts: Any) -> bool:
    if (
        isinstance(prompts, str | Mapping)
        or as_conversation(prompts)
        or not hasattr(prompts, "__iter__")
    ):
        return True
    is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
    return getattr(prompts, "ndim", None) == 1 or (is_list and isinstance(prompts[0], Integral))
