"""Writes a checkpoint folder in the published layout."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ling_jax.checkpoint.names import (
    FusedParameter,
    FusedRows,
    Parameter,
    part_name,
    stack_name,
    stored_parameters,
)
from ling_jax.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.files import write_json
from ling_jax.models.causal_lm import CausalLM

Parts = Mapping[str, np.ndarray]  # a parameter's arrays, by name suffix


def as_published(parameter: Parameter, values: np.ndarray) -> Parts:
    """Returns float values in the type in which releases store the parameter."""
    return {"": np.ascontiguousarray(values, DTYPES[parameter.published_dtype])}


def joining(values: Callable[[Parameter], Parts]) -> Callable[[Parameter], Parts]:
    """Extends a function that gives float values to fused parameters, by joining their parts."""

    def joined(parameter: Parameter) -> Parts:
        if not isinstance(parameter, FusedParameter):
            return values(parameter)
        arrays = [values(part)[""] for part in parameter.parts]
        is_alike = len({array.dtype for array in arrays}) == 1
        fused = np.empty(parameter.shape, arrays[0].dtype if is_alike else np.float32)
        for part, array in zip(parameter.parts, arrays, strict=True):
            own = cast(FusedRows, part.rows).of(fused)
            own[...] = array.reshape(own.shape)
        return {"": fused}

    return joined


def write_weights(
    model: CausalLM,
    folder: Path,
    values: Callable[[Parameter], Parts],
    shard_bytes: int = 2**32,
) -> None:
    """Writes each stored parameter's `values`, holding about one shard in memory at a time."""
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

    for parameter in stored_parameters(model):
        is_half_written = parameter.is_stack and stack_name(parameter) in pending
        if sum(tensor.nbytes for tensor in pending.values()) >= shard_bytes and not is_half_written:
            flush()
        _add_tensors(parameter, values(parameter), pending)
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


def _add_tensors(parameter: Parameter, parts: Parts, tensors: dict[str, np.ndarray]) -> None:
    """Adds a parameter's arrays to `tensors`, under their published names and shapes."""
    is_float = list(parts) == [""]
    if is_float and not parameter.is_stack:
        tensors[parameter.name] = _padded(parts[""], parameter.published_shape)
    elif is_float and parameter.naming.stacks_experts:
        name = stack_name(parameter)
        is_second_half = name in tensors  # the gate's rows come first, as its name does
        tensors[name] = np.hstack([tensors[name], parts[""]]) if is_second_half else parts[""]
    else:
        for suffix, part in parts.items():
            names = [part_name(name, suffix) for name in parameter.tensor_names]
            tensors.update(zip(names, part if parameter.is_stack else [part], strict=True))


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padding = math.prod(shape) - values.size
    return (np.pad(values.reshape(-1), (0, padding)) if padding else values).reshape(shape)
