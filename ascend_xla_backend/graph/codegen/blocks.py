"""Arrays whose dimensions are named by a kernel's loop axes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.ir.affine import LoopAxis


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of an axis that the current code covers. `first` is the least `start` can be."""

    start: int | Array
    size: int
    first: int

    @property
    def key(self) -> Hashable:
        return (self.first, self.size) if isinstance(self.start, int) else self


Pieces = Mapping[LoopAxis, Piece]


@dataclass(frozen=True)
class NamedBlock:
    """A traced array with a loop axis for each dimension.

    It has no dimension for an axis along which it is constant, or whose piece has size 1.
    """

    array: Array
    axes: tuple[LoopAxis, ...]

    def astype(self, dtype: np.dtype) -> "NamedBlock":
        return NamedBlock(self.array.astype(dtype), self.axes)

    def spread(self, axes: Sequence[LoopAxis], pieces: Pieces) -> Array:
        """Broadcasts and transposes it to have a dimension for each of `axes`, in their order."""
        places = [axes.index(axis) for axis in self.axes]
        array = self.array.transpose(np.argsort(places)) if places else self.array
        return lax.broadcast_in_dim(array, [pieces[axis].size for axis in axes], sorted(places))


def present(axes: Sequence[LoopAxis], pieces: Pieces) -> tuple[LoopAxis, ...]:
    """Returns the axes that a block has a dimension for."""
    return tuple(axis for axis in axes if pieces[axis].size > 1)


def squeezed(array: Array, axes: Sequence[LoopAxis | None]) -> NamedBlock:
    """Names an array's dimensions, and drops those of size 1."""
    kept = [(axis, n) for axis, n in zip(axes, array.shape, strict=True) if axis and n > 1]
    return NamedBlock(array.reshape([n for _, n in kept]), tuple(axis for axis, _ in kept))
