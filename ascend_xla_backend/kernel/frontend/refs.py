"""A kernel's refs, as strided views of global memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, held_as
from ascend_xla_backend.kernel.frontend.ranges import clamp, is_nonnegative
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Value
from ascend_xla_backend.program.dtypes import FLOATS, signless
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import Index, variable

ATOMIC_ADD_TYPES = ("f32", "f16", "bf16", "i32", "u32")


@dataclass(frozen=True)
class Span:
    """The places from `low` up to `high`. Either may lie beyond the axis, and None is no limit."""

    low: Index | None = None
    high: Index | None = None

    def intersect(self, builder: Builder, other: "Span") -> "Span":
        def tighter(name: str, a: Index | None, b: Index | None) -> Index | None:
            if a is None or b is None:
                return b if a is None else a
            return builder.index(name, a, b)

        return Span(tighter("max", self.low, other.low), tighter("min", self.high, other.high))

    def seen_from(self, start: Index) -> "Span":
        """This span, with places counted from `start`."""
        low, high = (None if end is None else end - start for end in (self.low, self.high))
        return Span(low, high)

    def strided(self, builder: Builder, step: int) -> "Span":
        """This span, counting only every `step`th place."""
        low, high = (
            end if end is None or step == 1 else builder.index("div", end + (step - 1), step)
            for end in (self.low, self.high)
        )
        return Span(low, high)

    def simplified(self, builder: Builder, size: int) -> "Span":
        """This span, without the limits that are proved to cut nothing from `size` places."""
        cuts_start = self.low is not None and not is_nonnegative(builder, self.low * -1)
        cuts_end = self.high is not None and not is_nonnegative(builder, self.high - size)
        return Span(self.low if cuts_start else None, self.high if cuts_end else None)

    def guards(self) -> list[Index]:
        """Integers that are all positive if this span holds place 0."""
        return [x for x in (None if self.low is None else 1 - self.low, self.high) if x is not None]


@dataclass(frozen=True)
class Enclosure:
    """An axis of `size` elements that a view must not leave, and where in it the view lies."""

    size: int
    start: Index = 0
    step: int = 1

    def margins(self, length: Index) -> tuple[Index, Index]:
        """Integers that are both at least 0 if the view's first `length` elements are inside."""
        return self.start, self.size - 1 - self.start - (length - 1) * self.step


@dataclass(frozen=True)
class Axis:
    """One axis of a view. `stride` counts elements."""

    size: int
    stride: int
    valid: Span = Span()  # the elements that are inside the array, and not masked
    enclosures: tuple[Enclosure, ...] = ()  # its own extent, and those that it was sliced from


@dataclass(frozen=True)
class AxisSlice:
    """`size` elements of an axis, `step` apart."""

    start: Index
    size: int
    step: int = 1
    length: Index | None = None  # if less than `size` is wanted, as known only at run time


@dataclass(frozen=True)
class Ref:
    """A strided view of an array in global memory."""

    tensor: Tensor
    dtype: str
    stored: str  # the type of its elements in memory
    offset: Index
    axes: tuple[Axis, ...]
    guards: tuple[Index, ...] = ()  # no element is valid unless each of these is positive
    margins: tuple[Index, ...] = ()  # each at least 0, if the axes indexed away were kept to
    is_packed: bool = False  # whether two elements share a byte. Offsets still count elements

    @classmethod
    def of(cls, tensor: Tensor, dtype: str, shape: Sequence[int] | None = None) -> "Ref":
        shape = tensor.shape if shape is None else shape
        axes = (
            Axis(size, prod(shape[axis + 1 :]), enclosures=(Enclosure(size),))
            for axis, size in enumerate(shape)
        )
        return cls(tensor, dtype, signless(tensor.dtype), 0, tuple(axes))

    @classmethod
    def scratch(cls, shape: tuple[int, ...], dtype: str) -> "Ref":
        return cls.of(Tensor("scratch", "workspace", held_as(dtype), shape), dtype)

    @classmethod
    def holding(cls, builder: Builder, block: Block) -> "Ref":
        """A new temporary, to which `block` has been stored."""
        tensor = Tensor("temporary", "temporary", held_as(block.dtype), block.shape)
        ref = cls.of(tensor, block.dtype)
        ref.store(builder, block)
        return ref

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def select(self, builder: Builder, indices: Sequence[Index | AxisSlice]) -> "Ref":
        """Indexes the leading axes. An integer drops its axis."""
        offset = self.offset
        axes = []
        guards = []
        margins = list(self.margins)
        for axis, index in zip(self.axes, indices, strict=False):
            part = index if isinstance(index, AxisSlice) else AxisSlice(index, 1)
            offset += part.start * axis.stride
            valid = axis.valid.seen_from(part.start)
            enclosures = [
                Enclosure(x.size, x.start + part.start * x.step, x.step * part.step)
                for x in axis.enclosures
            ]
            if part is not index:
                guards += valid.guards()
                margins += [margin for x in enclosures for margin in x.margins(1)]
                continue
            valid = valid.strided(builder, part.step).intersect(builder, Span(high=part.length))
            valid = valid.simplified(builder, part.size)
            distinct = tuple(dict.fromkeys([*enclosures, Enclosure(part.size)]))
            axes.append(Axis(part.size, axis.stride * part.step, valid, distinct))
        axes += self.axes[len(indices) :]
        view = replace(self, offset=offset, axes=tuple(axes), margins=_unproved(builder, margins))
        return view.guarded(builder, guards)

    def guarded(self, builder: Builder, guards: Iterable[Index]) -> "Ref":
        """This view, in which no element is valid unless each of `guards` is positive."""
        unproved = (guard for guard in guards if not is_nonnegative(builder, guard - 1))
        return replace(self, guards=tuple(dict.fromkeys([*self.guards, *unproved])))

    def clipped(self, builder: Builder, spans: Sequence[Span]) -> "Ref":
        """This view, in which only the elements inside each axis's span are valid."""
        axes = (
            replace(axis, valid=axis.valid.intersect(builder, span.simplified(builder, axis.size)))
            for axis, span in zip(self.axes, spans, strict=True)
        )
        return replace(self, axes=tuple(axes))

    def cut_at_last_row(self) -> "Ref":
        """This view, in which nothing past its array's last row is valid, if it has every row."""
        if len(self.shape) != len(self.tensor.shape) or not self.shape:
            return self
        first, *rest = self.axes
        if first.size != self.tensor.shape[0] or first.valid != Span():
            return self
        return replace(self, axes=(replace(first, valid=Span(high=first.size)), *rest))

    def inside(self, builder: Builder) -> "Ref":
        """This view, in which the elements that an index took out of its block are not valid."""
        spans = []
        for axis in self.axes:
            span = Span()
            for x in axis.enclosures:
                if _unproved(builder, x.margins(axis.size)):
                    own = Span(0, x.size).seen_from(x.start).strided(builder, x.step)
                    span = span.intersect(builder, own)
            spans.append(span)
        view = self.clipped(builder, spans).guarded(builder, [x + 1 for x in self.margins])
        axes = (replace(axis, enclosures=()) for axis in view.axes)
        return replace(view, axes=tuple(axes), margins=())

    def retyped(self, dtype: str) -> "Ref":
        """This view, with its bits read as another type of the same width."""
        return replace(self, dtype=dtype, stored=held_as(dtype))

    def permute(self, order: Sequence[int]) -> "Ref":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> "Ref":
        """This view with a new shape. Axes that merge or split must be evenly spaced in memory."""
        old = [axis for axis in self.axes if axis.size > 1]
        axes: list[Axis] = []
        run = Axis(1, 1)  # what is left of the old axes taken so far, from the right
        for size in reversed(shape):
            while run.size % size:
                axis = old.pop()
                is_even = run.size == 1 or axis.stride == run.stride * run.size
                if not is_even or (axis.valid != Span() and axis.size != size):
                    raise AscendError(
                        "this view of a ref cannot be reshaped.", fix="Load it first."
                    )
                run = axis if run.size == 1 else Axis(run.size * axis.size, run.stride)
            is_kept = run.size == size and run.enclosures
            axes.insert(
                0, run if is_kept else Axis(size, run.stride, run.valid, (Enclosure(size),))
            )
            run = Axis(run.size // size, run.stride * size)
        guards = [x for axis in self.axes if axis.size == 1 for x in axis.valid.guards()]
        merged = (axis for axis in self.axes if axis not in axes)
        margins = [x for axis in merged for own in axis.enclosures for x in own.margins(axis.size)]
        return replace(
            self,
            axes=tuple(axes),
            guards=(*self.guards, *guards),
            margins=(*self.margins, *margins),
        )

    def load(self, builder: Builder) -> Block:
        def value(index: tuple[int, ...]) -> Value:
            if 0 in self.shape:
                return 0
            view = self.select(builder, index)
            if not self.axes and self.tensor.read_only and not self.is_packed:
                return builder.let("load", view._window(builder))
            return builder.convert(view._load_tile(builder), held_as(self.dtype))

        return Block.build(self.shape, self.dtype, value)

    def store(self, builder: Builder, block: Block, *, adds: bool = False) -> None:
        """Writes `block`, or if `adds`, adds it atomically."""
        if self.tensor.read_only:
            raise AscendError(f"`{self.tensor.name}` is read-only.", fix="Alias it to an output.")
        if 0 in self.shape:
            return
        block = block.broadcast_to(self.shape)
        for index in np.ndindex(self.shape[:-2]):
            tile = builder.convert(block.tile(builder, index), self.stored)
            self.select(builder, index)._store_tile(builder, tile, adds)

    # A transfer moves rows of adjacent elements. Other views are transposed, or taken row by row.

    def _load_tile(self, builder: Builder) -> Op:
        rows, columns = self._matrix_axes()
        if skipped := self._skipped(builder):
            held = Ref.holding(builder, zeros(self.stored, self.shape))
            tile = self._after(builder, skipped)._load_tile(builder)
            held._after(builder, skipped)._store_tile(builder, tile)
            return held._load_tile(builder)
        if _adjacent(columns) and self.is_packed:
            pairs = builder.load(_in_pairs(self._window(builder)))
            return builder.convert(builder.unpack(pairs), "i8")
        if _adjacent(columns):
            return builder.load(self._window(builder))
        if _adjacent(rows):
            return builder.transpose(replace(self, axes=(columns, rows))._load_tile(builder))
        lines = (self.select(builder, [row]) for row in range(rows.size))
        return builder.concat([line._load_tile(builder) for line in lines], 0)

    def _store_tile(self, builder: Builder, tile: Op, adds: bool = False) -> None:
        rows, columns = self._matrix_axes()
        if skipped := self._skipped(builder):
            held = Ref.holding(builder, Block.of(tile, self.stored, self.shape))
            rest = held._after(builder, skipped)._load_tile(builder)
            self._after(builder, skipped)._store_tile(builder, rest, adds)
        elif _adjacent(columns) and self.is_packed:
            window = _in_pairs(self._window(builder))
            builder.store(window, builder.pack(builder.convert(tile, "f16")))
        elif _adjacent(columns):
            (builder.store_add if adds else builder.store)(self._window(builder), tile)
        elif _adjacent(rows):
            transposed = replace(self, axes=(columns, rows))
            transposed._store_tile(builder, builder.transpose(tile), adds)
        else:
            for row in range(rows.size):
                line = builder.slice(tile, row, 0, 1, columns.size)
                self.select(builder, [row])._store_tile(builder, line, adds)

    # A window's valid elements start at its corner. If this view's do not, they are moved there
    # or back through a temporary.

    def _skipped(self, builder: Builder) -> list[Index]:
        """The invalid elements at the start of each axis, or an empty list if there are none."""
        lows = ((0 if axis.valid.low is None else axis.valid.low, axis.size) for axis in self.axes)
        skipped = [clamp(builder, low, size) for low, size in lows]
        return skipped if any(x != 0 for x in skipped) else []

    def _after(self, builder: Builder, skipped: Sequence[Index]) -> "Ref":
        """A view of the same shape that starts `skipped` elements further along each axis."""
        parts = [
            AxisSlice(0, size) if start == 0 else AxisSlice(start, size, length=size - start)
            for start, size in zip(skipped, self.shape, strict=True)
        ]
        axes = (replace(axis, valid=Span(high=axis.valid.high)) for axis in self.axes)
        return replace(self, axes=tuple(axes)).select(builder, parts)

    def _matrix_axes(self) -> tuple[Axis, Axis]:
        rows, columns = (Axis(1, 0), Axis(1, 0), *self.axes)[-2:]
        return rows, columns

    def _window(self, builder: Builder) -> Window:
        rows, columns = self._matrix_axes()
        valid_rows = rows.valid.high
        for guard in self.guards:
            is_inside = builder.index("lt", 0, guard)
            if_inside = rows.size if valid_rows is None else valid_rows
            valid_rows = builder.index("select", is_inside, if_inside, 0)
        stride = rows.stride if rows.size > 1 else columns.size
        margins = [*self.margins, *_margins(builder, rows), *_margins(builder, columns)]
        return Window(
            self.tensor, self.stored, self.offset, rows.size, columns.size, stride,
            valid_rows, columns.valid.high, _unproved(builder, margins),
        )  # fmt: skip


def zeros(dtype: str, shape: tuple[int, ...] = ()) -> Block:
    return Block.of(0.0 if dtype in FLOATS else 0, dtype, shape)


def _in_pairs(window: Window) -> Window:
    """The bytes of a window whose offset and sizes count 4-bit elements."""

    def half(count: Index) -> Index:
        terms = () if isinstance(count, int) else count.terms
        constant = count if isinstance(count, int) else count.constant
        if constant % 2 or any(factor % 2 for _, factor in terms):
            raise AscendError(
                "4-bit integers are stored in pairs, and this access may split a pair.",
                fix="Along the last axis, take an even number of adjacent elements, "
                "from a start that is a multiple of two. Then slice the array.",
            )
        return sum((variable(name) * (factor // 2) for name, factor in terms), constant // 2)

    half(window.columns)
    return replace(
        window,
        offset=half(window.offset),
        columns=window.columns // 2,
        stride=window.stride // 2,
        valid_columns=None if window.valid_columns is None else half(window.valid_columns),
    )


def _margins(builder: Builder, axis: Axis) -> list[Index]:
    """Integers that are all at least 0 if the axis's valid elements are inside its enclosures."""
    margins = []
    valid = axis.valid.high
    for enclosure in axis.enclosures:
        before, after = enclosure.margins(axis.size)
        if valid is not None and not is_nonnegative(builder, after):
            _, after = enclosure.margins(valid)
            if not is_nonnegative(builder, after):
                _, after = enclosure.margins(builder.index("min", valid, axis.size))
        margins += [before, after]
    return margins


def _unproved(builder: Builder, margins: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(x for x in margins if not is_nonnegative(builder, x)))


def _adjacent(axis: Axis) -> bool:
    return axis.stride == 1 or axis.size == 1
