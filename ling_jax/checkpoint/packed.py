"""Quantised matrices: recognising them by their companion tensors, reading and publishing them."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ling_jax.checkpoint.stored import DTYPES, FLOATS, Index, StoredTensor, Tensors
from ling_jax.errors import LingError
from ling_jax.kernels.library import GROUP
from ling_jax.kernels.weight import Format, Weight, values_in_element

Block = tuple[int, int]

# A format's data and scales: what each adds to the matrix's name, and the types that it may have.
# The first of each is how it is published.
_LAYOUTS: tuple[tuple[Format, str, tuple[str, ...], str, tuple[str, ...]], ...] = (
    ("fp8", "", ("F8_E4M3",), "_scale_inv", ("F32", "BF16", "F16", "F8_E8M0", "U8")),
    ("mxfp4", "", ("U8", "I8"), "_scale_inv", ("U8", "F8_E8M0")),
    ("int8", "", ("I8",), "_scale", ("BF16", "F16", "F32")),
    ("int4", "_packed", ("I32",), "_scale", ("BF16", "F16", "F32")),
)
_UNSUPPORTED = ("_zero_point", "_g_idx")


@dataclass(frozen=True)
class PackedTensor(StoredTensor):
    """Its name and shape are those of the values that it stands for."""

    format: Format
    block: Block
    scale_dtype: np.dtype  # in memory

    @abstractmethod
    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        """The bytes and the scales of a part whose edges are those of blocks."""

    def read_packed(self, index: Index, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Any part, with a scale for each `block`, which must divide its own."""
        starts, stops, _ = zip(*map(slice.indices, index, self.shape), strict=True)
        sides, finer = ((*[1] * (len(index) - 2), *x) for x in (self.block, block))
        origins = [start - start % side for start, side in zip(starts, sides, strict=True)]
        ends = (min(x + -x % side, n) for x, side, n in zip(stops, sides, self.shape, strict=True))
        data, scales = self.read_blocks(tuple(map(slice, origins, ends)))
        for axis, origin in enumerate(origins):
            start, stop = starts[axis] - origin, stops[axis] - origin
            each = values_in_element(self.format) if axis == len(index) - 1 else 1
            data = data[(*[slice(None)] * axis, slice(start // each, stop // each))]
            if finer[axis] != sides[axis]:
                scales = scales.take(np.arange(start, stop, finer[axis]) // sides[axis], axis)
        return data, scales

    def read_into(self, target: np.ndarray, index: Index) -> None:
        rows = (*index[:-1], slice(None))
        block = 1, self.block[1]
        data, scales = self.read_packed(rows, block)
        weight = Weight(jnp.asarray(data), jnp.asarray(scales), self.format, block=block)
        target[...] = np.asarray(weight.dequantised())[..., index[-1]]

    def published_parts(self) -> dict[str, np.ndarray]:
        """By what each adds to the name. A stack's have a first dimension for its experts."""
        return publish(self.format, *self.read_blocks(tuple(slice(0, n) for n in self.shape)))


@dataclass(frozen=True)
class _Companions(PackedTensor):
    data: StoredTensor
    scales: StoredTensor

    def read_blocks(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        each = DTYPES[self.data.dtype].itemsize * values_in_element(self.format)
        data = self.data.read(_shrunk(index, (1, each))).view(np.uint8)
        scales = self.scales.read(_shrunk(index, self.block))
        if self.scales.dtype in FLOATS:
            return data, scales.astype(self.scale_dtype, copy=False)
        exponents = scales.view(np.uint8)
        if self.format == "mxfp4":
            return data, exponents
        return data, exponents.view(DTYPES["F8_E8M0"]).astype(np.float32)


def _shrunk(index: Index, block: Block) -> Index:
    pairs = zip(index[-2:], block, strict=True)
    return *index[:-2], *(slice(x.start // side, -(-x.stop // side)) for x, side in pairs)


def fold_companions(tensors: Tensors, fp8_block: Block) -> dict[str, StoredTensor]:
    """With each quantised matrix's tensors made into one, under the name of the plain one."""
    folded = dict(tensors)
    for name, format, data, scales in _find_companions(tensors):
        for suffix in _UNSUPPORTED:
            if extra := tensors.get(name + suffix):
                raise LingError(
                    f"{extra.where} belongs to a kind of {format} that is not supported. "
                    "Use an official release of this model."
                )
        for part in (data, scales):
            part.check_bytes()
            del folded[part.name]
        folded.pop(f"{name}_shape", None)
        each = DTYPES[data.dtype].itemsize * values_in_element(format)
        shape = *data.shape[:-1], data.shape[-1] * each
        block = fp8_block if format == "fp8" else (1, _group(shape[-1], scales.shape[-1], each))
        blocks = (-(-size // side) for size, side in zip(shape[-2:], block, strict=True))
        if scales.shape != (wanted := (*shape[:-2], *blocks)):
            raise LingError(
                f"{scales.where} has shape {list(scales.shape)}, but {format} in blocks of "
                f"{list(block)} needs {list(wanted)}. Check that the config is theirs."
            )
        is_narrow = format != "fp8" and scales.dtype == "BF16"
        held = "U8" if format == "mxfp4" else "BF16" if is_narrow else "F32"
        folded[name] = _Companions(
            name, data.path, "F32", shape, format, block, DTYPES[held], data, scales
        )
    return folded


def _group(inputs: int, columns: int, in_element: int) -> int:
    is_other = columns not in (0, -(-inputs // GROUP)) and inputs % (columns * in_element) == 0
    return inputs // columns if is_other else GROUP


def _find_companions(tensors: Tensors) -> Iterator[tuple[str, Format, StoredTensor, StoredTensor]]:
    for scales in tensors.values():
        name, found, _ = scales.name.rpartition("_scale")
        if not (found and scales.name.endswith(("_scale", "_scale_inv"))):
            continue
        data = tensors.get(f"{name}_packed") or tensors.get(name)
        if data is None:
            continue
        stored = data.name.removeprefix(name), data.dtype, scales.name.removeprefix(name)
        formats = [
            format
            for format, suffix, dtypes, scale_suffix, scale_dtypes in _LAYOUTS
            if stored in ((suffix, x, scale_suffix) for x in dtypes)
            and scales.dtype in scale_dtypes
        ]
        if not formats or min(len(data.shape), len(scales.shape)) < 2:
            raise LingError(
                f"{data.where} is {data.dtype}{list(data.shape)}, with scales of "
                f"{scales.dtype}{list(scales.shape)}. That is not block FP8, INT4 or MXFP4 as they "
                "are published. Use an official release of this model."
            )
        yield name, formats[0], data, scales


def published_suffixes(format: Format) -> list[str]:
    _, data, _, scales, _ = next(x for x in _LAYOUTS if x[0] == format)
    return [data, scales, *["_shape"] * (format == "int4")]


def publish(format: Format, data: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    dtype = DTYPES[next(x for x in _LAYOUTS if x[0] == format)[2][0]]
    *stack, outputs, width = data.shape
    shape = np.tile(np.array([outputs, 2 * width], np.int64), (*stack, 1))
    parts = np.ascontiguousarray(data).view(dtype), np.ascontiguousarray(scales), shape
    return dict(zip(published_suffixes(format), parts, strict=False))


def packed_size(shape: tuple[int, ...], tensor: PackedTensor) -> int:
    """The bytes of a matrix or a stack of `shape`, if it is packed as `tensor` is."""
    scales = math.prod(shape) // math.prod(tensor.block) * tensor.scale_dtype.itemsize
    return math.prod(shape) // values_in_element(tensor.format) + scales
