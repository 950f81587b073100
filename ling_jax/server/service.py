"""Admits HTTP requests within the server's limits, and frees their places when they end."""

import asyncio
from collections.abc import Awaitable, Callable

from ling_jax.llm import LLM
from ling_jax.llm.internals import internals_of
from ling_jax.llm.prompts import Prompt
from ling_jax.llm.request_builder import Request
from ling_jax.server.errors import ApiError
from ling_jax.server.metrics import Metrics
from ling_jax.server.protocol import Body
from ling_jax.server.settings import MAX_CHOICES, Settings
from ling_jax.server.worker import Job, Worker


class Service:
    """The state that all routes share: the engine, its worker thread, the queue and the metrics."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.engine, self.request_builder = internals_of(llm)
        self.settings = settings
        self.worker = Worker(self.engine)
        self.metrics = Metrics(self.engine)
        most_running = sum(scheduler.most_running for scheduler in self.engine.schedulers)
        self._capacity = settings.max_queue + most_running
        self._admitted = 0  # sequences
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def check_model(self, name: str | None) -> None:
        """Raises a 404 unless `name` is the served model's name, or None."""
        if name not in (None, self.settings.model_name):
            message = f"There is no model {name!r:.80} here. Ask for {self.settings.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def start(self, body: Body, until_closed: Callable[[], Awaitable[object]]) -> Job:
        """Admits a request and submits its replies to the engine.

        `until_closed` must return when the response has been sent or the client has gone.
        """
        self.check_model(body.model)
        prompts = body.prompts
        count = len(prompts) * body.n
        self._check_room(count)
        self._admitted += count
        try:
            requests = await asyncio.to_thread(self._build_requests, body, prompts)
            job = Job(requests, body.stream)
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

    def _build_requests(self, body: Body, prompts: list[Prompt]) -> list[Request]:
        """Builds a body's requests. This runs off the event loop, since it can take a while."""
        context = self.engine.limits.max_model_len
        asked = body.asked_tokens or 0
        most = self.settings.max_output_tokens
        if most and asked > most:
            message = f"max_tokens is {asked:,}, and this server's limit is {most:,}. Lower it."
            raise ApiError(400, message, param="max_tokens")
        params = body.sampling(most or context)
        builder = self.request_builder
        if params.logprobs is not None and builder.encoder.assets.tokenizer:
            _ = builder.vocabulary.token_bytes  # computed now, while a failure can still be a 400
        requests = []
        for prompt in prompts:
            requests += builder.build(prompt, params, body.n)
        longest = max(request.generation.prompt_length for request in requests)
        if longest + asked > context:
            message = (
                f"The prompt has {longest:,} tokens and max_tokens is {asked:,}, but the maximum "
                f"context length is {context:,}. Shorten the prompt, or lower max_tokens."
            )
            raise ApiError(400, message, param="max_tokens", code="context_length_exceeded")
        return requests

    async def _watch(self, job: Job, until_closed: Callable[[], Awaitable[object]]) -> None:
        """Waits for the connection to close, then cancels what is left and records the metrics."""
        try:
            await until_closed()
        finally:
            job.close()
            self._admitted -= len(job.generations)
            for generation in job.generations:
                self.metrics.record(generation)
