"""What the serving benchmarks share: a server process, and timed requests to it."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    process: subprocess.Popen[str]
    log: list[str]


@dataclass(frozen=True)
class Timed:
    """Seconds from when the request was sent."""

    first_token: float
    last_token: float
    usage: dict[str, Any]


@contextmanager
def running_server(*options: object) -> Iterator[Server]:
    """`python -m ling_jax.serve` on a free port of this machine."""
    command = [sys.executable, "-m", "ling_jax.serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: list[str] = []
        try:
            for line in process.stderr:
                log.append(line)
                if found := re.search(r" at (http://\S+)/v1$", line):
                    break
            else:
                sys.exit(f"error: the server did not start.\n{''.join(log)}")
            threading.Thread(target=log.extend, args=(process.stderr,), daemon=True).start()
            yield Server(found[1], process, log)
        finally:
            process.kill()


def make_client(url: str, api_key: str | None = None) -> aiohttp.ClientSession:
    """Call it on the event loop. httpx would take four times as much of the processor."""
    return aiohttp.ClientSession(
        url.rstrip("/").removesuffix("/v1") + "/",
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=3600),
        connector=aiohttp.TCPConnector(limit=0),
    )


async def complete(
    client: aiohttp.ClientSession, prompt: list[int], tokens: int, **more: Any
) -> Timed:
    """A streamed completion of exactly `tokens` tokens. A refusal raises `aiohttp.ClientError`."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    # With the ids, there is an event even for a token that has no text.
    body |= {"stream_options": {"include_usage": True}, "return_token_ids": True, **more}
    sent, first, tail = time.perf_counter(), 0.0, b""
    async with client.post("v1/completions", json=body) as response:
        if not response.ok:
            raise aiohttp.ClientError(f"{response.status} {await response.text():.300}")
        # Only the last event is parsed, so that this client leaves the processor to the server.
        async for data in response.content.iter_any():
            first, tail = first or time.perf_counter() - sent, (tail + data)[-4096:]
    last = time.perf_counter() - sent
    events = re.findall(rb"(?m)^data: (\{.*)$", tail)
    usage = json.loads(events[-1]).get("usage") if events else None
    if not usage:
        raise aiohttp.ClientError(f"The reply broke off: {tail[-300:].decode(errors='replace')}")
    return Timed(first, last, usage)


async def send_all(
    client: aiohttp.ClientSession,
    prompts: list[list[int]],
    tokens: int,
    delays: list[float],
    concurrency: int,
    **more: Any,
) -> list[Timed | aiohttp.ClientError]:
    """Sends each prompt after its delay from now, with at most `concurrency` in flight."""
    places = asyncio.Semaphore(concurrency)

    async def send(prompt: list[int], delay: float) -> Timed | aiohttp.ClientError:
        await asyncio.sleep(delay)
        async with places:
            try:
                return await complete(client, prompt, tokens, **more)
            except aiohttp.ClientError as error:
                return error

    return await asyncio.gather(*map(send, prompts, delays))


async def seconds_to_serve(
    url: str, prompts: list[list[int]], tokens: int, concurrency: int, **more: Any
) -> float:
    """Times replies to all the prompts, and checks that each has `tokens` tokens."""
    async with make_client(url) as client:
        started = time.perf_counter()
        results = await send_all(client, prompts, tokens, [0] * len(prompts), concurrency, **more)
        seconds = time.perf_counter() - started
    for result in results:
        if not isinstance(result, Timed) or result.usage["completion_tokens"] != tokens:
            sys.exit(f"error: a request to {url} did not give {tokens} tokens: {result}")
    return seconds
