"""Compares the server's throughput with that of llama.cpp's, for one client and for sixteen.

python scripts/bench_llama_server.py --llama-server build/bin/llama-server --folder /var/tmp/bench

Both get the same new, random prompts as token ids, and stream greedy replies. They take turns in
each round, and the first round is left out.
"""

import asyncio
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Annotated

import httpx
import numpy as np
import typer
from bench_engine import ratios
from bench_serving import PLAIN_IDS
from llama_peer import PEERS, THREADS, check_widths, fetch_checkpoint, find_quantiser, gguf_file
from serving_client import running_server, seconds_to_serve

from ling_jax import LingError
from ling_jax.cli.app import run_command

WIDTHS = ("bfloat16", "int8", "int4")
LOADS = {1: 4, 16: 32}  # the requests in a round, by the number of clients
SLOTS = max(LOADS)
CONTEXT = 512


@contextmanager
def running_peer(program: Path, gguf: Path) -> Iterator[str]:
    """Starts llama.cpp's server on a free port of this machine, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [program.resolve(), "--model", gguf, "--port", port, "--offline", "--log-disable"]
    command += ["--threads", THREADS, "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise LingError(f"{program} stopped. Run it on {gguf} to see why.")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def bench(
    llama_server: Annotated[Path, typer.Option(help="llama.cpp's program.")],
    folder: Annotated[Path, typer.Option(help="Where GGUF files are written, and then reused.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    width: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(WIDTHS)}.")] = None,
    input_len: Annotated[int, typer.Option(min=1, max=CONTEXT // 2)] = 128,
    output_len: Annotated[int, typer.Option(min=1, max=CONTEXT // 2 - 1)] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print output tokens a second, and ours over llama.cpp's, as medians of the rounds."""
    check_widths(width, WIDTHS)
    quantiser = find_quantiser(llama_server)
    checkpoint, folder = fetch_checkpoint(model, folder)
    random = np.random.default_rng(0)
    print("| Width | Clients | Ours | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for name in width or WIDTHS:
        gguf = gguf_file(checkpoint, folder / "served", name, quantiser, with_tokenizer=True)
        options = ["--max-num-seqs", SLOTS, "--max-model-len", CONTEXT, "--warm-up"]
        options += [] if name == "bfloat16" else ["--quantize", name]
        with running_server(checkpoint, *options) as own, running_peer(llama_server, gguf) as peer:
            for clients, requests in LOADS.items():
                times: dict[str, list[float]] = {own.url: [], peer: []}
                for _ in range(rounds + 1):
                    prompts = random.integers(PLAIN_IDS, size=(requests, input_len)).tolist()
                    for url, seconds in times.items():
                        serving = seconds_to_serve(url, prompts, output_len, clients, temperature=0)
                        seconds.append(asyncio.run(serving))
                ours, theirs = (seconds[1:] for seconds in times.values())
                rates = " | ".join(
                    f"{requests * output_len / median(x):.0f}" for x in (ours, theirs)
                )
                cells = f"{name}, {PEERS[name]}", clients, rates, ratios(theirs, ours)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    run_command(bench)
