"""Checks a checkpoint's tensors against a model, then loads them one by one."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor, Tensors
from ling_jax.errors import LingError
from ling_jax.kernels.library import suits_panels
from ling_jax.kernels.weight import Weight, interleave, storage_dtype, values_in_element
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
    """Gives each parameter the format, the types and the sharding that it will have in memory.

    Without `tensors`, that is if they are stored in bfloat16.
    """
    for parameter in parameters(model):
        placement = named_sharding(model.ops.mesh, parameter.axes)
        shaped = partial(jax.ShapeDtypeStruct, sharding=placement)
        shape, share = parameter.shape, placement.shard_shape(parameter.shape)
        dtype, is_indexed = _memory_dtype(model, parameter, tensors), _is_indexed(parameter)
        parameter.fill(shaped(shape, storage_dtype(dtype) if is_indexed else dtype))
        if not _is_multiplied(parameter):
            continue
        weight = parameter.variable.get_value()
        packed = tensors and common_packing(parameter, tensors)
        if packed and share[-1] % values_in_element(packed.format) == 0:
            weight = _describe_packed(weight, packed, share, shaped)
        if model.ops.backend == "cpu" and suits_panels(share, weight.format, weight.block):
            data = shaped(weight.data.shape, storage_dtype(weight.data.dtype))
            weight = replace(weight, data=data, in_panels=True)
        parameter.fill(weight)


def _is_indexed(parameter: Parameter) -> bool:
    return isinstance(parameter.variable, IndexedMatrix)


def _is_multiplied(parameter: Parameter) -> bool:
    """Whether only the matmuls read it, a whole matrix at a time. Nothing else stays packed."""
    is_stack = len(parameter.shape) == 3
    return isinstance(parameter.variable, Matrix) and (is_stack or not _is_indexed(parameter))


def common_packing(parameter: Parameter, tensors: Tensors) -> PackedTensor | None:
    """One of its tensors, if all are quantised alike. A stack that is mixed has to be widened."""
    stored = stored_tensors(parameter, tensors)
    packed = [x for x in stored if isinstance(x, PackedTensor)]
    is_alike = len({(x.format, x.block, x.scale_dtype) for x in packed}) == 1
    return packed[0] if is_alike and len(packed) == len(stored) else None


def _describe_packed(
    weight: Weight, packed: PackedTensor, share: tuple[int, ...], shaped: Callable[..., Any]
) -> Weight:
    """Where ranks cut through blocks, each piece gets a copy of its block's scale."""
    *stack, outputs, inputs = weight.shape
    rows, columns = (
        side if own == size else math.gcd(side, own)
        for side, own, size in zip(packed.block, share[-2:], (outputs, inputs), strict=True)
    )
    data = shaped((*stack, outputs, inputs // values_in_element(packed.format)), np.uint8)
    grid = *stack, -(-outputs // rows), -(-inputs // columns)
    scales = shaped(grid, storage_dtype(packed.scale_dtype))
    return Weight(data, scales, packed.format, weight.axes, (rows, columns))


def load_weights(model: Ling, tensors: Tensors, advance: Callable[[Parameter], None]) -> None:
    """Fills in a model whose weights are described. `advance` is told of each parameter."""
    for parameter in parameters(model):
        described, stored = parameter.variable.get_value(), stored_tensors(parameter, tensors)
        parameter.fill(_on_devices(described, parameter.shape, partial(_read, described, stored)))
        advance(parameter)


def read_parameter(parameter: Parameter, tensors: Tensors, dtype: np.dtype) -> jax.Array:
    """As plain values of `dtype`, whatever it would be in a model."""
    plain = jax.ShapeDtypeStruct(parameter.shape, dtype, sharding=parameter.array.sharding)
    read = partial(_read, plain, stored_tensors(parameter, tensors))
    return _on_devices(plain, parameter.shape, read)


def _on_devices(
    described: Any, shape: tuple[int, ...], read: Callable[[Index], list[np.ndarray]]
) -> Any:
    """Reads the slices of this process's devices and no more, and a shared slice once."""
    leaves, structure = jax.tree.flatten(described)
    placement, slices, shards = leaves[0].sharding, dict[str, list[np.ndarray]](), []
    for device, index in placement.addressable_devices_indices_map(shape).items():
        if (key := repr(index)) not in slices:
            slices[key] = read(index)
        shards.append(jax.device_put(slices[key], device, may_alias=True))
    arrays = (
        jax.make_array_from_single_device_arrays(leaf.shape, placement, list(own))
        for leaf, own in zip(leaves, zip(*shards, strict=True), strict=True)
    )
    return jax.tree.unflatten(structure, arrays)


def _read(described: Any, stored: list[StoredTensor], index: Index) -> list[np.ndarray]:
    """One device's slice of each of its arrays."""
    weight = described if isinstance(described, Weight) else Weight(described)
    arrays = [
        _aligned_empty(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(weight)
    ]
    is_whole = len(stored[0].shape) == len(index)
    pieces: Any = (
        [(stored[0], *arrays)] if is_whole else zip(stored[index[0]], *arrays, strict=True)
    )
    for tensor, data, *scales in pieces:
        part = index[-len(tensor.shape) :]
        if scales:
            data[...], values = tensor.read_packed(part, weight.block)
            scales[0][...] = values.view(scales[0].dtype)
        else:
            tensor.read_into(data.view(DTYPES["BF16"]) if data.dtype == np.uint16 else data, part)
        if weight.in_panels:
            interleave(data, scales[0] if scales else None, weight.block)
    return arrays


def stored_dtype(parameter: Parameter, tensors: Tensors) -> np.dtype:
    """The type that holds its stored values exactly."""
    names = {tensor.dtype for tensor in stored_tensors(parameter, tensors)}
    return DTYPES[names.pop() if len(names) == 1 else "F64" if "F64" in names else "F32"]


def _pieces(parameter: Parameter, tensors: Tensors) -> dict[str, tuple[int, ...]]:
    """Names and shapes. Orbax keeps a stack of experts whole, and the published files do not."""
    if parameter.name in tensors:
        return {parameter.name: parameter.shape}
    return dict.fromkeys(parameter.tensor_names, parameter.tensor_shape)


def stored_tensors(parameter: Parameter, tensors: Tensors) -> list[StoredTensor]:
    return [tensors[_stored_name(tensors, name)] for name in _pieces(parameter, tensors)]


def _stored_name(tensors: Tensors, name: str) -> str:
    if name in tensors:
        return name
    # transformers saves KDA's output projection under MLA's name for it.
    renamed = name.replace("attention.o_proj", "attention.dense")
    return renamed.replace("attention.indexer", "self_attn.indexer")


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
