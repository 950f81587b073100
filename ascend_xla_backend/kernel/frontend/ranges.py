"""The range of each integer in a kernel, as far as its grid and its counted loops decide it."""

from typing import NamedTuple

from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import AffineExpr, Index, Scalar, name_of


class Range(NamedTuple):
    """The least and the most that an integer can be."""

    least: int
    most: int

    @property
    def fits_int32(self) -> bool:
        return INT32.least <= self.least and self.most <= INT32.most


INT32 = Range(-(2**31), 2**31 - 1)


class RangeBuilder(Builder):
    """A builder that tracks each variable's range, and folds the operations that ranges decide."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges: dict[str, Range] = {}

    def let(self, name: str, *operands: Scalar | Window) -> Scalar:
        integers = [x for x in operands if isinstance(x, Index)]
        if name == "select" and isinstance(operands[0], int):
            return integers[1 if operands[0] else 2]
        ranges = [range_of(self, x) for x in integers]
        if len(integers) < len(operands):
            return super().let(name, *operands)
        if len(integers) == 2 and all(x.fits_int32 for x in ranges):
            decided = self._decided(name, *integers)
            if decided is not None:
                return decided
        result = super().let(name, *operands)
        bound = _result_range(name, [x if x.fits_int32 else INT32 for x in ranges])
        if isinstance(result, AffineExpr) and bound.fits_int32:
            self.ranges.setdefault(name_of(result), bound)
        return result

    def _decided(self, name: str, a: Index, b: Index) -> Index | None:
        if name == "and" and 0 in (a, b):
            return 0
        gap = range_of(self, b - a)
        if name in ("min", "max") and (gap.least >= 0 or gap.most <= 0):
            return a if (gap.least >= 0) == (name == "min") else b
        if name == "lt" and (gap.least > 0 or gap.most <= 0):
            return int(gap.least > 0)
        if name == "le" and (gap.least >= 0 or gap.most < 0):
            return int(gap.least >= 0)
        return None


def _result_range(name: str, operands: list[Range]) -> Range:
    if name in ("eq", "ne", "lt", "le"):
        return Range(0, 1)
    if len(operands) < 2:
        return INT32
    a, b = operands[-2:]
    if name == "select":
        return Range(min(a.least, b.least), max(a.most, b.most))
    if name in ("min", "max"):
        choose = min if name == "min" else max
        return Range(choose(a.least, b.least), choose(a.most, b.most))
    if name == "mul":
        products = [x * y for x in a for y in b]
        return Range(min(products), max(products))
    if name == "and" and max(a.least, b.least) >= 0:
        return Range(0, min(x.most for x in operands if x.least >= 0))
    if name == "div" and a.least >= 0 and b.least > 0:
        return Range(a.least // b.most, a.most // b.least)
    if name == "rem" and b.least > 0:
        return Range(0 if a.least >= 0 else 1 - b.most, b.most - 1)
    return INT32


def range_of(builder: Builder, index: Index) -> Range:
    """The range of an affine expression. A variable of which nothing is known is any int32."""
    if isinstance(index, int):
        return Range(index, index)
    known = builder.ranges if isinstance(builder, RangeBuilder) else {}
    least = most = index.constant
    for name, factor in index.terms:
        ends = [factor * end for end in known.get(name, INT32)]
        least += min(ends)
        most += max(ends)
    return Range(least, most)


def is_nonnegative(builder: Builder, index: Index) -> bool:
    """Whether `index >= 0` is proved."""
    return range_of(builder, index).least >= 0


def declare_counter(builder: Builder, counter: AffineExpr, extent: Index) -> None:
    """Records that `counter` takes only the values of `range(extent)`."""
    if isinstance(builder, RangeBuilder):
        most = min(range_of(builder, extent).most, INT32.most)
        builder.ranges[name_of(counter)] = Range(0, max(most - 1, 0))


def clamp(builder: Builder, index: Index, most: int) -> Index:
    """The value in [0, most] that is nearest to `index`."""
    return builder.index("max", builder.index("min", index, most), 0)
