"""Admits a request within the server's limits, and sees that it gives back what it took."""

import asyncio
from collections.abc import Awaitable, Callable

from ling_jax.engine.requests import Generation
from ling_jax.llm import LLM
from ling_jax.prompts import Prompt
from ling_jax.server.errors import ApiError
from ling_jax.server.metrics import Metrics
from ling_jax.server.protocol import Body
from ling_jax.server.settings import MAX_CHOICES, Settings
from ling_jax.server.worker import Job, Worker


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        # The server is the LLM's other front end, so it shares what users of Python do not see.
        self.engine, self.replies, self.settings = llm._engine, llm._replies, settings
        self.worker, self.metrics = Worker(self.engine), Metrics(self.engine)
        self._capacity = settings.max_queue + sum(x.most_running for x in self.engine.schedulers)
        self._admitted = 0  # sequences
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.model_name):
            message = f"There is no model {name!r:.80} here. Ask for {self.settings.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def start(self, body: Body, until_closed: Callable[[], Awaitable[object]]) -> Job:
        """`until_closed` returns when the response has been sent, or the client has gone."""
        self.check_model(body.model)
        prompts = body.prompts
        count = len(prompts) * body.n
        self._check_room(count)
        self._admitted += count
        try:
            job = Job(await asyncio.to_thread(self._prepare, body, prompts), body.stream)
        except BaseException:
            self._admitted -= count
            raise
        self.worker.submit(job)
        watcher = asyncio.create_task(self._watch(job, until_closed))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    def _check_room(self, count: int) -> None:
        if count > (most := min(MAX_CHOICES, self._capacity)):
            message = f"The request asks for {count:,} replies, and the limit is {most}. Split it."
            raise ApiError(400, message, param="n")
        if self._admitted + count > self._capacity:
            message = f"The queue of {self.settings.max_queue:,} is full. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _prepare(self, body: Body, prompts: list[Prompt]) -> list[Generation]:
        """Off the event loop, since a long prompt or a large schema takes a while."""
        context, asked = self.engine.limits.max_model_len, body.asked_tokens or 0
        most = self.settings.max_output_tokens
        if most and asked > most:
            message = f"max_tokens is {asked:,}, and this server's limit is {most:,}. Lower it."
            raise ApiError(400, message, param="max_tokens")
        params = body.sampling(most or context)
        if params.logprobs is not None and self.replies.encoder.assets.tokenizer:
            _ = self.replies.vocabulary.token_bytes  # now, while a failure can still be a 400
        generations = [x for each in prompts for x in self.replies.prepare(each, params, body.n)]
        if (longest := max(x.prompt_length for x in generations)) + asked > context:
            message = (
                f"The prompt has {longest:,} tokens and max_tokens is {asked:,}, but the maximum "
                f"context length is {context:,}. Shorten the prompt, or lower max_tokens."
            )
            raise ApiError(400, message, param="max_tokens", code="context_length_exceeded")
        return generations

    async def _watch(self, job: Job, until_closed: Callable[[], Awaitable[object]]) -> None:
        try:
            await until_closed()
        finally:
            job.close()
            self._admitted -= len(job.generations)
            for generation in job.generations:
                self.metrics.record(generation)
