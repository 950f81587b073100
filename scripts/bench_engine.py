"""Three ratios on the demo model: serving's cost, the prefix cache's gain, and MTP's.

python scripts/bench_engine.py overhead | prefix | drafts

The things compared take turns in each round. The first round is for compiling, and is left out.
"""

import asyncio
import statistics
import time
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import numpy as np
import typer
from bench_serving import PLAIN_IDS
from demo_tasks import TOOLS, Tasks
from serving_client import Timed, complete, make_client, running_server, seconds_to_serve

from ling_jax import LLM, Conversation, SamplingParams

app = typer.Typer(add_completion=False, help=__doc__)
_random = np.random.default_rng(0)


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def ratios(slow: list[float], fast: list[float]) -> str:
    each = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(each):.2f} (from {min(each):.2f} to {max(each):.2f})"


@app.command()
def overhead(
    prompts: int = 64,
    input_len: int = 128,
    output_len: int = 128,
    rounds: int = 5,
    backend: str = "auto",
) -> None:
    """The server, streaming to a client on the same machine, against `LLM.generate`."""
    llm = LLM(backend=backend, prefix_caching=True)  # as the server has it
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)

    offline, served = [], []
    with running_server("--backend", backend) as server:
        for _ in range(rounds + 1):
            batch = _random.integers(PLAIN_IDS, size=(prompts, input_len)).tolist()
            offline.append(seconds_of(partial(llm.generate, batch, params)))
            served.append(asyncio.run(seconds_to_serve(server.url, batch, output_len, prompts)))
    for name, times in (("offline", offline), ("served", served)):
        print(f"{name:<9}{prompts * output_len / statistics.median(times[1:]):,.0f} tokens/s")
    print(f"ratio    {ratios(offline[1:], served[1:])}")


@app.command()
def prefix(length: int = 4096, suffix: int = 32, rounds: int = 5, backend: str = "auto") -> None:
    """The time to the first token over HTTP: of a new prefix, and of it with another suffix."""

    async def twice(url: str) -> list[Timed]:
        shared = _random.integers(PLAIN_IDS, size=length).tolist()
        endings = _random.integers(PLAIN_IDS, size=(2, suffix)).tolist()
        async with make_client(url) as client:
            return [await complete(client, shared + ending, 1) for ending in endings]

    with running_server("--backend", backend) as server:
        pairs = [asyncio.run(twice(server.url)) for _ in range(rounds + 1)][1:]
    cold, warm = ([pair[n].first_token for pair in pairs] for n in range(2))
    cached = pairs[0][1].usage["prompt_tokens_details"]["cached_tokens"]
    print(f"new       {statistics.median(cold) * 1e3:.1f} ms")
    print(f"repeated  {statistics.median(warm) * 1e3:.1f} ms, with {cached:,} tokens cached")
    print(f"ratio     {ratios(cold, warm)}")


@app.command()
def drafts(prompts: int = 24, together: int = 1, rounds: int = 3, backend: str = "auto") -> None:
    """Greedy replies to the demo's held-out tasks, with thinking on. Prefill is in the time."""
    tasks = Tasks(Random(0), thinking=True, held_out=True)
    kinds = (tasks.addition, None), (tasks.tool_call, TOOLS), (tasks.recall, None)
    chats = [Conversation(task()[:1], tools) for task, tools in (kinds * prompts)[:prompts]]
    sizes: dict[str, Any] = {"max_num_seqs": together, "prefill_chunk": 32}  # the prompts are short
    load = partial(LLM, None, backend, "float32", **sizes)
    plain = load()
    expected = plain.generate(chats)
    print("drafts  accepted  speed-up")
    for count in (1, 2, 3):
        llm = load(drafts=count)
        outputs = llm.generate(chats)
        assert outputs == expected
        share = sum(x.accepted_tokens for x in outputs) / sum(x.drafted_tokens for x in outputs)
        times = [
            [seconds_of(partial(x.generate, chats)) for x in (plain, llm)] for _ in range(rounds)
        ]
        print(f"{count:<8}{share:<10.0%}{ratios(*map(list, zip(*times, strict=True)))}", flush=True)


if __name__ == "__main__":
    app()
