"""Recognises integer tiles that are a compile-time constant plus one run-time scalar.

Masks and index arrays such as `program_id(0) * 128 + arange(128)` have this form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.ranges import range_of
from ascend_xla_backend.kernel.frontend.refs import Axis, Ref
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.constant_folding import fold, is_known, values_of
from ascend_xla_backend.kernel.ir.operations import Elements, Kind, Op, Value
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.scalars import Index, as_index

MAX_DEPTH = 10  # of the expressions that are looked into
MODEST = 2**29  # sums of a few integers below this cannot wrap around


@dataclass(frozen=True, eq=False)
class Shifted:
    """The integers `array + offset`."""

    array: np.ndarray
    offset: Index = 0

    def __add__(self, other: "Shifted") -> "Shifted":
        return Shifted(self.array + other.array, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Shifted":
        return Shifted(self.array * factor, self.offset * factor)


@dataclass(frozen=True)
class Ramp:
    """An integer array that rises evenly: `start`, plus a step for each place along each axis."""

    start: Index
    steps: tuple[int, ...]

    @classmethod
    def of(cls, shifted: Shifted) -> "Ramp | None":
        array = shifted.array
        first = int(array.flat[0])
        steps = [
            int(array.take(1, axis).flat[0]) - first if size > 1 else 0
            for axis, size in enumerate(array.shape)
        ]
        places: Sequence[np.ndarray] = np.indices(array.shape, sparse=True)
        even = first + sum(step * place for step, place in zip(steps, places, strict=True))
        return cls(shifted.offset + first, tuple(steps)) if (array == even).all() else None

    def varies(self, axis: int) -> bool:
        return self.steps[axis] != 0

    def entry(self, builder: Builder, position: Sequence[Index]) -> Index:
        return self.start + sum(step * i for step, i in zip(self.steps, position, strict=True))


@dataclass(frozen=True)
class Table:
    """An integer array in memory, plus `offset`. An axis of size 1 is broadcast."""

    ref: Ref
    offset: Index = 0

    @classmethod
    def of(cls, shifted: Shifted) -> "Table":
        """A constant table. The scalar unit reads it, so the checker knows each entry."""
        array = shifted.array
        for axis in range(array.ndim):
            first = array.take([0], axis)
            array = first if (array == first).all() else array
        data = np.ascontiguousarray(array, np.int32)
        tensor = Tensor("constant", "constant", "i32", data.shape, data)
        return cls(Ref.of(tensor, "i32"), shifted.offset)

    @classmethod
    def holding(cls, builder: Builder, block: Block) -> "Table":
        """A table of an int32 block, without the axes along which that is only broadcast."""
        values = block.values
        for axis in range(values.ndim):
            first = values.take([0], axis)
            values = first if (values == first).all() else values
        if values.size == 1 and (source := _loaded_from(values.flat[0])):
            units = (Axis(1, 0),) * values.ndim
            return cls(replace(source, axes=(*units, *source.axes)[-len(block.shape) :]))
        tiles = [x.shape for x in values.flat if isinstance(x, Op)]
        shape = (*values.shape, *np.broadcast_shapes((1, 1), *tiles))
        kept = Block(shape[len(shape) - len(block.shape) :], block.dtype, values)
        return cls(Ref.holding(builder, kept))

    def varies(self, axis: int) -> bool:
        return self.ref.shape[axis] > 1

    def entry(self, builder: Builder, position: Sequence[Index]) -> Index:
        own = [i if self.varies(axis) else 0 for axis, i in enumerate(position)]
        return self.ref.select(builder, own).load(builder).index(builder) + self.offset


def _loaded_from(value: Value) -> Ref | None:
    """The read-only matrix that a tile is a copy of. The checker can be given its entries."""
    if not isinstance(value, Op):
        return None
    if value.kind is Kind.TRANSPOSE and (source := _loaded_from(value.input)):
        return source.permute([1, 0])
    if value.kind is not Kind.LOAD or not value.is_rematerialisable or not value.window.is_whole:
        return None
    window = value.window
    axes = Axis(window.rows, window.stride), Axis(window.columns, 1)
    return Ref(window.tensor, "i32", "i32", window.offset, axes, margins=window.margins)


def readable(shifted: Shifted) -> Ramp | Table:
    """The cheapest form in which the scalar unit can read these integers one at a time."""
    return Ramp.of(shifted) or Table.of(shifted)


def index_array(builder: Builder, block: Block) -> Ramp | Table:
    """An int32 block, in a form whose entries the scalar unit can read."""
    array = np.empty(block.shape, np.int64)
    offset: Index | None = None
    for index, value in np.ndenumerate(block.values):
        shifted = as_shifted(builder, value)
        if shifted is None:
            return Table.holding(builder, block)
        offset = shifted.offset if offset is None else offset
        difference = shifted.offset - offset
        if not isinstance(difference, int):
            return Table.holding(builder, block)
        array[index] = (shifted.array + difference).reshape(shifted.array.shape[-array.ndim :])
    return readable(Shifted(array, offset or 0))


def as_constant(value: Value, depth: int = MAX_DEPTH) -> np.ndarray | None:
    """A value's elements, if they can be computed at compile time."""
    if is_known(value):
        return np.atleast_2d(values_of(value))
    if not isinstance(value, Op) or not value.tiles or not depth:
        return None
    constants: dict[Op, Op] = {}
    for tile in dict.fromkeys(value.tiles):
        array = as_constant(tile, depth - 1)
        if array is None:
            return None
        constants[tile] = Op(Kind.CONSTANT, (), tile.shape, tile.dtype, Elements(array))
    operands = (constants[x] if isinstance(x, Op) else x for x in value.operands)
    return fold(value.with_operands(operands))


def as_shifted(builder: Builder, value: Value, depth: int = MAX_DEPTH) -> Shifted | None:
    """An int32 value as a matrix plus a scalar, if it is one. The matrix may need broadcasting."""
    if not isinstance(value, Op):
        return Shifted(np.zeros((1, 1), np.int64), value) if isinstance(value, Index) else None
    if value.dtype != "i32" or not depth:
        return None
    constant = as_constant(value)
    if constant is not None:
        shifted: Shifted | None = Shifted(constant.astype(np.int64))
    else:
        shifted = _combined(builder, value, depth) if value.kind in _LINEAR else None
    if shifted is not None:
        return None if _is_meant_to_wrap(builder, shifted) else shifted
    if value.shape != (1, 1):
        return None
    if value.kind is Kind.LOAD and value.window.tensor.read_only:
        return as_shifted(builder, builder.let("load", value.window))
    return as_shifted(builder, as_index(builder.extract(value)))


def _is_meant_to_wrap(builder: Builder, shifted: Shifted) -> bool:
    """Whether it has the large constants of a hash, or of a comparison of unsigned integers."""
    offset = shifted.offset
    constant = offset if isinstance(offset, int) else offset.constant
    if max(abs(constant), abs(shifted.array).max()) >= MODEST:
        return True
    if isinstance(offset, int) or range_of(builder, offset).fits_int32:
        return False
    return any(abs(factor) > 2**16 for _, factor in offset.terms)


_LINEAR = (Kind.FILL, Kind.BROADCAST, Kind.TRANSPOSE, Kind.SLICE, Kind.ADD, Kind.SUB, Kind.MUL)


def _combined(builder: Builder, op: Op, depth: int) -> Shifted | None:
    parts = []
    for value in op.values:
        part = as_shifted(builder, value, depth - 1)
        if part is None:
            return None
        parts.append(part)
    a = parts[0]
    b = parts[-1]
    if op.kind is Kind.TRANSPOSE:
        return Shifted(a.array.T, a.offset)
    if op.kind is Kind.SLICE:
        row, column = op.corner
        rows, columns = op.shape
        whole = np.broadcast_to(a.array, op.input.shape)
        return Shifted(whole[row : row + rows, column : column + columns], a.offset)
    if op.kind is Kind.MUL:
        for scaled, scale in ((a, b), (b, a)):
            if isinstance(scale.offset, int) and np.ptp(scale.array) == 0:
                return scaled * (int(scale.array.flat[0]) + scale.offset)
        return None
    if op.kind is Kind.SUB:
        return a + b * -1
    return a + b if op.kind is Kind.ADD else a
