"""2,000 mixed requests from 64 clients, against a real process.

SOAK_MINUTES=30 goes on for that long.
"""

import asyncio
import json
import os
import time
from collections import Counter
from contextlib import suppress
from random import Random

import httpx
import psutil
import pytest
from demo_tasks import TOOLS
from serving_client import running_server

from tests.server.conftest import Api
from tests.support import user

CLIENTS, ROUNDS, EACH_ROUND = 64, 4, 500
MINUTES = float(os.environ.get("SOAK_MINUTES", "0"))
JUNK = [None, -1, 1e300, 10**30, "", "\ud800", True, [], [[]], [{}], {}, {"type": 1}, "x" * 300]
ENDINGS = (
    "data: [DONE]",
    "event: message_stop",
    "event: response.completed",
    "event: response.incomplete",
)
FORM = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "maxItems": 2}}}


def valid_request(random):
    a, b = random.randint(10, 99), random.randint(10, 99)
    common = {"max_tokens": random.randint(1, 16), "stream": random.random() < 0.5}
    options = random.choice(
        [{}, {"n": 2, "temperature": 1, "seed": a}, {"stop": ["+"]}, {"response_format": FORM}]
        + [{"temperature": 1, "top_k": top_k, "top_p": 0.9} for top_k in (0, 20)]
    )
    if random.random() < 0.1:
        return "/v1/messages", {"messages": user(f"What is {a} + {b}?")} | common
    if random.random() < 0.1:
        return "/v1/responses", {"input": f"What is {a} + {b}?", "stream": common["stream"]}
    if random.random() < 0.2:
        prompt = [a % 4] * random.randint(1, 126) + [b]
        return "/v1/completions", {"prompt": prompt, "logprobs": 2} | common | options
    tools = {"tools": TOOLS, "tool_choice": random.choice(["auto", "none", "required"])}
    chat = {"messages": user(f"What is {a} + {b}?")} | (tools if random.random() < 0.3 else {})
    return "/v1/chat/completions", chat | common | options


def damaged(value, random):
    """With junk in place of one value, at any depth."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.2:
        return random.choice(JUNK)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = damaged(value[key], random)
    return value


async def one_request(client, random):
    (path, body), fate = valid_request(random), random.random()
    if fate < 0.1:
        endless = json.dumps(
            {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True} | {"stream": body["stream"]}
        )
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(endless)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        writer.write((head + endless).encode()[: random.choice([-5, None, None])])
        with suppress(TimeoutError):
            await asyncio.wait_for(reader.readuntil(b"data:"), random.random())
        writer.close()
        return "disconnected"
    text = json.dumps(damaged(body, random) if fate < 0.3 else body)
    response = await client.post(path, content=text[:-3] if fate < 0.15 else text)
    if response.status_code != 200:
        assert fate < 0.3 and response.json()["error"]["message"], (text, response.text)
    elif "event-stream" in response.headers["content-type"]:
        last = response.text.split("\n\n")[-2]
        assert last.startswith(ENDINGS) and 'data: {"error"' not in response.text, last
    return response.status_code


async def one_round(url, seeds):
    async def one_client():
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            return [await one_request(client, Random(seed)) for seed in seeds]

    everything = asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    return [outcome for each in await asyncio.wait_for(everything, 600) for outcome in each]


@pytest.mark.slow
def test_no_500_no_hang_and_level_memory():
    with running_server("--warm-up") as server:
        api, outcomes, memory = Api(server.url), Counter(), []
        deadline = time.monotonic() + 60 * MINUTES
        while len(memory) < ROUNDS or time.monotonic() < deadline:
            first = len(memory) * EACH_ROUND
            outcomes.update(asyncio.run(one_round(api.url, iter(range(first, first + EACH_ROUND)))))
            memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        for gauge in ("num_requests_waiting", "num_requests_running", "pages_in_use"):
            api.wait_for(gauge, 0)
        print(f"{dict(outcomes)}; MiB after each {EACH_ROUND}: {memory}")
        assert outcomes.keys() == {200, 400, "disconnected"} and outcomes.total() >= 2000
        assert memory[-1] - memory[0] < 20
        assert api.chat(user("What is 12 + 30?")).choices[0].message.content == "12 + 30 = 42"
        assert "Traceback" not in "".join(server.log)
