"""Times the cpu backend against llama.cpp, on the same weights and threads.

python scripts/bench_cpu.py --llama-bench build/bin/llama-bench --folder /var/tmp/bench

It needs `pip install gguf`, and llama-quantize beside llama-bench. Both programs use every core
that this process may, so restrict that with taskset. Run nothing else meanwhile.
"""

import json
import shutil
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from llama_peer import (
    PEERS,
    THREADS,
    check_widths,
    fetch_checkpoint,
    find_quantiser,
    gguf_file,
    run,
)

from ling_jax import LLM, LingError, SamplingParams
from ling_jax.checkpoint.location import find_config
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.cli.app import run_command
from ling_jax.kernels.library import choose_instruction_set
from ling_jax.models.ling3.config import LingConfig

WIDTHS = ("bfloat16", "int8", "int4")
PROMPT, REPLY, BATCH = 512, 64, 8
RANDOM = np.random.default_rng(0)


def bench(
    llama_bench: Annotated[Path, typer.Option(help="llama.cpp's program.")],
    folder: Annotated[Path, typer.Option(help="Where the weights are written, and then reused.")],
    model: Annotated[
        str | None,
        typer.Option(help="A Llama or Ling folder or hub id; else a random Ling-3.0-tiny."),
    ] = None,
    layers: Annotated[int, typer.Option(min=2, max=24, help="Of the random tiny's 24.")] = 8,
    width: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(WIDTHS)}.")] = None,
    context: Annotated[int, typer.Option(min=0, max=65536, help="Tokens that come before.")] = 0,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print tokens a second for prefill and decode, as medians of alternating rounds."""
    check_widths(width, WIDTHS)
    quantiser = find_quantiser(llama_bench)
    if model:
        checkpoint, folder = fetch_checkpoint(model, folder)
    else:
        folder = folder / f"tiny-{layers}"
        checkpoint = random_tiny(folder, layers)
    files = {name: gguf_file(checkpoint, folder, name, quantiser) for name in width or WIDTHS}
    print(f"{THREADS} threads, {choose_instruction_set()}")
    for name, gguf in files.items():
        quantize, length = None if name == "bfloat16" else name, context + 2 * PROMPT
        options: Any = {"max_model_len": max(length, 8192), "prefix_caching": context > 0}
        llm = LLM(checkpoint, "cpu", quantize=quantize, **options)
        prefix = draw(llm, context)
        time_ours(llm, prefix)  # compiles, and leaves the prefix in the cache
        rates = defaultdict(list)
        for _ in range(rounds):
            theirs = time_theirs(llama_bench, gguf, context)
            for key, rate in (theirs | time_ours(llm, prefix)).items():
                rates[key].append(rate)
            rates["bandwidth"].append(read_bandwidth())
            rates["reading"].append(rates["decode"][-1] * bytes_for_a_token(llm))
        report(name, rates)
        del llm


def random_tiny(folder: Path, layers: int) -> Path:
    """Returns a checkpoint of some of tiny's layers, with its vocabulary cut by the same share."""
    checkpoint = folder / "checkpoint"
    if checkpoint.exists():
        return checkpoint
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < (needed := layers * 2.2e9):
        raise LingError(
            f"{folder} has {free / 1e9:.0f} GB free, of {needed / 1e9:.0f}. Choose another."
        )
    config = find_config("tiny").raw
    vocabulary = -(-config["vocab_size"] * layers // (24 * 256)) * 256
    cut = {"num_hidden_layers": layers, "vocab_size": vocabulary, "eos_token_id": None}
    write_random_checkpoint(config | cut, checkpoint)
    return checkpoint


def read_bandwidth() -> float:
    """Returns bytes a second, as the best of several passes over 1 GiB."""
    parts, seconds = np.array_split(np.ones(2**28, np.uint32), THREADS), []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return 2**30 / min(seconds)


def bytes_for_a_token(llm: LLM) -> float:
    """Returns the bytes of the weights that decoding one token reads."""
    config = llm._model.config

    def share_read(parameter: Parameter) -> float:
        if parameter.is_stack and isinstance(config, LingConfig):
            return config.num_experts_per_tok / config.num_experts
        is_looked_up = parameter.path[0] == "embed_tokens" and not config.tie_word_embeddings
        return 0 if is_looked_up else 1

    return sum(rank_bytes(x.value) * share_read(x) for x in parameters(llm._model))


def draw(llm: LLM, tokens: int) -> list[int]:
    return RANDOM.integers(llm._model.config.vocab_size, size=tokens).tolist()


def time_ours(llm: LLM, prefix: list[int]) -> dict[str, float]:
    """Returns tokens a second. Every prompt is new, but for `prefix`."""

    def decode(sequences: int) -> float:
        prompts = [prefix + draw(llm, 1) for _ in range(sequences)]
        params = SamplingParams(temperature=0, max_tokens=1 + REPLY, ignore_eos=True)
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
