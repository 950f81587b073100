"""Writes a checkpoint folder in the published layout."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.shards import DTYPES, INDEX_FILE, SINGLE_FILE
from ling_jax.errors import LingError
from ling_jax.model import Ling


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that appears at `path` whole or not at all, and replaces nothing."""
    if path.exists():
        raise LingError(f"{path} already exists. Remove it, or choose another folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        staged = Path(scratch) / path.name
        staged.mkdir()
        yield staged
        staged.rename(path)


def write_weights(
    model: Ling,
    folder: Path,
    values: Callable[[Parameter], np.ndarray] = lambda parameter: np.asarray(parameter.array),
    shard_bytes: int = 2**32,
) -> None:
    """Writes each parameter's `values`, holding about one shard in memory at a time."""
    shards: list[tuple[Path, list[str]]] = []
    pending: dict[str, np.ndarray] = {}

    def flush() -> None:
        shards.append((folder / f"{len(shards)}.part", list(pending)))
        save_file(pending, shards[-1][0], metadata={"format": "pt"})
        shards[-1][0].chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        pending.clear()

    for parameter in parameters(model):
        if sum(tensor.nbytes for tensor in pending.values()) >= shard_bytes:
            flush()
        data = np.ascontiguousarray(values(parameter), DTYPES[parameter.published_dtype])
        tensors = data.reshape(-1, *parameter.tensor_shape)
        pending.update(zip(parameter.tensor_names, tensors, strict=True))
    flush()

    if len(shards) == 1:
        shards[0][0].rename(folder / SINGLE_FILE)
        return
    weight_map = {}
    for number, (path, names) in enumerate(shards, 1):
        final = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map.update(dict.fromkeys(names, final.name))
    write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})


def write_json(path: Path, value: Mapping[str, object]) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
