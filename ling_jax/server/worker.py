"""The thread that steps the engine, and the jobs through which the event loop follows it."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from ling_jax.engine.engine import Engine
from ling_jax.engine.requests import Generation, Piece
from ling_jax.engine.sequence import FinishReason

logger = logging.getLogger(__name__)
# Python runs one thread at a time, so a write for each token of a fast model would slow it.
# The more jobs there are, the longer each waits between writes.
FLUSH_SECONDS, FLUSH_SECONDS_A_JOB, LONGEST_FLUSH_SECONDS = 0.025, 0.005, 0.15


class Update(NamedTuple):
    """What is new in one of a job's replies."""

    choice: int
    first_token: int  # the place in the reply of the first piece's token
    pieces: list[Piece]
    finish_reason: FinishReason | None


class Job:
    """The replies to one HTTP request. It is made and read on the event loop."""

    def __init__(self, generations: list[Generation], is_streamed: bool) -> None:
        self.generations, self._loop = generations, asyncio.get_running_loop()
        self._started, self.finished = asyncio.Event(), asyncio.Event()
        self._awaits_start, self._flush_seconds = is_streamed, FLUSH_SECONDS

    async def updates(self) -> AsyncIterator[list[Update]]:
        """The first and the last come at once, and those between at short intervals."""
        unfinished = dict.fromkeys(range(len(self.generations)), 0)  # to the pieces read
        await self._started.wait()
        while True:
            updates = []
            for choice, read in list(unfinished.items()):
                reason = self.generations[choice].finish_reason  # first, or a piece could be lost
                pieces = self.generations[choice].pieces[read:]
                unfinished[choice] += len(pieces)
                if reason:
                    del unfinished[choice]
                if reason or pieces:
                    updates.append(Update(choice, read, pieces, reason))
            if updates:
                yield updates
            if not unfinished:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(self._flush_seconds):
                    await self.finished.wait()

    def close(self) -> None:
        """Cancels whatever has not finished, and wakes the reader."""
        for generation in self.generations:
            generation.cancel()
        self._started.set()
        self.finished.set()

    def notify(self, flush_seconds: float) -> bool:
        """Called from the engine's thread after a step. Returns whether the job is over."""
        self._flush_seconds = flush_seconds
        reasons = [generation.finish_reason for generation in self.generations]
        if all(reasons) or "error" in reasons:
            self._loop.call_soon_threadsafe(self.close)
            return True
        if self._awaits_start and any(generation.pieces for generation in self.generations):
            self._awaits_start = False
            self._loop.call_soon_threadsafe(self._started.set)
        return False


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: set[Job] = set()
        self._has_work, self._is_stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="engine")

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns once the step in hand has ended."""
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._jobs.add(job)
        for generation in job.generations:
            self._engine.submit(generation)
        self._has_work.set()

    def _run(self) -> None:
        while not self._is_stopping:
            if self._engine.is_idle:
                self._has_work.wait()
                self._has_work.clear()
                continue
            try:
                self._engine.step()
            except Exception:
                logger.exception("A step failed. Its requests will be tried one at a time.")
                time.sleep(0.1)  # a fault that persists must not flood the log
            jobs = self._jobs.copy()
            wait = min(max(FLUSH_SECONDS, len(jobs) * FLUSH_SECONDS_A_JOB), LONGEST_FLUSH_SECONDS)
            with suppress(RuntimeError):  # the loop has closed, at a forced exit
                self._jobs.difference_update([job for job in jobs if job.notify(wait)])
