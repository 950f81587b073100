"""Measures a model's perplexity at each width, and llama.cpp's on the same tokens.

python scripts/perplexity.py --llama-perplexity build/bin/llama-perplexity

The comparison needs `pip install gguf`, and llama-quantize beside llama-perplexity.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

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

from ling_jax import LLM, LingError
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.cli.app import run_command

ALICE = Path(__file__).parent.parent / "tests" / "data" / "texts" / "alice.txt"
WIDTHS = (*PEERS, "w8a8")  # llama.cpp has nothing like the last
WINDOW = 512
# As in llama.cpp, only a window's second half is scored, so that every prediction has context.
SCORED = slice(WINDOW // 2, WINDOW - 1)
LOGIT_RANGE = 16  # llama.cpp's file keeps the logits that are within this of the largest


class Score(NamedTuple):
    perplexity: float
    divergence: float  # the mean Kullback-Leibler divergence from our float32, in nats


def measure(
    model: Annotated[
        str, typer.Option(help="A checkpoint's folder or a hub id.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="In UTF-8.")] = ALICE,
    windows: Annotated[int, typer.Option(min=1, help=f"The most, of {WINDOW} tokens each.")] = 16,
    width: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(WIDTHS)}.")] = None,
    backend: str = "cpu",
    llama_perplexity: Annotated[Path | None, typer.Option(help="llama.cpp's program.")] = None,
) -> None:
    """Print the perplexity at each width, and the KL divergence from float32."""
    check_widths(width, WIDTHS)
    quantiser = find_quantiser(llama_perplexity) if llama_perplexity else None
    with TemporaryDirectory() as scratch:
        checkpoint, folder = fetch_checkpoint(model, Path(scratch))
        tokens = read_windows(checkpoint, text)[:windows]
        base = list(predict(checkpoint, backend, "float32", tokens))
        base_file = Path(scratch) / "float32.logits"
        if llama_perplexity:
            write_base(base_file, tokens, base)
        print(f"{len(tokens)} windows of {WINDOW} tokens: perplexity, and KL divergence")
        for name in width or WIDTHS:
            ours = iter(base) if name == "float32" else predict(checkpoint, backend, name, tokens)
            line = describe(name, score(tokens, ours, base))
            if llama_perplexity and quantiser and name in PEERS:
                gguf = gguf_file(checkpoint, folder, name, quantiser)
                theirs = score_theirs(llama_perplexity, gguf, base_file)
                line += f"    llama.cpp {describe(PEERS[name], theirs)}"
            print(line, flush=True)


def read_windows(checkpoint: Path, text: Path) -> np.ndarray:
    """Returns the text's token ids as [windows, WINDOW], without those left over."""
    if not (path := checkpoint / "tokenizer.json").is_file():
        raise LingError(f"{checkpoint} has no tokenizer.json. Choose a model that has one.")
    try:
        words = text.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise LingError(f"{text} is not UTF-8. Save it in that encoding.") from None
    ids = Tokenizer.from_file(path).encode(words)
    if len(ids) < WINDOW:
        raise LingError(f"{text} has {len(ids)} tokens. Give a text of at least {WINDOW}.")
    return np.array(ids[: len(ids) // WINDOW * WINDOW], np.int32).reshape(-1, WINDOW)


def predict(checkpoint: Path, backend: str, width: str, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each window's log-probabilities [scored, vocab]."""
    dtype = "float32" if width == "float32" else "bfloat16"
    quantize = None if width == dtype else width
    llm = LLM(checkpoint, backend, dtype, quantize=quantize, max_model_len=WINDOW, max_num_seqs=1)
    for window in tokens:
        yield np.asarray(jax.nn.log_softmax(llm.logits(window)[SCORED]))


def score(tokens: np.ndarray, predictions: Iterator[np.ndarray], base: list[np.ndarray]) -> Score:
    losses, divergences = [], []
    for window, predicted, expected in zip(tokens, predictions, base, strict=True):
        following = window[1:][SCORED]
        losses.append(-predicted[np.arange(len(following)), following])
        divergences.append((np.exp(expected) * (expected - predicted)).sum(axis=1))
    return Score(float(np.exp(np.mean(losses))), float(np.mean(divergences)))


def write_base(path: Path, tokens: np.ndarray, base: list[np.ndarray]) -> None:
    """Writes the file from which `llama-perplexity --kl-divergence` takes its tokens and its base.

    A prediction is a float32 step and minimum, then an even count of 16-bit multiples of the step.
    """
    vocab = base[0].shape[1]
    step = LOGIT_RANGE / 65535
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("3i", WINDOW, vocab, len(tokens)) + tokens.tobytes())
        for prediction in (row for window in base for row in window):
            least = prediction.max() - LOGIT_RANGE
            multiples = np.rint(np.maximum(prediction - least, 0) / step).astype(np.uint16)
            file.write(struct.pack("2f", step, least) + np.pad(multiples, (0, vocab % 2)).tobytes())


def score_theirs(program: Path, gguf: Path, base_file: Path) -> Score:
    sizes = "-t", THREADS, "-c", WINDOW, "-b", WINDOW
    report = run(program, "-m", gguf, *sizes, "--kl-divergence", "--kl-divergence-base", base_file)
    figures = re.search(r"Mean PPL\(Q\) +: +(\S+).*Mean +KLD: +(\S+)", report, re.DOTALL)
    if not figures:
        raise LingError(f"{program} printed no perplexity. Try another build.\n{report[-500:]}")
    return Score(float(figures[1]), float(figures[2]))


def describe(width: str, result: Score) -> str:
    return f"{width:9}{result.perplexity:8.3f}{result.divergence:9.5f}"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    run_command(measure)
