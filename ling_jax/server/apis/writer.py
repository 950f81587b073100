"""What the writers of all responses share."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.server.apis.body import Json, ReplyBody
from ling_jax.server.errors import ApiError
from ling_jax.server.worker import Job, Update

_Body = TypeVar("_Body", bound=ReplyBody)


class Writer(ABC, Generic[_Body]):
    """Writes one job's response. A whole reply and a streamed one are made of the same pieces."""

    def __init__(self, body: _Body, job: Job, builder: RequestBuilder, model_name: str) -> None:
        self._body = body
        self._job = job
        self._builder = builder
        self._model_name = model_name

    def whole(self) -> Json:
        """Returns the response to a job that has finished."""
        if failure := self._failure():
            raise failure
        updates = [
            Update(choice, 0, request.decoder.pieces, request.finish_reason)
            for choice, request in enumerate(self._job.requests)
        ]
        return self._whole(updates)

    async def events(self) -> AsyncIterator[str]:
        """Yields the response as server-sent events. Several may be written together."""
        async for updates in self._job.updates():
            if failure := self._failure():
                yield "".join(self._failure_events(failure))
                return
            if text := "".join(event for update in updates for event in self._events(update)):
                yield text
        yield "".join(self._last_events())

    @abstractmethod
    def _whole(self, updates: list[Update]) -> Json:
        """Returns the response, given one update with all of each reply."""

    @abstractmethod
    def _events(self, update: Update) -> Iterable[str]:
        """Returns the events for what one reply has gained."""

    @abstractmethod
    def _last_events(self) -> Iterable[str]:
        """Returns the events that follow the end of every reply."""

    @abstractmethod
    def _failure_events(self, failure: ApiError) -> Iterable[str]:
        """Returns the events that end a stream in which a reply has failed."""

    def _failure(self) -> ApiError | None:
        errors = (request.error for request in self._job.requests)
        reason = next(filter(None, errors), None)
        return ApiError(500, reason, code="generation_failed") if reason else None


def new_id(prefix: str) -> str:
    """Returns a unique id."""
    return f"{prefix}{uuid.uuid4().hex[:24]}"


def data_event(value: Json) -> str:
    """Formats an event in ASCII, since some clients take U+2028 for the end of a line."""
    return f"data: {json.dumps(value)}\n\n"


def named_event(value: Json) -> str:
    """Formats an event that is named after its `type`."""
    return f"event: {value['type']}\n{data_event(value)}"
