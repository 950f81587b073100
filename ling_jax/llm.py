"""A loaded model, and what can be asked of it."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np

import ascend_xla_backend as ascend
from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.template import Message, Tool
from ling_jax.checkpoint.assets import read_assets
from ling_jax.checkpoint.load import load_model
from ling_jax.checkpoint.location import locate
from ling_jax.config import Config, read_config
from ling_jax.engine.compile_cache import use_compile_cache
from ling_jax.engine.engine import Engine, Limits
from ling_jax.engine.requests import Generation, Scoring
from ling_jax.errors import LingError, as_ling_errors
from ling_jax.kernels.backend import resolve_backend
from ling_jax.kernels.operations import Operations
from ling_jax.model import extents
from ling_jax.output import Output, Stream
from ling_jax.prompts import Conversation, Prompt, PromptEncoder, as_conversation
from ling_jax.sampling import SamplingParams, whole_number
from sharding import Layout, hosts, parse_layout
from sharding.devices import make_mesh

DTYPES = ("bfloat16", "float32")
DEFAULT_MAX_MODEL_LEN = 32768
MAX_NUM_SEQS, MAX_PREFILL_CHUNK = 4096, 65536


class LLM:
    """A Ling-3.0 checkpoint, ready to generate.

    Args:
        model: A checkpoint's folder or hub id. None is the bundled demo model.
        backend: `xla`, `pallas`, `ascend` or `auto`.
        dtype: Of matmul operands and the latent cache: `bfloat16` or `float32`.
        layout: `a2`, `a3`, a string such as `dp=2,tp=4,ep=8`, or a `sharding.Layout`. None is one
            device. On a CPU its devices are made here, if JAX has not computed anything yet.
        chip: The chip that `ascend` emulates, unless an enclosing `emulate` names another.
            By default the layout's.
        max_model_len: The most tokens in a prompt and its reply. By default the model's whole
            context, up to 32,768.
        max_num_seqs: The most sequences that run together.
        prefill_chunk: The most prompt tokens in one step, for each data-parallel replica.
        coordinator, num_processes, process_id: Spread the layout over several processes, which all
            make the same calls. `coordinator` is the `host:port` at which process 0 listens.
        peer_timeout: The seconds to wait for a process that has not come, or has gone silent.
    """

    @as_ling_errors()
    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        dtype: Any = "bfloat16",
        layout: str | Layout | None = None,
        *,
        chip: str | ascend.Chip | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 16,
        prefill_chunk: int = 512,
        coordinator: str | None = None,
        num_processes: int | None = None,
        process_id: int | None = None,
        peer_timeout: float = hosts.DEFAULT_TIMEOUT,
    ) -> None:
        self.backend, self.dtype = resolve_backend(backend), _dtype_name(dtype)
        self.layout = parse_layout(layout)
        emulated = _chip(self.backend, chip, self.layout)
        location = locate(model)
        config = read_config(location.folder / "config.json")
        self.layout.check(extents(config))
        limits = _limits(config, max_model_len, max_num_seqs, prefill_chunk, self.layout.dp)
        self._assets = read_assets(location.folder, config)
        self._encoder = PromptEncoder(
            location.name,
            self._assets,
            config.vocab_size,
            limits.max_model_len,
            config.context_length,
        )
        tokenizer, vocabulary = self._assets.tokenizer, range(config.vocab_size)
        unknown = [token for token in vocabulary if tokenizer and token not in tokenizer.known_ids]

        _join(coordinator, num_processes, process_id, peer_timeout)
        with hosts.together(config, limits, str(self.layout), self.backend, self.dtype):
            ops = Operations(
                self.backend, jnp.dtype(self.dtype), self.layout, make_mesh(self.layout)
            )
            ops.check_gate(config.kda_lower_bound)
            use_compile_cache()
            self._seeds = np.random.SeedSequence(hosts.shared_entropy())
            self._model = load_model(location, config, ops, limits.cache_size)
            self._engine = Engine(self._model, limits, np.array(unknown, np.int64), emulated)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, or fetching compiled steps from the cache on disk."""
        return self._engine.runner.compile_seconds

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model would be given."""
        return self._encoder.encode(prompt, reply_room=1)

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Output]:
        """A reply to each prompt, batched. Text is taken raw, with no chat template."""
        batch: Sequence[Any] = [prompts] if _is_one_prompt(prompts) else list(prompts)  # type: ignore[arg-type]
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
        enable_thinking: bool = True,
    ) -> Output:
        """The assistant's next turn. To batch several, give `generate` a Conversation for each."""
        return self.generate([Conversation(messages, tools, enable_thinking)], params)[0]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """A reply that is computed as it is read."""
        if not isinstance(params, SamplingParams | None):
            raise LingError(f"params must be a SamplingParams, not {params!r:.60}.")
        params = (params or SamplingParams()).with_defaults(self._assets.sampling)
        ids, parser = self.encode(prompt), None
        tokenizer = self._encoder.tokenizer if params.stop else self._assets.tokenizer
        if conversation := as_conversation(prompt):
            ending = self._encoder.tokenizer.decode(ids[-16:]).rstrip()
            parser = ReplyParser(ending.endswith("<think>"), conversation.tools)
        own_stops = () if params.ignore_eos else self._assets.stop_ids
        seed = self._seeds.spawn(1)[0] if params.seed is None else params.seed
        generation = Generation(
            ids,
            prompt_length=len(ids),
            max_length=min(len(ids) + params.max_tokens, self._encoder.max_model_len),
            params=params,
            stop_ids=frozenset((*own_stops, *params.stop_token_ids)),
            detokeniser=Detokeniser(tokenizer, params.stop) if tokenizer else None,
            random=np.random.default_rng(seed),
        )
        return Stream(self._engine, generation, parser)

    def logits(self, token_ids: Prompt, *, decode_from: int | None = None) -> np.ndarray:
        """float32 [T, vocab]: row t predicts token t + 1.

        Tokens from position `decode_from` on are fed one at a time, as they are when generating.
        """
        return self._score(token_ids, decode_from, drafts=False)

    def mtp_logits(self, token_ids: Prompt) -> np.ndarray:
        """float32 [T - 1, vocab] from the MTP layer: row t sees token t + 1, and predicts t + 2."""
        if not self._model.config.num_nextn_predict_layers:
            raise LingError(f"{self._encoder.name} has no MTP layer. Use `logits`.")
        return self._score(token_ids, None, drafts=True)[:-1]

    def _score(self, prompt: Prompt, decode_from: int | None, drafts: bool) -> np.ndarray:
        ids = self._encoder.encode(prompt, reply_room=0)
        chunked = len(ids) if decode_from is None else whole_number("decode_from", decode_from, 0)
        scoring = Scoring(ids, min(chunked, len(ids)), len(ids), drafts=drafts)
        self._engine.submit(scoring)
        try:
            while not scoring.finish_reason:
                self._engine.step()
        finally:
            scoring.finish_reason = scoring.finish_reason or "cancelled"
        return np.stack(scoring.logits)


def _is_one_prompt(prompts: Any) -> bool:
    if (
        isinstance(prompts, str | Mapping)
        or as_conversation(prompts)
        or not hasattr(prompts, "__iter__")
    ):
        return True
    is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
    return getattr(prompts, "ndim", None) == 1 or (is_list and isinstance(prompts[0], Integral))


def _join(coordinator: str | None, count: int | None, own: int | None, timeout: float) -> None:
    if coordinator is not None and count is not None and own is not None:
        hosts.join(coordinator, count, own, timeout)
    elif (coordinator, count, own) != (None, None, None):
        raise LingError("coordinator, num_processes and process_id go together. Give all three.")


def _dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in DTYPES:
        raise LingError(f"dtype is {name!r}. Choose {' or '.join(DTYPES)}.")
    return name


def _chip(backend: str, chip: str | ascend.Chip | None, layout: Layout) -> ascend.Chip | None:
    if backend != "ascend":
        if chip is not None:
            raise LingError(f"A chip is for the ascend backend, not {backend}. Choose that too.")
        return None
    try:
        with ascend.emulate(chip or ascend.current_chip() or layout.topology.chip):
            return ascend.current_chip()
    except ascend.AscendError as error:
        raise LingError(str(error)) from None


def _limits(config: Config, length: int | None, sequences: int, chunk: int, dp: int) -> Limits:
    def checked(name: str, value: int, most: int, why: str = "") -> int:
        if whole_number(name, value, 1) > most:
            raise LingError(f"{name} is {value:,}, but it can be at most {most:,}{why}.")
        return int(value)

    context = config.context_length
    length = min(context, DEFAULT_MAX_MODEL_LEN) if length is None else length
    return Limits(
        checked("max_model_len", length, context, ", the model's context"),
        checked("max_num_seqs", sequences, MAX_NUM_SEQS),
        checked("prefill_chunk", chunk, MAX_PREFILL_CHUNK),
        replicas=dp,
    )
