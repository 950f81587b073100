"""Indices as sums of loop axes, and what a reshape does to them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from ascend_xla_backend.graph.ir.nodes import Dimension


@dataclass(frozen=True)
class Axis:
    """A loop variable. A dimension that meets itself, as in x @ x.T, needs several."""

    dimension: Dimension
    ordinal: int = 0

    @property
    def size(self) -> int:
        return self.dimension.size


@dataclass(frozen=True)
class Affine:
    """`offset` plus each axis times its stride. The largest stride comes first."""

    strides: tuple[tuple[Axis, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, axis: Axis) -> "Affine":
        return cls(((axis, 1),))

    def moved(self, offset: int, stride: int = 1) -> "Affine":
        strides = tuple((axis, each * stride) for axis, each in self.strides)
        return Affine(strides, self.offset * stride + offset)

    def plain_axis(self, size: int) -> Axis | None:
        """The axis, if this just counts through a dimension of that size."""
        axis = self.strides[0][0] if self.strides else None
        return axis if axis and axis.size == size and self == Affine.of(axis) else None


Index = tuple[Affine, ...]


def axes_of(index: Iterable[Affine]) -> tuple[Axis, ...]:
    return tuple(axis for each in index for axis, _ in each.strides)


def ravel(index: Sequence[Affine], shape: Sequence[int]) -> Affine:
    scaled = [each.moved(0, prod(shape[d + 1 :])) for d, each in enumerate(index)]
    strides = sorted((pair for each in scaled for pair in each.strides), key=lambda x: -x[1])
    return Affine(tuple(strides), sum(each.offset for each in scaled))


def unravel(flat: Affine, shape: Sequence[int]) -> Index | None:
    """None if some step would carry from one dimension into the next."""
    index, strides, offset = [], flat.strides, flat.offset
    for d, size in enumerate(shape):
        unit = prod(shape[d + 1 :])
        own = [(axis, stride) for axis, stride in strides if stride >= unit]
        strides = strides[len(own) :]
        start, offset = divmod(offset, unit)
        last = start + sum((axis.size - 1) * stride // unit for axis, stride in own)
        if any(stride % unit for _, stride in own) or (d and last >= size):
            return None
        index.append(Affine(tuple((axis, stride // unit) for axis, stride in own), start))
    return tuple(index)


def separate(index: Index, shape: Sequence[int]) -> tuple[Index, tuple[int, ...]] | None:
    """The same elements in a finer shape, whose dimensions have one axis each at most."""
    separated: list[Affine] = []
    sizes: list[int] = []
    for each, size in zip(index, shape, strict=True):
        units = [size, *(stride for _, stride in each.strides[:-1]), 1]
        factors = [outer // inner for outer, inner in pairwise(units)]
        if prod(factors) != size or not (parts := unravel(each, factors)):
            return None
        separated += parts
        sizes += factors
    return (tuple(separated), tuple(sizes)) if sizes else ((Affine(),), (1,))


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements. Those of size 1 are in none."""
    left, right = ([d for d, size in enumerate(shape) if size > 1] for shape in (old, new))
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while gap := prod(old[d] for d in a) - prod(new[d] for d in b):
            a.append(left.pop(0)) if gap < 0 else b.append(right.pop(0))
        yield a, b
