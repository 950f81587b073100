"""Times the cpu backend against llama.cpp, on the same random weights of Ling-3.0-tiny's shape.

python scripts/bench_cpu.py --llama-bench build/bin/llama-bench --folder /var/tmp/bench

It needs `pip install gguf`, and llama-quantize beside llama-bench. Both programs use every core
that this process may, so restrict that with taskset. Run nothing else meanwhile.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from write_gguf import write_gguf

from ling_jax import LLM, LingError, SamplingParams
from ling_jax.checkpoint.location import find_config
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.cli.app import run_command
from ling_jax.kernels.library import choose_instruction_set
from ling_jax.models.ling3.config import LingConfig

PEERS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PROMPT, REPLY, BATCH = 512, 64, 8
THREADS = len(os.sched_getaffinity(0))
RANDOM = np.random.default_rng(0)


def bench(
    llama_bench: Annotated[Path, typer.Option(help="llama.cpp's program.")],
    folder: Annotated[Path, typer.Option(help="Where the weights are written, and then reused.")],
    layers: Annotated[int, typer.Option(min=2, max=24, help="Of tiny's 24.")] = 8,
    width: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(PEERS)}.")] = None,
    context: Annotated[int, typer.Option(min=0, max=65536, help="Tokens that come before.")] = 0,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """The vocabulary is cut by the same share as the layers. Figures are medians of the rounds."""
    if unknown := set(width or ()) - set(PEERS):
        raise LingError(f"There is no width {min(unknown)!r}. Choose from {', '.join(PEERS)}.")
    quantiser = llama_bench.with_name("llama-quantize")
    if missing := [x for x in (llama_bench, quantiser) if not x.is_file()]:
        raise LingError(f"There is no {missing[0]}. Build it from llama.cpp's source.")
    folder = folder / f"tiny-{layers}"
    write_weights(folder, layers, [PEERS[x] for x in width or PEERS], quantiser)
    print(f"{THREADS} threads, {choose_instruction_set()}")
    for name in width or PEERS:
        quantize, length = None if name == "bfloat16" else name, context + 2 * PROMPT
        options: Any = {"max_model_len": max(length, 8192), "prefix_caching": context > 0}
        llm = LLM(folder / "checkpoint", "cpu", quantize=quantize, **options)
        prefix = draw(llm, context)
        time_ours(llm, prefix)  # compiles, and leaves the prefix in the cache
        rates = defaultdict(list)
        for _ in range(rounds):
            theirs = time_theirs(llama_bench, folder / f"{PEERS[name]}.gguf", context)
            for key, rate in (theirs | time_ours(llm, prefix)).items():
                rates[key].append(rate)
            rates["bandwidth"].append(read_bandwidth())
            rates["reading"].append(rates["decode"][-1] * bytes_for_a_token(llm))
        report(name, rates)
        del llm


def write_weights(folder: Path, layers: int, peers: list[str], quantiser: Path) -> None:
    checkpoint, plain = folder / "checkpoint", folder / "BF16.gguf"
    if not plain.exists():
        if not find_spec("gguf"):
            raise LingError("Writing GGUF needs another package. Run: pip install gguf")
        folder.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(folder).free) < (needed := layers * 2.2e9):
            raise LingError(
                f"{folder} has {free / 1e9:.0f} GB free, of {needed / 1e9:.0f}. Choose another."
            )
        config = find_config("tiny").raw
        vocabulary = -(-config["vocab_size"] * layers // (24 * 256)) * 256
        cut = {"num_hidden_layers": layers, "vocab_size": vocabulary, "eos_token_id": None}
        if not checkpoint.exists():
            write_random_checkpoint(config | cut, checkpoint)
        write_gguf(checkpoint, plain)
    for peer in peers:
        if not (path := folder / f"{peer}.gguf").exists():
            run(quantiser, "--max-buffer-size", 512, plain, path.with_suffix(".partial"), peer)
            path.with_suffix(".partial").rename(path)


def run(program: Path, *arguments: object) -> str:
    command = [program.resolve(), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if result.returncode:
        raise LingError(f"{program} failed. Does it know bailingmoe3?\n{result.stderr[-500:]}")
    return result.stdout


def read_bandwidth() -> float:
    """In bytes a second: the best of several passes over 1 GiB."""
    parts, seconds = np.array_split(np.ones(2**28, np.uint32), THREADS), []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return 2**30 / min(seconds)


def bytes_for_a_token(llm: LLM) -> float:
    """Of the weights that decoding reads."""
    config = llm._model.config
    assert isinstance(config, LingConfig)
    shares = {"experts": config.num_experts_per_tok / config.num_experts, "word_embeddings": 0}
    return sum(
        rank_bytes(x.value) * shares.get(x.name.split(".")[-2], 1) for x in parameters(llm._model)
    )


def draw(llm: LLM, tokens: int) -> list[int]:
    return RANDOM.integers(llm._model.config.vocab_size, size=tokens).tolist()


def time_ours(llm: LLM, prefix: list[int]) -> dict[str, float]:
    """Tokens a second. Every prompt is new, but for `prefix`."""

    def decode(sequences: int) -> float:
        prompts = [prefix + draw(llm, 1) for _ in range(sequences)]
        params = SamplingParams(temperature=0, max_tokens=1 + REPLY)
        return sum(x.tokens_per_second or 0 for x in llm.generate(prompts, params))

    prompt, started = prefix + draw(llm, PROMPT), time.perf_counter()
    llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1))
    rates = {"prefill": PROMPT / (time.perf_counter() - started), "decode": decode(1)}
    return rates if prefix else rates | {"batch": decode(BATCH)}


def time_theirs(program: Path, model: Path, context: int) -> dict[str, float]:
    sizes = "-p", PROMPT, "-n", REPLY, "-d", context
    prefill, decode = json.loads(
        run(program, "-m", model, "-t", THREADS, *sizes, "-r", 1, "-o", "json")
    )
    return {"their prefill": prefill["avg_ts"], "their decode": decode["avg_ts"]}


def report(width: str, rates: dict[str, list[float]]) -> None:
    def ratio(a: str, b: str) -> str:
        each = sorted(x / y for x, y in zip(rates[a], rates[b], strict=True))
        return f"{statistics.median(each):.2f} times (from {each[0]:.2f} to {each[-1]:.2f})"

    median = {key: statistics.median(values) for key, values in rates.items()}
    print(f"{width} against {PEERS[width]}, in tokens a second")
    for phase in ("prefill", "decode"):
        theirs = f"their {phase}"
        print(
            f"  {phase:8}{median[phase]:7.1f} against {median[theirs]:6.1f}: {ratio(phase, theirs)}"
        )
    bandwidth = f"the bandwidth of {median['bandwidth'] / 1e9:.1f} GB/s"
    print(f"  decode reads weights at {ratio('reading', 'bandwidth')} {bandwidth}")
    if "batch" in rates:
        print(f"  {BATCH} sequences decode {median['batch']:.1f}: {ratio('batch', 'decode')}")
    sys.stdout.flush()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    run_command(bench)
