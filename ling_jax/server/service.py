"""Admits HTTP requests within the server's limits, and frees their places when they end."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ling_jax.checkpoint.assets import Assets
from ling_jax.llm import LLM
from ling_jax.llm.internals import internals_of
from ling_jax.llm.prompts import Conversation, Prompt
from ling_jax.llm.request import Request
from ling_jax.sampling import SamplingParams
from ling_jax.server.errors import ApiError
from ling_jax.server.metrics import Metrics
from ling_jax.server.request import ReplyRequest, with_template_kwargs
from ling_jax.server.settings import MAX_CHOICES, MAX_COUNTED_TOKENS, MAX_PROMPT_LOGPROBS, Settings
from ling_jax.server.worker import Job, Worker

LAST_WORDS_SECONDS = 2.0  # for which the server still answers, after it has lost a host


class Service:
    """The state that all routes share: the engine, its worker thread, the queue and the metrics."""

    def __init__(self, llm: LLM, settings: Settings, assets: Assets | None = None) -> None:
        """`assets` replace the checkpoint's own, for another chat template or parser."""
        self.engine, builder = internals_of(llm)
        self.request_builder = builder.with_changes(assets, settings.seed)
        encoder = self.request_builder.encoder
        longest = max(encoder.max_model_len, MAX_COUNTED_TOKENS)
        self.counting_encoder = replace(encoder, max_model_len=longest)
        self.settings = settings
        self.worker = Worker(self.engine)
        self.metrics = Metrics(self.engine, settings.model_name)
        most_running = sum(scheduler.most_running for scheduler in self.engine.schedulers)
        self._capacity = settings.max_queue + most_running
        self._admitted = 0  # sequences
        self._lost_host: str | None = None
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def check_health(self) -> None:
        """Raises a 503 if no request can be served any more."""
        if failure := self._lost_host or self.engine.failure:
            raise ApiError(503, str(failure))
        if not self.worker.is_alive:
            raise ApiError(503, "The engine has stopped. See the server's log, and restart it.")

    def lose_host(self, reason: str) -> None:
        """Fails the requests in hand and all later ones, and returns once they have had time."""
        self._lost_host = reason
        for _ in range(2):  # some may have been between admission and the engine
            self.worker.fail_all(reason)
            time.sleep(LAST_WORDS_SECONDS / 2)

    def check_model(self, name: str | None) -> None:
        """Raises a 404 unless `name` is one of the served model's names, or None."""
        if name not in (None, *self.settings.model_names):
            message = f"There is no model {name!r:.80} here. Ask for {self.settings.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def encode(self, asked: ReplyRequest) -> list[int]:
        """Returns the ids of a request's one prompt, even if they are too many for the context."""
        self.check_model(asked.model)
        [prompt] = map(self._with_defaults, asked.prompts)
        schema = SamplingParams(json_schema=asked.sampling.get("json_schema")).json_schema
        return self.counting_encoder.encode(prompt, reply_room=0, schema=schema)

    async def start(
        self, asked: ReplyRequest, until_closed: Callable[[], Awaitable[object]]
    ) -> Job:
        """Admits a request and submits its replies to the engine.

        `until_closed` must return when the response has been sent or the client has gone.
        """
        if self._lost_host:
            raise ApiError(503, self._lost_host)
        self.check_model(asked.model)
        count = len(asked.prompts) * asked.n
        self._check_room(count)
        self._admitted += count
        try:
            requests = await asyncio.to_thread(self._build_requests, asked)
            job = Job(requests, asked.is_streamed)
        except BaseException:
            self._admitted -= count
            raise
        self.worker.submit(job)
        watcher = asyncio.create_task(self._watch(job, until_closed))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    def _check_room(self, count: int) -> None:
        most = min(MAX_CHOICES, self._capacity)
        if count > most:
            message = f"The request asks for {count:,} replies, and the limit is {most}. Split it."
            raise ApiError(400, message, param="n")
        if self._admitted + count > self._capacity:
            message = f"The queue of {self.settings.max_queue:,} is full. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _build_requests(self, asked: ReplyRequest) -> list[Request]:
        """Builds the engine's requests. This runs off the event loop, since it can take a while."""
        params = self._sampling_params(asked)
        builder = self.request_builder
        has_logprobs = (params.logprobs, params.prompt_logprobs) != (None, None)
        if has_logprobs and builder.encoder.assets.tokenizer:
            _ = builder.vocabulary.token_bytes  # computed now, while a failure can still be a 400
        requests = []
        prompt_tokens = 0
        for prompt in map(self._with_defaults, asked.prompts):
            requests += builder.build(prompt, params, asked.n, streams_arguments=asked.is_streamed)
            length = requests[-1].generation.prompt_length
            prompt_tokens += length * asked.n
            self._check_context(length, asked.max_tokens or 0)
            _check_scored(prompt_tokens, params.prompt_logprobs)
        return requests

    def _sampling_params(self, asked: ReplyRequest) -> SamplingParams:
        most = self.settings.max_output_tokens
        max_tokens = asked.max_tokens
        if max_tokens is None:
            most = most or self.engine.limits.max_model_len
            max_tokens = min(asked.default_max_tokens or most, most)
        elif most and max_tokens > most:
            message = (
                f"max_tokens is {max_tokens:,}, and this server's limit is {most:,}. Lower it."
            )
            raise ApiError(400, message, param="max_tokens")
        return SamplingParams(**asked.sampling, max_tokens=max_tokens)

    def _with_defaults(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, Conversation):
            return with_template_kwargs(prompt, self.settings.chat_template_kwargs)
        return prompt

    def _check_context(self, prompt_length: int, max_tokens: int) -> None:
        context = self.engine.limits.max_model_len
        if prompt_length + max_tokens > context:
            message = (
                f"The prompt has {prompt_length:,} tokens and max_tokens is {max_tokens:,}, but "
                f"the maximum context length is {context:,}. Shorten the prompt, or lower "
                "max_tokens."
            )
            raise ApiError(400, message, param="max_tokens", code="context_length_exceeded")

    async def _watch(self, job: Job, until_closed: Callable[[], Awaitable[object]]) -> None:
        """Waits for the connection to close, then cancels what is left and records the metrics."""
        try:
            await until_closed()
        finally:
            self.worker.release(job)
            self._admitted -= len(job.generations)
            for request in job.requests:
                self.metrics.record(request)


def _check_scored(prompt_tokens: int, alternatives: int | None) -> None:
    if alternatives is not None and prompt_tokens * (1 + alternatives) > MAX_PROMPT_LOGPROBS:
        message = (
            f"The request passes the limit of {MAX_PROMPT_LOGPROBS:,} log-probabilities of prompt "
            "tokens and their alternatives. Split it, or ask for fewer alternatives."
        )
        raise ApiError(400, message, param="prompt_logprobs")
