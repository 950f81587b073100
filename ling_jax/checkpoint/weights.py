"""Checks a checkpoint's tensors against a model, then loads them one by one."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import numpy as np

import sharding
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.shards import DTYPES, StoredTensor
from ling_jax.errors import LingError
from ling_jax.kernels.weight import Weight, storage_dtype
from ling_jax.model import Ling
from ling_jax.modules.basic import IndexedMatrix, Matrix

logger = logging.getLogger(__name__)
Tensors = Mapping[str, StoredTensor]
_ALIGNMENT = 64  # XLA's CPU client adopts a buffer so aligned without copying it


def check_tensors(model: Ling, tensors: Tensors, origin: str) -> None:
    """Refuses missing and misshapen tensors, and warns of unused ones."""
    expected = {name: p.tensor_shape for p in parameters(model) for name in p.tensor_names}
    missing = [name for name in expected if _find(tensors, name) is None]
    if missing:
        raise LingError(
            f"{origin} lacks tensor {_some(missing)}. Finish downloading the checkpoint, and "
            "check that its config.json belongs to these weights."
        )
    unused = dict(tensors)
    for name, shape in expected.items():
        if tensor := _find(tensors, name):
            tensor.check(shape)
            del unused[tensor.name]
    if unused:
        logger.warning("%s: the model does not use tensor %s.", origin, _some(list(unused)))


def weight_bytes(model: Ling, tensors: Tensors | None = None) -> int:
    """The memory that the weights will take. Without `tensors`, if they are stored as published."""
    return sum(
        math.prod(p.array.shape) * _memory_dtype(model, p, tensors).itemsize
        for p in parameters(model)
    )


def load_weights(model: Ling, tensors: Tensors, advance: Callable[[int], None]) -> None:
    """Fills in the model's parameters. `advance` is told of the bytes loaded."""
    for parameter in parameters(model):
        array = _aligned_empty(parameter.array.shape, _memory_dtype(model, parameter, tensors))
        targets = array.reshape(-1, *parameter.tensor_shape)
        for name, target in zip(parameter.tensor_names, targets, strict=True):
            tensor = _find(tensors, name)
            assert tensor is not None
            tensor.read_into(target)
            advance(target.nbytes)
        held = array
        if isinstance(parameter.variable, IndexedMatrix):
            held = array.view(storage_dtype(array.dtype))
        placement = sharding.named_sharding(model.ops.mesh, parameter.axes)
        value = jax.device_put(held, placement, may_alias=True)
        if isinstance(shape := parameter.variable.get_value(), Weight):
            weight_format = "float32" if array.dtype == np.float32 else "bfloat16"
            value = replace(shape, data=value, format=weight_format)  # type: ignore[arg-type]
        parameter.variable.set_value(value)


def _find(tensors: Tensors, name: str) -> StoredTensor | None:
    # transformers saves KDA's output projection under MLA's name for it.
    return tensors.get(name) or tensors.get(name.replace("attention.o_proj", "attention.dense"))


def _memory_dtype(model: Ling, parameter: Parameter, tensors: Tensors | None) -> np.dtype:
    """Matrices stay bfloat16 unless that would lose precision that the model computes with."""
    if not isinstance(parameter.variable, Matrix):
        return DTYPES["F32"]
    if tensors is None or model.ops.dtype == DTYPES["BF16"]:
        return DTYPES["BF16"]
    stored = (_find(tensors, name) for name in parameter.tensor_names)
    return DTYPES["BF16" if all(tensor and tensor.dtype == "BF16" for tensor in stored) else "F32"]


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
