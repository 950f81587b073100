"""Checks a checkpoint's tensors against a model, then loads them one by one."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from ling_jax.checkpoint.arena import Arena, aligned_empty
from ling_jax.checkpoint.formats import Block
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import FusedParameter, Parameter, parameters
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor, Tensors
from ling_jax.checkpoint.views import take_rows
from ling_jax.checkpoint.w8a8 import W8A8Tensor
from ling_jax.errors import LingError
from ling_jax.kernels.dense.api import wants_panels
from ling_jax.kernels.weight import (
    Format,
    InputQuantisation,
    Weight,
    interleave,
    storage_dtype,
    values_in_element,
)
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import TensorNames
from ling_jax.models.registry import family_of

logger = logging.getLogger(__name__)
Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
# Tables that are computed anew, the scales of activations and caches that stay floats here, and an
# indexer, without which attention is dense.
_HARMLESS = re.compile(
    r"(inv_freq|_cached|_extra_state|\.(input|output|prob|[qkv]|kv)_(scale|zero_point)(_ub)?)$"
    r"|\.indexer\."
)


def check_tensors(model: CausalLM, tensors: Tensors, origin: str) -> None:
    """Refuses missing and misshapen tensors, and unused ones that might change the results."""
    expected: dict[str, tuple[int, ...]] = {}
    for parameter in parameters(model):
        expected |= _pieces(parameter, tensors)
    missing = [name for name in expected if name not in tensors]
    if missing:
        raise LingError(
            f"{origin} lacks tensor {_some(missing)}. Finish downloading the checkpoint, and "
            "check that its config.json belongs to these weights."
        )
    unused = dict(tensors)
    for name, shape in expected.items():
        unused.pop(name).check(shape)
    naming = family_of(model.config).tensors
    layers = [naming.name(("layers", str(n)), model) + "." for n in range(len(model.layers))]
    in_layers = [name for name in unused if name.startswith(tuple(layers))]
    if unknown := [name for name in in_layers if not _HARMLESS.search(name)]:
        raise LingError(
            f"{origin} has tensor {_some(unknown)}, inside a layer that runs, and the model has "
            "no use for it. The logits would be wrong. Check that config.json belongs to these "
            "weights, or remove the tensor if it has no effect."
        )
    if unused:
        logger.warning("%s: the model does not use tensor %s.", origin, _some(list(unused)))


def describe_weights(
    model: CausalLM, tensors: Tensors | None = None, trainable: bool = False
) -> None:
    """Gives each parameter the format, the types and the sharding that it will have in memory.

    Without `tensors`, the checkpoint is taken to be in bfloat16. If `trainable`, float matrices
    are held in the model's own type, and not in the narrowest that is exact.
    """
    for parameter in parameters(model):
        shape = parameter.shape
        usage = parameter.usage
        placement = sharding_of(model, parameter)
        shaped = partial(jax.ShapeDtypeStruct, sharding=placement)
        if usage is None:
            parameter.fill(shaped(shape, np.float32))
            continue
        dtype = model.dtype if trainable else _matrix_dtype(model, parameter, tensors)
        is_held_as_bits = usage.indexed and not trainable
        parameter.fill(shaped(shape, storage_dtype(dtype) if is_held_as_bits else dtype))
        if not usage.multiplied:
            continue

        weight = parameter.value
        local_shape = placement.shard_shape(shape)
        packed = tensors and common_packing(parameter, tensors)
        if packed and local_shape[-1] % values_in_element(packed.format) == 0:
            weight = describe_packed(weight, packed.format, packed.block, packed.scale_dtype)
        if isinstance(packed, W8A8Tensor):
            weight = replace(weight, inputs=_describe_inputs(weight, packed))
        if wants_panels(weight, local_shape, model.backend):
            data = shaped(weight.data.shape, storage_dtype(weight.data.dtype))
            weight = replace(weight, data=data, in_panels=True)
        parameter.fill(weight)


def sharding_of(model: CausalLM, parameter: Parameter) -> NamedSharding:
    """Returns how a parameter should lie on the devices of its pipeline stage."""
    stage, *_ = model.stages_of(parameter.path)
    return model.partitioning.stages[stage].sharding(parameter.axes, parameter.shape)


def weight_bytes(model: CausalLM) -> list[int]:
    """Returns the bytes of described or loaded weights on each device of each pipeline stage."""
    totals = [0] * model.partitioning.layout.pp
    for parameter in parameters(model):
        for stage in model.stages_of(parameter.path):
            totals[stage] += rank_bytes(parameter.value)
    return totals


def common_packing(parameter: Parameter, tensors: Tensors) -> PackedTensor | None:
    """Returns one of its tensors, if all are quantised alike. A mixed stack is dequantised."""
    stored = stored_tensors(parameter, tensors)
    packed = [x for x in stored if isinstance(x, PackedTensor)]
    is_alike = len({x.packing for x in packed}) == 1
    return packed[0] if is_alike and len(packed) == len(stored) else None


def describe_packed(weight: Weight, format: Format, block: Block, scale_dtype: np.dtype) -> Weight:
    """Returns the shapes of a described weight's data and scales, once it is quantised.

    Where the ranks' slices cut through blocks, each piece gets a copy of its block's scale.
    """
    placement = weight.data.sharding
    shaped = partial(jax.ShapeDtypeStruct, sharding=placement)
    *stack, outputs, inputs = weight.shape
    local_shape = placement.shard_shape(weight.shape)
    rows, columns = (
        side if own == size else math.gcd(side, own)
        for side, own, size in zip(block, local_shape[-2:], (outputs, inputs), strict=True)
    )
    data = shaped((*stack, outputs, inputs // values_in_element(format)), np.uint8)
    grid = *stack, -(-outputs // rows), -(-inputs // columns)
    scales = shaped(grid, storage_dtype(scale_dtype))
    return Weight(data, scales, format, weight.axes, (rows, columns))


def _describe_inputs(weight: Weight, packed: W8A8Tensor) -> InputQuantisation:
    """Returns the shapes of the arrays with which a W8A8 weight quantises its inputs."""
    placement = weight.scales.sharding
    shaped = partial(jax.ShapeDtypeStruct, sharding=placement)
    *stack, outputs, blocks = grid = weight.scales.shape
    slices = *stack, outputs // placement.shard_shape(grid)[-2], blocks
    return InputQuantisation(
        None if packed.input_scale is None else shaped(slices, np.float32),
        None if packed.input_zero_point is None else shaped(slices, np.int32),
        None if packed.scheme.is_symmetric else shaped(grid, np.int32),
    )


def load_weights(model: CausalLM, tensors: Tensors, advance: Callable[[Parameter], None]) -> None:
    """Fills in a model whose weights are described. `advance` is told of each parameter."""
    arena = Arena()
    for parameter in parameters(model):
        described = parameter.value
        read = partial(_read, arena.empty, described, stored_tensors(parameter, tensors))
        parameter.fill(_on_devices(described, parameter.shape, read))
        advance(parameter)


def read_parameter(parameter: Parameter, tensors: Tensors, dtype: np.dtype) -> jax.Array:
    """Reads a parameter as plain values of `dtype`, however a model would hold it."""
    placement = parameter.array.sharding
    if isinstance(parameter, FusedParameter):  # no rank's rows are one slice of it
        placement = placement.update(spec=jax.P())
    plain = jax.ShapeDtypeStruct(parameter.shape, dtype, sharding=placement)
    read = partial(_read, aligned_empty, plain, stored_tensors(parameter, tensors))
    return _on_devices(plain, parameter.shape, read)


def _on_devices(
    described: Any, shape: tuple[int, ...], read: Callable[[Index], list[np.ndarray]]
) -> Any:
    """Reads the slices of this process's devices and no more, and a shared slice once."""
    leaves, structure = jax.tree.flatten(described)
    placement = leaves[0].sharding
    slices: dict[str, list[np.ndarray]] = {}
    shards = []
    for device, index in placement.addressable_devices_indices_map(shape).items():
        if (key := repr(index)) not in slices:
            slices[key] = read(index)
        shards.append(jax.device_put(slices[key], device, may_alias=True))
    arrays = (
        jax.make_array_from_single_device_arrays(
            leaf.shape, placement, [shard[number] for shard in shards], dtype=leaf.dtype
        )
        for number, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(structure, arrays)


def _read(
    allocate: Allocator,
    described: Weight | jax.ShapeDtypeStruct,
    stored: list[StoredTensor],
    index: Index,
) -> list[np.ndarray]:
    """Reads one device's slice of each of a parameter's arrays."""
    weight = described if isinstance(described, Weight) else Weight(described)
    held = jax.tree.map(lambda x: allocate(x.sharding.shard_shape(x.shape), x.dtype), weight)
    if len(stored[0].shape) == len(index):
        _fill(held, stored[0], index)
    else:
        for expert, tensor in enumerate(stored[index[0]]):
            _fill(held.pick(expert), tensor, index[1:])
    return jax.tree.leaves(held)


def _fill(weight: Weight, tensor: StoredTensor, index: Index) -> None:
    """Reads a slice of one tensor into a weight's arrays, which are NumPy's."""
    data = weight.data
    if isinstance(tensor, PackedTensor) and weight.scales is not None:
        data[...], scales = tensor.read_packed(index, weight.block)
        weight.scales[...] = scales.view(weight.scales.dtype)
        if isinstance(tensor, W8A8Tensor):
            tensor.fill_inputs(weight.inputs, index, data)
    else:
        is_held_as_bits = data.dtype == np.uint16
        tensor.read_into(data.view(DTYPES["BF16"]) if is_held_as_bits else data, index)
    if weight.in_panels:
        interleave(data, weight.scales, weight.block)


def stored_dtype(parameter: Parameter, tensors: Tensors) -> np.dtype:
    """Returns the type that holds a parameter's stored values exactly."""
    names = {tensor.dtype for tensor in stored_tensors(parameter, tensors)}
    if len(names) == 1:
        return DTYPES[names.pop()]
    return DTYPES["F64" if "F64" in names else "F32"]


def _pieces(parameter: Parameter, tensors: Tensors) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that makes up a parameter, by its name in the checkpoint.

    Orbax keeps a stack of experts whole, and the published files do not.
    """
    as_stored = partial(stored_name, parameter.naming, tensors)
    if rows := parameter.rows:
        return {as_stored(rows.tensor): (rows.stride * rows.groups, *parameter.shape[1:])}
    if (whole := as_stored(parameter.name)) in tensors:
        return {whole: parameter.shape}
    return dict.fromkeys(map(as_stored, parameter.tensor_names), parameter.tensor_shape)


def stored_name(naming: TensorNames, tensors: Tensors, name: str) -> str:
    """Returns a tensor's published name, unless this checkpoint has only its alternative."""
    if name in tensors:
        return name
    alternative = naming.alternative(name)
    return alternative if alternative in tensors else name


def stored_names(parameter: Parameter, tensors: Tensors) -> list[str]:
    """Returns the names of the tensors that make up a parameter. Some may be missing."""
    return list(_pieces(parameter, tensors))


def stored_tensors(parameter: Parameter, tensors: Tensors) -> list[StoredTensor]:
    """Returns the tensors that make up a parameter: one, part of one, or one for each expert."""
    stored = [tensors[name] for name in stored_names(parameter, tensors)]
    return [take_rows(stored[0], parameter.rows)] if parameter.rows else stored


def _matrix_dtype(model: CausalLM, parameter: Parameter, tensors: Tensors | None) -> np.dtype:
    """Returns bfloat16, unless that would lose precision that the model computes with."""
    if tensors is None or model.dtype == DTYPES["BF16"]:
        return DTYPES["BF16"]
    return DTYPES["BF16" if stored_dtype(parameter, tensors) == DTYPES["BF16"] else "F32"]


def _some(names: list[str]) -> str:
    """Lists the first few names, and counts the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
