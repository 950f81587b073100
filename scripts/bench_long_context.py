"""Really prefills a long prompt on the cpu backend, and decodes: its time and its peak memory.

python scripts/bench_long_context.py --tokens 262144 --chunk 2048 --chunk 1000
python scripts/bench_long_context.py --tokens 1048576 --cut

The model is the tests' flash-shaped checkpoint in float32, stretched with YaRN. Each run is a
process of its own. Run nothing else meanwhile.
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ling_jax import LLM, LingError, Output, SamplingParams
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.cli.app import run_command
from ling_jax.files import read_json_object

MODEL = Path(__file__).parent.parent / "tests" / "data" / "flash-shaped"
CUT = {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
REPLY, LIMIT = 16, 2e-4


def bench(
    tokens: Annotated[
        int, typer.Option(min=100, max=2**22, help="In the longest prompt.")
    ] = 262144,
    chunk: Annotated[list[int] | None, typer.Option(help="Repeatable; else 2048.")] = None,
    cut: Annotated[bool, typer.Option(help="Two heads and one MLA layer, at random.")] = False,
) -> None:
    """Runs a hundredth, a tenth and the whole; and each again on the model's KDA layers alone."""
    first, *others = chunk or [2048]
    config = read_json_object(MODEL / "config.json") | (CUT if cut else {})
    kda_layers = config["num_hidden_layers"] // 6 * 5
    kda: dict[str, Any] = {"num_hidden_layers": kda_layers}
    kda["layer_types"] = ["linear_attention"] * kda_layers
    scaling = {
        "rope_type": "yarn",
        "factor": max(1, (tokens + REPLY + 1) / config["max_position_embeddings"]),
    }
    with tempfile.TemporaryDirectory() as scratch:
        whole, recurrent = Path(scratch, "whole") if cut else MODEL, Path(scratch, "kda")
        for folder, changes in [(recurrent, kda)] + [(whole, {})] * cut:
            write_random_checkpoint(config | changes | {"num_nextn_predict_layers": 0}, folder)
        print("layers     tokens  chunk  prefill s  us a token  decode tokens/s  peak MiB")
        for name, folder in (("KDA", recurrent), ("all", whole)):
            for length in (tokens // 100, tokens // 10, tokens):
                expected = measure(name, folder, length, first, scaling)
        for size in others:
            compare(measure("all", whole, tokens, size, scaling), expected)


def measure(name: str, folder: Path, tokens: int, chunk: int, scaling: dict[str, Any]) -> Output:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        output, peak = process.submit(run, folder, tokens, chunk, scaling).result()
    if output.error or not (seconds := output.first_token_seconds):
        raise LingError(f"The run of {tokens:,} tokens failed. {output.error}")
    times = f"{seconds:11.2f}{seconds / tokens * 1e6:12.0f}{output.tokens_per_second:17.1f}"
    print(f"{name:6}{tokens:11,}{chunk:7}{times}{peak / 2**20:10.0f}", flush=True)
    return output


def run(folder: Path, tokens: int, chunk: int, scaling: dict[str, Any]) -> tuple[Output, int]:
    sizes: Any = {"max_model_len": tokens + REPLY, "max_num_seqs": 1, "prefill_chunk": chunk}
    llm = LLM(folder, "cpu", "float32", rope_scaling=scaling, **sizes)
    prompt, [stop] = (
        np.random.default_rng(0).integers(256, size=tokens),
        llm._model.config.eos_token_ids,
    )
    params = SamplingParams(temperature=0, max_tokens=REPLY, logprobs=0, logit_bias={stop: -100})
    [output] = llm.generate([prompt], params)
    unit = 1 if sys.platform == "darwin" else 1024
    return output, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def compare(found: Output, expected: Output) -> None:
    if found.token_ids != expected.token_ids:
        raise LingError("The two chunk sizes gave different tokens.")
    pairs = zip(found.logprobs or (), expected.logprobs or (), strict=True)
    error = max(abs(a.logprob - b.logprob) for a, b in pairs)
    print(f"The same {REPLY} tokens, with log-probabilities within {error:.1e}.")
    if not error < LIMIT:
        raise LingError(f"That is over the limit of {LIMIT:g}.")


if __name__ == "__main__":
    run_command(bench)
