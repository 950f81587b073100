"""Defines the server's HTTP routes."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ling_jax.errors import LingError, PromptTooLong
from ling_jax.server import guards
from ling_jax.server.apis.body import Json, ReplyBody
from ling_jax.server.apis.chat_completions import ChatBody, ChatWriter
from ling_jax.server.apis.completions import CompletionBody, CompletionWriter
from ling_jax.server.apis.messages_body import CountTokensBody, MessagesBody
from ling_jax.server.apis.messages_writer import MessagesWriter
from ling_jax.server.apis.responses_body import ResponsesBody
from ling_jax.server.apis.responses_writer import ResponsesWriter
from ling_jax.server.apis.tokenize import detokenize, tokenize
from ling_jax.server.apis.writer import Writer
from ling_jax.server.errors import ApiError
from ling_jax.server.request import ReplyRequest
from ling_jax.server.service import Service

_Route = Callable[[Request], Awaitable[Response]]


def create_app(service: Service) -> FastAPI:
    """Returns the application, with its routes and its error handlers."""
    app = FastAPI(openapi_url=None)  # its pages would load scripts from elsewhere
    app.include_router(_guarded_routes(service))

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        service.check_health()
        return _json({"status": "ok"})

    @app.get("/version")
    async def own_version() -> Response:
        return _json({"version": version("ling-jax")})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, raised: Exception) -> Response:
        error = _as_api_error(request, raised)
        service.metrics.errors.labels(error.status).inc()
        is_anthropics = request.scope["path"].startswith("/v1/messages")
        body = error.anthropic_body if is_anthropics else error.openai_body
        return _json(body, error.status, error.headers)

    for kind in (ApiError, LingError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _guarded_routes(service: Service) -> APIRouter:
    """Returns the routes that require the API key: those under /v1, and all that take text."""

    async def authorise(request: Request) -> None:
        guards.check_key(request, service.settings.api_keys)

    def counting(kind: type[ReplyBody], **constant: str) -> _Route:
        def count(service: Service, given: Json) -> Json:
            return {**constant, "input_tokens": len(service.encode(kind.read(given).translate()))}

        return _answering(service, count)

    router = APIRouter(dependencies=[Depends(authorise)])
    posts = {
        "/v1/chat/completions": _replying(service, ChatBody, ChatWriter),
        "/v1/completions": _replying(service, CompletionBody, CompletionWriter),
        "/v1/responses": _replying(service, ResponsesBody, ResponsesWriter),
        "/v1/responses/input_tokens": counting(ResponsesBody, object="response.input_tokens"),
        "/v1/messages": _replying(service, MessagesBody, MessagesWriter),
        "/v1/messages/count_tokens": counting(CountTokensBody),
        "/tokenize": _answering(service, tokenize),
        "/detokenize": _answering(service, detokenize),
    }
    for path, route in posts.items():
        router.post(path)(route)

    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ling-jax",
        "max_model_len": service.engine.limits.max_model_len,
    }

    @router.get("/v1/models")
    async def models() -> Response:
        cards = [{"id": name} | card for name in service.settings.model_names]
        return _json({"object": "list", "data": cards})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return _json({"id": name} | card)

    return router


def _replying(service: Service, kind: type[ReplyBody], writer_kind: type[Writer[Any]]) -> _Route:
    """Returns a route that generates replies. Work that can take a while is off the event loop."""
    settings = service.settings

    async def route(request: Request) -> Response:
        async def until_closed() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        def read(data: bytes) -> tuple[ReplyBody, ReplyRequest]:
            body = kind.read(guards.parse_object(data))
            return body, body.translate()

        data = await guards.read_body(request, settings.max_body_bytes)
        body, asked = await asyncio.to_thread(read, data)
        job = await service.start(asked, until_closed)
        writer = writer_kind(body, job, service.request_builder, settings.model_name)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(writer.events(), 200, headers, "text/event-stream")
        await job.finished.wait()
        return await asyncio.to_thread(lambda: _json(writer.whole()))

    return route


def _answering(service: Service, answer: Callable[[Service, Json], Json]) -> _Route:
    """Returns a route that does not use the engine."""

    async def route(request: Request) -> Response:
        data = await guards.read_body(request, service.settings.max_body_bytes)
        return await asyncio.to_thread(lambda: _json(answer(service, guards.parse_object(data))))

    return route


def _as_api_error(request: Request, error: Exception) -> ApiError:
    """Chooses the status and the message with which an exception is reported."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, LingError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return ApiError(400, str(error), code=code)
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']:.200}"
        return ApiError(error.status_code, f"{error.detail}: {route}.")
    return ApiError(500, f"The server failed with {type(error).__name__}. See its log.")


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response in ASCII, since it may quote text that UTF-8 cannot hold."""
    return Response(json.dumps(value), status, headers, "application/json")
