"""How matrices and 16-bit pools are held in memory."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

# native/kernels.h numbers them in this order.
Format = Literal["float32", "bfloat16", "fp8", "mxfp4", "int8", "int4", "w8a8"]
PANEL = 16  # rows that the cpu backend interleaves

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InputQuantisation:
    """How a W8A8 matrix quantises its inputs. By default, symmetrically and token by token.

    Each array has a column for every block of inputs, and a stack's has a leading expert axis.

    Attributes:
        scale: A static scale, with a copy for each rank's slice of the matrix.
        zero_point: The static zero point, in int32, if it is asymmetric.
        row_sums: The sum of each row's integers, which a zero point multiplies. With no static
            scale, its presence means that each token has its own zero point.
    """

    scale: Any = None
    zero_point: Any = None
    row_sums: Any = None

    @property
    def is_default(self) -> bool:
        return self.scale is None and self.row_sums is None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """A matrix [out, in], or a stack of them. Only kernels open it.

    Until it is loaded, its arrays are ShapeDtypeStructs.

    Attributes:
        data: Bytes, if it is quantised. Two 4-bit values share one, the first in its low half.
        scales: One for each `block` [out, in] of a quantised matrix. mxfp4's are exponents.
            w8a8's block is as much of a row as one rank holds.
        in_panels: Whether `interleave` has reordered it for the cpu backend. Its shapes stay.
        inputs: How w8a8 quantises what it multiplies. No other format does so.
    """

    data: Any
    scales: Any = None
    format: Format = field(default="float32", metadata={"static": True})
    axes: tuple[str | None, ...] = field(default=(), metadata={"static": True})
    block: tuple[int, int] = field(default=(1, 1), metadata={"static": True})
    in_panels: bool = field(default=False, metadata={"static": True})
    inputs: InputQuantisation = InputQuantisation()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * values_in_element(self.format))

    @property
    def is_plain(self) -> bool:
        """Whether `data` holds the values themselves, neither quantised nor reordered."""
        return self.scales is None and not self.in_panels

    def pick(self, experts: Array | int) -> "Weight":
        """Returns one or more matrices of a stack."""
        picked: Weight = jax.tree.map(lambda x: x[experts], self)
        return picked

    def rows(self, first: Array | int, count: int) -> "Weight":
        """Returns a run of rows of one matrix. `first` must begin a block and a panel."""
        data, height = lax.dynamic_slice_in_dim(self.data, first, count), self.block[0]
        if self.scales is None:
            return replace(self, data=data)
        scales = lax.dynamic_slice_in_dim(self.scales, first // height, -(-count // height))
        return replace(self, data=data, scales=scales)

    def take_rows(self, indices: Array) -> Array:
        """Returns the values of some rows of one matrix, without touching the others."""
        data = _take_rows(self.data, indices, self._word if self.in_panels else None)
        scales, height = self.scales, self.block[0]
        if scales is not None:
            word = 1 if self.in_panels and height == 1 else None
            scales = _take_rows(scales, indices // height, word)
        return Weight(data, scales, self.format, block=(1, self.block[1])).dequantised()

    @property
    def _word(self) -> int:
        """The elements of `data` in 32 bits."""
        return 4 // self.data.dtype.itemsize

    def out_of_panels(self) -> "Weight":
        """Returns it in the published order."""
        if not self.in_panels:
            return self
        scales = self.scales
        if scales is not None and self.block[0] == 1:
            scales = _from_panels(scales, 1)
        data = _from_panels(self.data, self._word)
        return replace(self, data=data, scales=scales, in_panels=False)

    @jax.jit
    def dequantised(self) -> Array:
        """Returns its exact values in the published order: float32 if it is quantised."""
        ordered = self.out_of_panels()
        if ordered.scales is None:
            return from_storage(ordered.data)
        scales = decode_scales(ordered.scales, self.format)
        spread = scales.repeat(self.block[0], -2).repeat(self.block[1], -1)
        values = _decode(ordered.data, self.format)
        return values * spread[..., : self.shape[-2], : self.shape[-1]]


def values_in_element(format: Format) -> int:
    return 2 if format in ("mxfp4", "int4") else 1


def decode_scales(scales: Array, format: Format) -> Array:
    """Returns the values of stored scales, in float32."""
    if format == "mxfp4":
        return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return from_storage(scales).astype(jnp.float32)


def _decode(data: Array, format: Format) -> Array:
    if format == "fp8":
        return lax.bitcast_convert_type(data, jnp.float8_e4m3fn).astype(jnp.float32)
    if format in ("int8", "w8a8"):
        return lax.bitcast_convert_type(data, jnp.int8).astype(jnp.float32)
    nibbles = jnp.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
    if format == "int4":
        return nibbles.astype(jnp.float32) - 8
    return jnp.asarray(np.concatenate([_E2M1, -_E2M1]))[nibbles]


def interleave(data: np.ndarray, scales: np.ndarray | None, block: tuple[int, int]) -> None:
    """Reorders each panel of rows in place: the first 32-bit word of each, then the second...

    Scales that belong to single rows are reordered likewise, one by one.
    """
    by_row = [scales] if scales is not None and block[0] == 1 else []
    for array in (data.view(np.uint32), *by_row):
        panels = array.reshape(-1, PANEL, array.shape[-1])
        step = max(1, 2**18 // panels[0].nbytes)  # so that each copy stays in the cache
        for part in (panels[first : first + step] for first in range(0, len(panels), step)):
            part.reshape(len(part), -1, PANEL)[...] = part.copy().swapaxes(1, 2)


def _from_panels(x: Array, word: int) -> Array:
    return x.reshape(-1, x.shape[-1] // word, PANEL, word).swapaxes(1, 2).reshape(x.shape)


def _take_rows(x: Array, indices: Array, panel_word: int | None) -> Array:
    if panel_word is None:
        return x[indices]
    panels = x.reshape(-1, x.shape[1] // panel_word, PANEL, panel_word)
    return panels[indices // PANEL, :, indices % PANEL].reshape(len(indices), x.shape[1])


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the type in which to hold an array that will be sliced or updated.

    XLA's CPU compiler widens a whole bfloat16 array to take one slice of it, so those are
    held as their bits.
    """
    return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 else dtype)


def to_storage(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_storage(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
