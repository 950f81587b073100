"""Reads a parameter that is only a view of a stored tensor: some of its rows, or a reshape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ling_jax.checkpoint.names import FusedRows, parameters
from ling_jax.checkpoint.packed import PackedTensor
from ling_jax.checkpoint.stored import FLOATS, DerivedTensor, Index, StoredTensor, Tensors
from ling_jax.checkpoint.w8a8 import W8A8Tensor
from ling_jax.models.causal_lm import CausalLM

Item = TypeVar("Item")


def take_rows(fused: StoredTensor, rows: FusedRows, axis: int = 0) -> StoredTensor:
    """Returns some rows of a tensor, without reading any. A quantised one stays quantised.

    Where the rows cut through blocks, each piece gets a copy of its block's scale.

    Args:
        axis: That of the rows, which is 1 in a stack of experts.
    """
    if isinstance(fused, W8A8Tensor):
        weights = _packed_rows(fused.weights, rows)
        return replace(fused, shape=weights.shape, weights=weights)
    if isinstance(fused, PackedTensor):
        return _packed_rows(fused, rows)
    return take_values(fused, rows, axis)


def take_values(fused: StoredTensor, rows: FusedRows, axis: int) -> StoredTensor:
    """Returns some rows of a tensor as floats. A quantised one is dequantised as it is read."""
    shape = _replaced(fused.shape, axis, rows.count * rows.groups)
    return _FloatRows(fused.name, fused.path, fused.dtype, shape, fused, rows, axis)


def _packed_rows(fused: PackedTensor, rows: FusedRows) -> PackedTensor:
    height, width = fused.block
    edges = (rows.first,) if rows.groups == 1 else (rows.first, rows.count, rows.stride)
    block = math.gcd(height, *edges), width
    shape = _replaced(fused.shape, len(fused.shape) - 2, rows.count * rows.groups)
    described = fused.name, fused.path, fused.dtype, shape
    return _PackedRows(*described, fused.storage, block, fused.scale_dtype, fused, rows)


def _replaced(items: tuple[Item, ...], axis: int, item: Item) -> tuple[Item, ...]:
    return *items[:axis], item, *items[axis + 1 :]


def _runs(rows: FusedRows, wanted: slice) -> Iterator[tuple[slice, slice]]:
    """Yields each unbroken run of the wanted rows: its place among them, and in the tensor."""
    start, stop, _ = wanted.indices(rows.count * rows.groups)
    row = start
    while row < stop:
        group, offset = divmod(row, rows.count)
        length = min(rows.count - offset, stop - row)
        stored = group * rows.stride + rows.first + offset
        yield slice(row - start, row - start + length), slice(stored, stored + length)
        row += length


@dataclass(frozen=True)
class _FloatRows(StoredTensor):
    """Some rows of a tensor of floats."""

    fused: StoredTensor
    rows: FusedRows
    axis: int

    def check_bytes(self) -> None:
        self.fused.check_bytes()

    def read_into(self, target: np.ndarray, index: Index) -> None:
        whole = (slice(None),) * len(index)
        for own, stored in _runs(self.rows, index[self.axis]):
            part = target[_replaced(whole, self.axis, own)]
            self.fused.read_into(part, _replaced(index, self.axis, stored))


@dataclass(frozen=True)
class _PackedRows(PackedTensor):
    """Some rows of a quantised matrix, or of each in a stack."""

    fused: PackedTensor
    rows: FusedRows

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        *stack, rows, columns = index
        runs = [(*stack, stored, columns) for _, stored in _runs(self.rows, rows)]
        data, scales = zip(*(self.fused.read_packed(run, self.block) for run in runs), strict=True)
        return np.concatenate(data, axis=-2), np.concatenate(scales, axis=-2)


def in_own_shapes(model: CausalLM, tensors: Tensors) -> dict[str, StoredTensor]:
    """Returns the tensors, with those that are published reshaped or padded as the model has them.

    One of any other shape is left as it is, for the check of shapes to accept or refuse.
    """
    found = dict(tensors)
    for parameter in parameters(model):
        tensor = tensors.get(parameter.name)
        if parameter.published_shape == parameter.shape or not tensor or tensor.dtype not in FLOATS:
            continue
        size = math.prod(parameter.shape)
        is_padded = len(tensor.shape) == len(parameter.published_shape) == len(parameter.shape) == 1
        if tensor.shape == parameter.published_shape or (is_padded and tensor.shape[0] > size):
            found[tensor.name] = _first_values(tensor, parameter.shape)
    return found


def _first_values(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    def read() -> np.ndarray:
        return tensor.read_flat()[: math.prod(shape)]

    return DerivedTensor(tensor.name, tensor.path, tensor.dtype, shape, read)
