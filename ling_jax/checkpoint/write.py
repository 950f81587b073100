"""Writes a checkpoint folder in the published layout."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ling_jax.checkpoint.names import Parameter, parameters, part_name
from ling_jax.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.files import write_json
from ling_jax.models.causal_lm import CausalLM

Parts = Mapping[str, np.ndarray]  # a parameter's arrays, by name suffix


def as_published(parameter: Parameter, values: np.ndarray) -> Parts:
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
        try:
            save_file(pending, path, metadata={"format": "pt"})
        except SafetensorError as error:  # the library's wrapper of a failed write
            raise OSError(str(error)) from None
        path.chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        shards.append((path, list(pending)))
        pending.clear()

    for parameter in parameters(model):
        if sum(tensor.nbytes for tensor in pending.values()) >= shard_bytes:
            flush()
        for suffix, part in values(parameter).items():
            tensors = part if parameter.is_stack else [part]
            names = [part_name(name, suffix) for name in parameter.tensor_names]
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
