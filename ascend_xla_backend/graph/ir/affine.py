"""Affine indices into tensors, and what a reshape does to them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from ascend_xla_backend.graph.ir.nodes import Dimension


@dataclass(frozen=True)
class LoopAxis:
    """A loop variable. A dimension that meets itself, as in x @ x.T, needs several."""

    dimension: Dimension
    ordinal: int = 0

    @property
    def size(self) -> int:
        return self.dimension.size


@dataclass(frozen=True)
class AffineIndex:
    """An index along one dimension: `offset` plus each loop axis times its stride.

    The largest stride comes first.
    """

    strides: tuple[tuple[LoopAxis, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, axis: LoopAxis) -> "AffineIndex":
        return cls(((axis, 1),))

    def moved(self, offset: int, stride: int = 1) -> "AffineIndex":
        """Returns this index times `stride`, plus `offset`."""
        strides = tuple((axis, each * stride) for axis, each in self.strides)
        return AffineIndex(strides, self.offset * stride + offset)

    def plain_axis(self, size: int) -> LoopAxis | None:
        """Returns the loop axis, if this index just counts through a dimension of that size."""
        axis = self.strides[0][0] if self.strides else None
        return axis if axis and axis.size == size and self == AffineIndex.of(axis) else None


MultiIndex = tuple[AffineIndex, ...]


def axes_of(index: Iterable[AffineIndex]) -> tuple[LoopAxis, ...]:
    """Returns the loop axes that an index uses, in order."""
    return tuple(axis for each in index for axis, _ in each.strides)


def ravel(index: Sequence[AffineIndex], shape: Sequence[int]) -> AffineIndex:
    """Returns the row-major position of `index` in an array of `shape`."""
    scaled = [each.moved(0, prod(shape[d + 1 :])) for d, each in enumerate(index)]
    strides = sorted((pair for each in scaled for pair in each.strides), key=lambda x: -x[1])
    return AffineIndex(tuple(strides), sum(each.offset for each in scaled))


def unravel(flat: AffineIndex, shape: Sequence[int]) -> MultiIndex | None:
    """Inverts `ravel`. Returns None if some step would carry from one dimension into the next."""
    index = []
    strides = flat.strides
    offset = flat.offset
    for d, size in enumerate(shape):
        unit = prod(shape[d + 1 :])
        own = [(axis, stride) for axis, stride in strides if stride >= unit]
        strides = strides[len(own) :]
        start, offset = divmod(offset, unit)
        last = start + sum((axis.size - 1) * stride // unit for axis, stride in own)
        if any(stride % unit for _, stride in own) or (d and last >= size):
            return None
        index.append(AffineIndex(tuple((axis, stride // unit) for axis, stride in own), start))
    return tuple(index)


def separate(index: MultiIndex, shape: Sequence[int]) -> tuple[MultiIndex, tuple[int, ...]] | None:
    """Returns the same elements in a finer shape, whose dimensions have at most one axis each."""
    separated: list[AffineIndex] = []
    sizes: list[int] = []
    for each, size in zip(index, shape, strict=True):
        units = [size, *(stride for _, stride in each.strides[:-1]), 1]
        factors = [outer // inner for outer, inner in pairwise(units)]
        if prod(factors) != size or not (parts := unravel(each, factors)):
            return None
        separated += parts
        sizes += factors
    return (tuple(separated), tuple(sizes)) if sizes else ((AffineIndex(),), (1,))


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of dimensions that hold the same elements in two shapes.

    Dimensions of size 1 are in none.
    """
    old_left = [d for d, size in enumerate(old) if size > 1]
    new_left = [d for d, size in enumerate(new) if size > 1]
    while old_left:
        old_run = [old_left.pop(0)]
        new_run = [new_left.pop(0)]
        while gap := prod(old[d] for d in old_run) - prod(new[d] for d in new_run):
            if gap < 0:
                old_run.append(old_left.pop(0))
            else:
                new_run.append(new_left.pop(0))
        yield old_run, new_run
