"""Steps the engine on a thread of its own, and passes its progress to the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ascend_xla_backend import DeviceError, DeviceLost
from ling_jax.chat.decoder import Piece
from ling_jax.engine.engine import Engine
from ling_jax.engine.requests import Generation
from ling_jax.engine.sequence import FinishReason
from ling_jax.llm.request import Request

logger = logging.getLogger(__name__)
# Python runs one thread at a time, so a write for each token of a fast model would slow it.
# Events are therefore flushed at an interval, which grows with the number of active jobs.
FLUSH_SECONDS = 0.025
FLUSH_SECONDS_PER_JOB = 0.005
LONGEST_FLUSH_SECONDS = 0.15
MAX_UNDECODED_STEPS = 64  # so that a long reply does not hold up the event loop when it ends


class Update(NamedTuple):
    """The pieces that one of a job's replies has gained since it was last read."""

    choice: int
    first_token: int  # the place in the reply of the first piece's token
    pieces: list[Piece]
    finish_reason: FinishReason | None


class Job:
    """The replies to one HTTP request. It is made, decoded and read on the event loop."""

    def __init__(self, requests: list[Request], is_streamed: bool) -> None:
        self.requests = requests
        self.generations = [request.generation for request in requests]
        self.finished = asyncio.Event()
        self._started = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._awaits_start = is_streamed
        self._can_stop = any(request.decoder.can_stop for request in requests)
        self._undecoded_steps = 0
        self._flush_seconds = FLUSH_SECONDS

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields new pieces. The first and last come at once, and the rest at short intervals."""
        unfinished = dict.fromkeys(range(len(self.requests)), 0)  # pieces read, by choice
        await self._started.wait()
        while True:
            self._decode()
            updates = []
            for choice, read in list(unfinished.items()):
                request = self.requests[choice]
                pieces = request.decoder.pieces[read:]
                unfinished[choice] += len(pieces)
                if request.finish_reason:
                    del unfinished[choice]
                if request.finish_reason or pieces:
                    updates.append(Update(choice, read, pieces, request.finish_reason))
            if updates:
                yield updates
            if not unfinished:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(self._flush_seconds):
                    await self.finished.wait()

    def close(self) -> None:
        """Cancels whatever has not finished, and wakes the reader."""
        for request in self.requests:
            request.decode()
            request.cancel()
        self._started.set()
        self.finished.set()

    def notify(self, flush_seconds: float) -> None:
        """Is told of a step by the engine's thread, and wakes the event loop if that is urgent."""
        self._flush_seconds = flush_seconds
        self._undecoded_steps += 1
        has_ended = _has_ended([generation.finish_reason for generation in self.generations])
        has_started = self._awaits_start and any(x.reply_length for x in self.generations)
        if has_started:
            self._awaits_start = False
        is_behind = self._undecoded_steps >= MAX_UNDECODED_STEPS
        if has_ended or has_started or is_behind or self._can_stop:
            self._loop.call_soon_threadsafe(self._decode)

    def _decode(self) -> None:
        """Detokenises and parses the tokens that have come since it was last called."""
        self._undecoded_steps = 0
        for request in self.requests:
            request.decode()
        if _has_ended([request.finish_reason for request in self.requests]):
            self.close()
        elif any(request.decoder.pieces for request in self.requests):
            self._started.set()


def _has_ended(reasons: list[FinishReason | None]) -> bool:
    """A job ends with its last reply, or with one that fails."""
    return all(reasons) or "error" in reasons


class Worker:
    """The thread that steps the engine for as long as there are requests."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._active_jobs: set[Job] = set()
        self._advanced: set[Job] = set()  # in this step, so that waiting jobs cost it nothing
        self._step_start = 0.0
        self._has_work = threading.Event()
        self._is_stopping = False
        self.on_failure: Callable[[], None] = lambda: None  # called if the engine fails for good
        self._thread = threading.Thread(target=self._run, name="engine")

    @property
    def is_alive(self) -> bool:
        """Whether the thread is running."""
        return self._thread.is_alive()

    def start(self) -> None:
        """Starts the thread."""
        self._thread.start()

    def stop(self) -> None:
        """Stops the thread, and returns once its current step has ended."""
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def submit(self, job: Job) -> None:
        """Hands a job's generations to the engine, and wakes the thread."""
        self._active_jobs.add(job)
        for generation in job.generations:
            generation.on_progress = partial(self._note_progress, job, generation)
            self._engine.submit(generation)
        self._has_work.set()

    def release(self, job: Job) -> None:
        """Cancels what is left of a job whose connection has closed."""
        job.close()
        self._active_jobs.discard(job)

    def fail_all(self, reason: str) -> None:
        """Ends every job with an error, from any thread, even if the engine is stuck in a step."""
        for job in self._active_jobs.copy():
            for generation in job.generations:
                if not generation.finish_reason:
                    generation.fail(reason)
            with suppress(RuntimeError):  # the loop has closed
                job.notify(FLUSH_SECONDS)

    def _note_progress(self, job: Job, generation: Generation) -> None:
        self._advanced.add(job)
        if generation.started is None:
            generation.started = self._step_start

    def _run(self) -> None:
        while not self._is_stopping:
            if self._engine.is_idle:
                self._has_work.wait()
                self._has_work.clear()
                continue
            self._step_start = self._engine.runner.now()
            self._step()
            interval = max(FLUSH_SECONDS, len(self._active_jobs) * FLUSH_SECONDS_PER_JOB)
            while self._advanced:
                with suppress(RuntimeError):  # the loop has closed, at a forced exit
                    self._advanced.pop().notify(min(interval, LONGEST_FLUSH_SECONDS))

    def _step(self) -> None:
        try:
            self._engine.step()
        except DeviceLost:
            self.on_failure()
        except Exception as error:
            retry = "Its requests will be tried one at a time."
            if isinstance(error, DeviceError):
                logger.error("A step failed. %s %s", error, retry)
            else:
                logger.exception("A step failed. %s", retry)
            time.sleep(0.1)  # a fault that persists must not flood the log
