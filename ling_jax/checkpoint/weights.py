"""Checks a checkpoint's tensors against a model, then loads them one by one."""

import logging
import math
from collections.abc import Callable

import jax
import numpy as np

from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor, Tensors
from ling_jax.errors import LingError
from ling_jax.kernels.weight import storage_dtype
from ling_jax.model import Ling
from ling_jax.modules.basic import IndexedMatrix, Matrix
from sharding.axes import named_sharding

logger = logging.getLogger(__name__)
_ALIGNMENT = 64  # XLA's CPU client adopts a buffer so aligned without copying it


def check_tensors(model: Ling, tensors: Tensors, origin: str) -> None:
    """Refuses missing and misshapen tensors, and warns of unused ones."""
    expected = {name: x for p in parameters(model) for name, x in _pieces(p, tensors).items()}
    missing = [name for name in expected if _stored_name(tensors, name) not in tensors]
    if missing:
        raise LingError(
            f"{origin} lacks tensor {_some(missing)}. Finish downloading the checkpoint, and "
            "check that its config.json belongs to these weights."
        )
    unused = dict(tensors)
    for name, shape in expected.items():
        unused.pop(_stored_name(tensors, name)).check(shape)
    if unused:
        logger.warning("%s: the model does not use tensor %s.", origin, _some(list(unused)))


def describe_weights(model: Ling, tensors: Tensors | None = None) -> None:
    """Gives each parameter the type and the sharding that it will have in memory.

    Without `tensors`, that is if they are stored as published.
    """
    for parameter in parameters(model):
        dtype = _memory_dtype(model, parameter, tensors)
        if isinstance(parameter.variable, IndexedMatrix):
            dtype = storage_dtype(dtype)
        placement = named_sharding(model.ops.mesh, parameter.axes)
        parameter.fill(jax.ShapeDtypeStruct(parameter.array.shape, dtype, sharding=placement))


def load_weights(model: Ling, tensors: Tensors, advance: Callable[[Parameter], None]) -> None:
    """Fills in a model whose weights are described. `advance` is told of each parameter."""
    for parameter in parameters(model):
        dtype = _memory_dtype(model, parameter, tensors)
        parameter.fill(read_parameter(parameter, tensors, dtype, parameter.array.dtype))
        advance(parameter)


def read_parameter(
    parameter: Parameter, tensors: Tensors, dtype: np.dtype, held_as: np.dtype
) -> jax.Array:
    """Reads the slices of this process's devices and no more, and a shared slice once."""
    shape, placement = parameter.array.shape, parameter.array.sharding
    stored, slices, shards = _stored(parameter, tensors), dict[str, np.ndarray](), []
    for device, index in placement.addressable_devices_indices_map(shape).items():
        if (key := repr(index)) not in slices:
            slices[key] = _aligned_empty(placement.shard_shape(shape), dtype)
            _read_slice(stored, index, slices[key])
        shards.append(jax.device_put(slices[key].view(held_as), device, may_alias=True))
    return jax.make_array_from_single_device_arrays(shape, placement, shards)


def stored_dtype(parameter: Parameter, tensors: Tensors) -> np.dtype:
    """The type that holds its stored values exactly."""
    names = {tensor.dtype for tensor in _stored(parameter, tensors)}
    return DTYPES[names.pop() if len(names) == 1 else "F64" if "F64" in names else "F32"]


def _read_slice(stored: list[StoredTensor], index: Index, target: np.ndarray) -> None:
    if len(stored[0].shape) == target.ndim:
        return stored[0].read_into(target, index)
    for expert, landing in zip(stored[index[0]], target, strict=True):
        expert.read_into(landing, index[1:])


def _pieces(parameter: Parameter, tensors: Tensors) -> dict[str, tuple[int, ...]]:
    """Names and shapes. Orbax keeps a stack of experts whole, and the published files do not."""
    if parameter.name in tensors:
        return {parameter.name: parameter.array.shape}
    return dict.fromkeys(parameter.tensor_names, parameter.tensor_shape)


def _stored(parameter: Parameter, tensors: Tensors) -> list[StoredTensor]:
    return [tensors[_stored_name(tensors, name)] for name in _pieces(parameter, tensors)]


def _stored_name(tensors: Tensors, name: str) -> str:
    # transformers saves KDA's output projection under MLA's name for it.
    return name if name in tensors else name.replace("attention.o_proj", "attention.dense")


def _memory_dtype(model: Ling, parameter: Parameter, tensors: Tensors | None) -> np.dtype:
    """Matrices stay bfloat16 unless that would lose precision that the model computes with."""
    if not isinstance(parameter.variable, Matrix):
        return DTYPES["F32"]
    if tensors is None or model.ops.dtype == DTYPES["BF16"]:
        return DTYPES["BF16"]
    return DTYPES["BF16" if stored_dtype(parameter, tensors) == DTYPES["BF16"] else "F32"]


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
