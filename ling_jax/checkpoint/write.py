"""Writes a checkpoint folder in the published layout."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.errors import LingError
from ling_jax.models.causal_lm import CausalLM

Parts = Mapping[str, np.ndarray]  # a parameter's arrays, by name suffix


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears at `path` whole or not at all. It replaces nothing."""
    if os.path.lexists(path):
        raise LingError(f"{path} already exists. Remove it, or choose another folder.")
    try:
        with _scratch(path) as scratch:
            staged = scratch / path.name
            staged.mkdir()
            yield staged
            for file in filter(Path.is_file, staged.rglob("*")):
                with file.open("rb") as written:  # or a power cut could keep the name, not the data
                    os.fsync(written.fileno())
            staged.rename(path)
    except (OSError, SafetensorError) as error:
        raise LingError(f"Cannot write {path}: {error}. Check the disk and its room.") from None


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """Yields a locked folder beside `path`.

    Its name is fixed, so that the next attempt clears what a killed one left.
    """
    scratch = path.with_name(f".{path.name}.partial")
    scratch.mkdir(parents=True, exist_ok=True)
    with (scratch / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LingError(f"Another process is writing {path}. Wait for it to end.") from None
        shutil.rmtree(scratch / path.name, ignore_errors=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def as_published(parameter: Parameter, values: Any) -> Parts:
    """Returns float values in the type in which releases store the parameter."""
    return {"": np.ascontiguousarray(values, DTYPES[parameter.published_dtype])}


def write_weights(
    model: CausalLM,
    folder: Path,
    values: Callable[[Parameter], Parts],
    shard_bytes: int = 2**32,
) -> None:
    """Writes each parameter's `values`, holding about one shard in memory at a time."""
    shards: list[tuple[Path, list[str]]] = []
    pending: dict[str, np.ndarray] = {}

    def flush() -> None:
        path = folder / f"{len(shards)}.part"
        save_file(pending, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        shards.append((path, list(pending)))
        pending.clear()

    for parameter in parameters(model):
        if sum(tensor.nbytes for tensor in pending.values()) >= shard_bytes:
            flush()
        for suffix, part in values(parameter).items():
            tensors = part if parameter.is_stack else [part]
            names = [name + suffix for name in parameter.tensor_names]
            pending.update(zip(names, tensors, strict=True))
    flush()

    if len(shards) == 1:
        [(path, _)] = shards
        path.rename(folder / SINGLE_FILE)
        return
    weight_map = {}
    for number, (path, names) in enumerate(shards, 1):
        final = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map.update(dict.fromkeys(names, final.name))
    write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})


def write_json(path: Path, value: Mapping[str, object]) -> None:
    """Writes an object as indented UTF-8 JSON."""
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
