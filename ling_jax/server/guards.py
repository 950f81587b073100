"""Checks a request's key, size and JSON before its parameters are read."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from typing import Any, NoReturn

from fastapi import Request
from starlette.requests import ClientDisconnect

from ling_jax.chat.schema import levels
from ling_jax.server.errors import ApiError
from ling_jax.server.settings import BODY_SECONDS, MAX_CONTAINERS, MAX_NESTING


def check_key(request: Request, keys: Sequence[str]) -> None:
    """Raises a 401 unless the request has one of `keys`, as a bearer token or as `x-api-key`."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    matches = [
        secrets.compare_digest(one.strip().encode("latin-1"), key.encode())
        for one in given
        for key in keys
    ]
    if keys and not any(matches):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, message, code="invalid_api_key")


async def read_body(request: Request, limit: int) -> bytes:
    """Reads the body. One that is too large is refused by its header, or on passing the limit."""

    def check(size: int) -> None:
        if size > limit:
            message = f"The body is over the limit of {limit:,} bytes. Send less."
            raise ApiError(413, message, code="request_too_large")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body had arrived.") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """Parses the body as a JSON object of limited depth and breadth, or raises a 400."""
    too_deep = ApiError(400, f"The JSON nests more than {MAX_NESTING} deep. Flatten it.")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error!s:.200}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    containers = 0
    for depth, level in enumerate(levels(value), 1):
        containers += len(level)
        if depth > MAX_NESTING:
            raise too_deep
        if containers > MAX_CONTAINERS:
            message = f"The JSON has over {MAX_CONTAINERS:,} objects and arrays. Send fewer."
            raise ApiError(400, message)
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
