"""Defines the server's HTTP routes."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ling_jax.errors import LingError, PromptTooLong
from ling_jax.server import guards
from ling_jax.server.errors import ApiError
from ling_jax.server.protocol import Body, ChatBody, CompletionBody
from ling_jax.server.responses import ChatWriter, CompletionWriter, Writer
from ling_jax.server.service import Service


def create_app(service: Service) -> FastAPI:
    """Returns the application, with its routes and its error handlers."""
    app = FastAPI(openapi_url=None)  # its pages would load scripts from elsewhere
    app.include_router(_api(service))

    @app.get("/health")
    async def health() -> Response:
        if failure := service.engine.failure:
            raise ApiError(503, str(failure))
        if not service.worker.is_alive:
            raise ApiError(503, "The engine has stopped. See the server's log, and restart it.")
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, raised: Exception) -> Response:
        error = _as_api_error(request, raised)
        service.metrics.errors.labels(error.status).inc()
        return _json(error.body, error.status, error.headers)

    for kind in (ApiError, LingError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _api(service: Service) -> APIRouter:
    """Returns the routes under /v1, which require the API key."""
    settings = service.settings
    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ling-jax",
        "max_model_len": service.engine.limits.max_model_len,
    }

    async def authorise(request: Request) -> None:
        guards.check_key(request, settings.api_key)

    async def reply(request: Request, kind: type[Body], write: Callable[..., Writer]) -> Response:
        async def until_closed() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        data = await guards.read_body(request, settings.max_body_bytes)
        body = await asyncio.to_thread(lambda: kind.read(guards.parse_object(data)))
        job = await service.start(body, until_closed)
        writer = write(body, job, service.request_builder, settings.model_name)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(writer.events(), 200, headers, "text/event-stream")
        await job.finished.wait()
        return await asyncio.to_thread(lambda: _json(writer.whole()))

    router = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await reply(request, ChatBody, ChatWriter)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await reply(request, CompletionBody, CompletionWriter)

    @router.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return _json(card)

    return router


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
