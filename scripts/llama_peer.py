"""Runs llama.cpp's programs, which the cpu backend's speed and perplexity are compared with."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from write_gguf import write_gguf

from ling_jax import LingError
from ling_jax.checkpoint.location import locate

# llama.cpp's type for each of our widths.
PEERS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
THREADS = len(os.sched_getaffinity(0))


def check_widths(given: list[str] | None, known: tuple[str, ...]) -> None:
    """Refuses a width that a script does not measure."""
    if unknown := set(given or ()) - set(known):
        raise LingError(f"There is no width {min(unknown)!r}. Choose from {', '.join(known)}.")


def find_quantiser(program: Path) -> Path:
    """Returns the llama-quantize beside one of llama.cpp's programs, if all needs are met."""
    quantiser = program.with_name("llama-quantize")
    if missing := [x for x in (program, quantiser) if not x.is_file()]:
        raise LingError(f"There is no {missing[0]}. Build it from llama.cpp's source.")
    if not find_spec("gguf"):
        raise LingError("Writing GGUF needs another package. Run: pip install gguf")
    return quantiser


def fetch_checkpoint(model: str, folder: Path) -> tuple[Path, Path]:
    """Returns a model's checkpoint, and the place under `folder` for its GGUF files."""
    location = locate(model)
    location.fetch_weights()
    return location.folder, folder / Path(model).resolve().name


def gguf_file(
    checkpoint: Path, folder: Path, width: str, quantiser: Path, with_tokenizer: bool = False
) -> Path:
    """Returns the checkpoint as a GGUF file in `folder`, which is written if it is not there."""
    plain = folder / "BF16.gguf"
    if not plain.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_gguf(checkpoint, plain, with_tokenizer)
    path = folder / f"{PEERS[width]}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        run(quantiser, "--max-buffer-size", 512, plain, unfinished, PEERS[width])
        unfinished.rename(path)
    return path


def run(program: Path, *arguments: object) -> str:
    """Returns a program's standard output."""
    command = [str(x) for x in (program.resolve(), *arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise LingError(
            f"{program} failed. Check that it knows the model's architecture.\n"
            f"{result.stderr[-500:]}"
        )
    return result.stdout
