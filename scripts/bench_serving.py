"""Sends random prompts to a server at a given rate, and reports throughput and latency.

python scripts/bench_serving.py --request-rate 8 --input-len 256 --output-len 64
"""

import asyncio
import json
import math
import sys
import time
from contextlib import ExitStack
from typing import Annotated, Any

import aiohttp
import numpy as np
import typer
from serving_client import Timed, make_client, running_server, send_all

PERCENTILES = (50, 90, 99)
PLAIN_IDS = 256  # any byte-level vocabulary begins with this many ordinary tokens


def _option(text: str, **more: Any) -> typer.models.OptionInfo:
    return typer.Option(help=text, **more)


def summarise(results: list[Timed], seconds: float) -> dict[str, Any]:
    def spread(values: list[float]) -> dict[str, float]:
        return {f"p{p}": 1000 * float(np.percentile(values, p)) for p in PERCENTILES if values}

    read, written = (
        [x.usage[f"{kind}_tokens"] for x in results] for kind in ("prompt", "completion")
    )
    gaps = [(x.last_token - x.first_token, n - 1) for x, n in zip(results, written, strict=True)]
    return {
        "requests": len(results),
        "seconds": seconds,
        "requests_per_s": len(results) / seconds,
        "output_tokens_per_s": sum(written) / seconds,
        "total_tokens_per_s": (sum(read) + sum(written)) / seconds,
        "cached_tokens": sum(x.usage["prompt_tokens_details"]["cached_tokens"] for x in results),
        "first_token_ms": spread([x.first_token for x in results]),
        "per_token_ms": spread([span / count for span, count in gaps if count]),
        "request_ms": spread([x.last_token for x in results]),
    }


def main(
    url: Annotated[str | None, _option("A running server; else the demo is started.")] = None,
    api_key: Annotated[str | None, _option("The server's.", envvar="LING_JAX_API_KEY")] = None,
    num_prompts: Annotated[int, _option("Requests in all.", min=1)] = 64,
    request_rate: Annotated[float, _option("A second, as Poisson arrivals.")] = math.inf,
    max_concurrency: Annotated[int, _option("The most in flight.", min=1)] = 64,
    input_len: Annotated[int, _option("Tokens in each prompt.", min=1)] = 128,
    prefix_len: Annotated[int, _option("Of those, how many all share.", min=0)] = 0,
    output_len: Annotated[int, _option("Tokens in each reply.", min=1)] = 128,
    temperature: Annotated[float, _option("0 is greedy.")] = 0.6,
    seed: Annotated[int | None, _option("Repeats the prompts, which then hit.", min=0)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Start your own server with --warm-up, or its compiling will be timed too."""
    if not request_rate > 0 or prefix_len > input_len:
        sys.exit("error: --request-rate must be above 0, and --prefix-len at most --input-len.")
    random = np.random.default_rng(seed)
    prompts = random.integers(PLAIN_IDS, size=(num_prompts, input_len))
    prompts[:, :prefix_len] = prompts[0, :prefix_len]
    gaps = random.exponential(1 / request_rate, num_prompts)
    delays = (gaps.cumsum() - gaps[0]).tolist()

    async def measure(url: str) -> tuple[list[Timed | aiohttp.ClientError], float]:
        async with make_client(url, api_key) as client:
            started = time.perf_counter()
            sent = prompts.tolist(), output_len, delays, max_concurrency
            results = await send_all(client, *sent, temperature=temperature)
            return results, time.perf_counter() - started

    with ExitStack() as stack:
        url = url or stack.enter_context(running_server("--warm-up")).url
        results, seconds = asyncio.run(measure(url))
    done = [x for x in results if isinstance(x, Timed)]
    figures = summarise(done, seconds)
    if done and as_json:
        print(json.dumps(figures))
    elif done:
        for name, value in figures.items():
            cells = value if isinstance(value, dict) else {"": value}
            row = "   ".join(f"{key} {round(x, 2):,}".strip() for key, x in cells.items())
            print(f"{name.replace('_', ' '):<22}{row}")
    if failed := [x for x in results if not isinstance(x, Timed)]:
        sys.exit(f"error: {len(failed)} of {len(results)} requests to {url} failed: {failed[0]}")


if __name__ == "__main__":
    typer.run(main)
