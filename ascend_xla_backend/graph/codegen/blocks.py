"""Arrays whose dimensions are named by a kernel's axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.ir.affine import Axis


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of an axis that is in hand. `first` is the least that `start` can be."""

    start: Any
    size: int
    first: int

    @property
    def key(self) -> object:
        return (self.first, self.size) if isinstance(self.start, int) else self


Pieces = Mapping[Axis, Piece]


@dataclass(frozen=True)
class Block:
    """It has no dimension for an axis along which it is constant, or whose piece has size 1."""

    array: Array
    axes: tuple[Axis, ...]

    def astype(self, dtype: Any) -> "Block":
        return Block(self.array.astype(dtype), self.axes)

    def spread(self, axes: Sequence[Axis], pieces: Pieces) -> Array:
        """With a whole dimension for each of `axes`, in their order."""
        places = [axes.index(axis) for axis in self.axes]
        array = self.array.transpose(np.argsort(places)) if places else self.array
        return lax.broadcast_in_dim(array, [pieces[axis].size for axis in axes], sorted(places))


def present(axes: Sequence[Axis], pieces: Pieces) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if pieces[axis].size > 1)


def squeezed(array: Array, axes: Sequence[Axis | None]) -> Block:
    kept = [(axis, n) for axis, n in zip(axes, array.shape, strict=True) if axis and n > 1]
    return Block(array.reshape([n for _, n in kept]), tuple(axis for axis, _ in kept))


@dataclass(frozen=True)
class Combination:
    pair: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    neutral: Callable[[Any], Any]  # from the dtype


def _extreme(sign: int) -> Callable[[Any], Any]:
    def neutral(dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
        return sign > 0 if dtype == np.bool_ else sign * np.inf

    return neutral


COMBINATIONS = {
    "sum": Combination(lax.add, lax.reduce_sum, lambda _: 0),
    "prod": Combination(lax.mul, lax.reduce_prod, lambda _: 1),
    "max": Combination(lax.max, lax.reduce_max, _extreme(-1)),
    "min": Combination(lax.min, lax.reduce_min, _extreme(1)),
    "and": Combination(lax.bitwise_and, lax.reduce_and, lambda _: True),
    "or": Combination(lax.bitwise_or, lax.reduce_or, lambda _: False),
}
