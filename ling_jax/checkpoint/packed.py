"""Recognises quantised matrices by the scale tensors beside them, reads them and writes them."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ling_jax.checkpoint.formats import (
    INT8,
    PACKED_MXFP4,
    QUANTISATIONS,
    SCALED_FP8,
    Block,
    Quantisation,
)
from ling_jax.checkpoint.stored import DTYPES, FLOATS, DerivedTensor, Index, StoredTensor, Tensors
from ling_jax.errors import LingError
from ling_jax.kernels.library import GROUP
from ling_jax.kernels.weight import Format, Weight, values_in_element

_UNSUPPORTED = ("_zero_point", "_g_idx")


@dataclass(frozen=True)
class PackedTensor(StoredTensor):
    """A quantised matrix, or a stack of them. Its name and shape are those of its values."""

    storage: Quantisation
    block: Block
    scale_dtype: np.dtype  # in memory

    @property
    def format(self) -> Format:
        return self.storage.format

    @property
    def packing(self) -> Hashable:
        """What the matrices of a stack must share, for it to stay packed."""
        return self.storage, self.block, self.scale_dtype

    @abstractmethod
    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes and the scales of a slice that is aligned to whole blocks."""

    def read_packed(self, index: Index, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Returns any slice's bytes, and a scale for each `block`, which must divide its own."""
        starts, stops, _ = zip(*map(slice.indices, index, self.shape), strict=True)
        stack = [1] * (len(index) - 2)
        stored_sides = *stack, *self.block
        wanted_sides = *stack, *block

        # The slice is rounded out to whole blocks, read, and then trimmed along each axis.
        aligned = tuple(
            slice(start - start % side, min(stop + -stop % side, size))
            for start, stop, side, size in zip(starts, stops, stored_sides, self.shape, strict=True)
        )
        data, scales = self.read_blocks(aligned)
        for axis, side in enumerate(stored_sides):
            start = starts[axis] - aligned[axis].start
            stop = stops[axis] - aligned[axis].start
            per_byte = values_in_element(self.format) if axis == len(index) - 1 else 1
            trimmed = slice(start // per_byte, stop // per_byte)
            data = data[(*[slice(None)] * axis, trimmed)]
            if wanted_sides[axis] != side:
                scales = scales.take(np.arange(start, stop, wanted_sides[axis]) // side, axis)
        return data, scales

    def read_into(self, target: np.ndarray, index: Index) -> None:
        rows = (*index[:-1], slice(None))
        block = 1, self.block[1]
        data, scales = self.read_packed(rows, block)
        weight = Weight(jnp.asarray(data), jnp.asarray(scales), self.format, block=block)
        target[...] = np.asarray(weight.dequantised())[..., index[-1]]

    def published_suffixes(self) -> list[str]:
        """Returns what its tensors add to its name. INT4 also stores the shape."""
        suffixes = [self.storage.data_suffix, self.storage.scale_suffix]
        return [*suffixes, "_shape"] if self.format == "int4" else suffixes

    def published_parts(self) -> dict[str, np.ndarray]:
        """Returns its published arrays, by name suffix. A stack's have a leading expert axis."""
        data, scales = self.read_blocks(tuple(slice(0, size) for size in self.shape))
        dtype = DTYPES[self.storage.data_dtypes[0]]
        parts = {
            self.storage.data_suffix: np.ascontiguousarray(data).view(dtype),
            self.storage.scale_suffix: np.ascontiguousarray(scales),
        }
        if self.format == "int4":
            parts["_shape"] = np.tile(np.array(self.shape[-2:], np.int64), (*self.shape[:-2], 1))
        return parts


@dataclass(frozen=True)
class _Companions(PackedTensor):
    """A quantised matrix that is stored as a tensor of data and a tensor of scales."""

    data: StoredTensor
    scales: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        per_element = DTYPES[self.data.dtype].itemsize * values_in_element(self.format)
        data = self.data.read(_in_blocks(index, (1, per_element))).view(np.uint8)
        scales = self.scales.read(_in_blocks(index, self.block))
        if self.scales.dtype in FLOATS:
            return data, scales.astype(self.scale_dtype, copy=False)
        exponents = scales.view(np.uint8)
        if self.format == "mxfp4":
            return data, exponents
        return data, exponents.view(DTYPES["F8_E8M0"]).astype(np.float32)


@dataclass(frozen=True)
class CentredInt4(PackedTensor):
    """INT4 with zero points, read as the int8 that is left when they are subtracted."""

    nibbles: PackedTensor
    zero_points: StoredTensor  # [out, groups] in int8, or eight rows to an int32

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        data, scales = self.nibbles.read_blocks(index)
        values = np.stack([data & 15, data >> 4], -1).reshape(len(data), -1).astype(np.int8) - 8
        zeros = self._read_zero_points()[_in_blocks(index, self.block)]
        values -= zeros.repeat(self.block[1], axis=1)[:, : values.shape[1]]
        return values.view(np.uint8), scales

    def _read_zero_points(self) -> np.ndarray:
        stored = self.zero_points.read_flat().reshape(self.zero_points.shape)
        if stored.dtype == np.int8:
            return stored
        nibbles = stored[:, None] >> np.arange(0, 32, 4)[:, None] & 15
        return nibbles.reshape(-1, stored.shape[1]).astype(np.int8) - 8


def _centred(nibbles: PackedTensor, zero_points: StoredTensor) -> CentredInt4:
    rows, inputs = nibbles.shape[-2:]
    groups = math.ceil(inputs / nibbles.block[1])
    forms = {"I32": (math.ceil(rows / 8), groups), "I8": (rows, groups)}
    if len(nibbles.shape) != 2 or forms.get(zero_points.dtype) != zero_points.shape:
        raise LingError(
            f"{zero_points.where} is {zero_points.dtype}{list(zero_points.shape)}, but the zero "
            f"points of this int4 matrix would be I32{list(forms['I32'])}. Download it again."
        )
    described = nibbles.name, nibbles.path, nibbles.dtype, nibbles.shape
    return CentredInt4(*described, INT8, nibbles.block, nibbles.scale_dtype, nibbles, zero_points)


def _in_blocks(index: Index, block: Block) -> Index:
    """Converts an index over values to the index over the blocks that contain them."""
    pairs = zip(index[-2:], block, strict=True)
    return *index[:-2], *(slice(x.start // side, -(-x.stop // side)) for x, side in pairs)


def fold_companions(tensors: Tensors, fp8_block: Block) -> dict[str, StoredTensor]:
    """Returns the tensors, with each quantised matrix's data and scales as one `PackedTensor`."""
    folded = dict(tensors)
    for name, storage, data, scales in _find_companions(tensors):
        # Some writers store the zero points of a symmetric 8-bit matrix.
        zeros = tensors.get(f"{name}_zero_point")
        is_8_bit = values_in_element(storage.format) == 1
        if zeros and (storage.format == "int4" or (is_8_bit and not zeros.read_flat().any())):
            del folded[zeros.name]
        for suffix in _UNSUPPORTED:
            if extra := folded.get(name + suffix):
                raise LingError(
                    f"{extra.where} belongs to a kind of {storage.format} that is not supported. "
                    "Use an official release of this model."
                )
        for part in (data, scales):
            part.check_bytes()
            del folded[part.name]
        folded.pop(f"{name}_shape", None)
        packed = _packed_tensor(name, storage, data, scales, fp8_block)
        folded[name] = _centred(packed, zeros) if zeros and storage.format == "int4" else packed
    return folded


def _packed_tensor(
    name: str, storage: Quantisation, data: StoredTensor, scales: StoredTensor, fp8_block: Block
) -> PackedTensor:
    """Returns the matrix that two tensors make up, or refuses scales of the wrong shape."""
    format = storage.format
    per_element = DTYPES[data.dtype].itemsize * values_in_element(format)
    inputs = data.shape[-1] * per_element
    shape = *data.shape[:-1], inputs
    if len(scales.shape) < 2:
        scales = _as_column(scales, data)
    if format != "fp8":
        block = 1, _group_size(inputs, scales.shape[-1], per_element)
    elif storage is SCALED_FP8 and scales.shape[-2:] == (shape[-2], 1):
        block = 1, inputs
    else:
        block = fp8_block
    blocks = (-(-size // side) for size, side in zip(shape[-2:], block, strict=True))
    wanted = *shape[:-2], *blocks
    if scales.shape != wanted:
        raise LingError(
            f"{scales.where} has shape {list(scales.shape)}, but {format} in blocks of "
            f"{list(block)} needs {list(wanted)}. Check that the config is theirs."
        )
    if format == "mxfp4":
        scale_dtype = DTYPES["U8"]
    elif format != "fp8" and scales.dtype == "BF16":
        scale_dtype = DTYPES["BF16"]
    else:
        scale_dtype = DTYPES["F32"]
    return _Companions(name, data.path, "F32", shape, storage, block, scale_dtype, data, scales)


def _as_column(scales: StoredTensor, data: StoredTensor) -> StoredTensor:
    """Returns a scale for each row, or one for the whole matrix, as [out, 1]."""
    if len(data.shape) != 2 or math.prod(scales.shape) not in (1, data.shape[0]):
        raise LingError(
            f"{scales.where} has shape {list(scales.shape)}, which is neither one scale nor one "
            f"for each row of {list(data.shape)}. Download the checkpoint again."
        )
    shape = data.shape[0], 1
    return DerivedTensor(scales.name, scales.path, scales.dtype, shape, scales.read_flat)


def _group_size(inputs: int, scale_columns: int, per_element: int) -> int:
    """Returns how many inputs share a scale: `GROUP`, unless the scales imply another number."""
    if scale_columns in (0, -(-inputs // GROUP)) or inputs % (scale_columns * per_element):
        return GROUP
    return inputs // scale_columns


def _find_companions(
    tensors: Tensors,
) -> Iterator[tuple[str, Quantisation, StoredTensor, StoredTensor]]:
    """Yields the name, the format, the data and the scales of each quantised matrix."""
    for scales in tensors.values():
        name, found, _ = scales.name.rpartition("_scale")
        if not (found and scales.name.endswith(("_scale", "_scale_inv"))):
            continue
        data = tensors.get(f"{name}_packed") or tensors.get(name)
        if data is None:
            continue
        known = *QUANTISATIONS.values(), SCALED_FP8, PACKED_MXFP4
        formats = [x for x in known if _holds(x, name, data, scales)]
        if not formats or len(data.shape) < 2:
            raise LingError(
                f"{data.where} is {data.dtype}{list(data.shape)}, with scales of "
                f"{scales.dtype}{list(scales.shape)}. That is not block FP8, INT8, INT4 or MXFP4 "
                "as they are published. Use an official release, or unquantised weights."
            )
        yield name, formats[0], data, scales


def _holds(storage: Quantisation, name: str, data: StoredTensor, scales: StoredTensor) -> bool:
    """Returns whether two tensors hold the matrix called `name` in this format."""
    return (
        data.name == name + storage.data_suffix
        and data.dtype in storage.data_dtypes
        and scales.name == name + storage.scale_suffix
        and scales.dtype in storage.scale_dtypes
    )


def packed_size(shape: tuple[int, ...], tensor: PackedTensor) -> int:
    """Returns the bytes of a matrix or a stack of `shape`, if it is packed as `tensor` is."""
    scales = math.prod(shape) // math.prod(tensor.block) * tensor.scale_dtype.itemsize
    return math.prod(shape) // values_in_element(tensor.format) + scales
