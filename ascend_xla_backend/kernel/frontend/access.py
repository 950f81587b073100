"""Loads and stores through index arrays and masks.

Evenly spaced indices become slices, and a mask's box becomes the valid extent of a window, so most
accesses are one transfer for each tile. What is left is a loop over rows, columns or elements.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.masks import Box, box_of
from ascend_xla_backend.kernel.frontend.ramps import Ramp, Table, index_array
from ascend_xla_backend.kernel.frontend.ranges import clamp, declare_counter, is_nonnegative
from ascend_xla_backend.kernel.frontend.refs import Axis, AxisSlice, Ref, zeros
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Op, Value
from ascend_xla_backend.program.control import For, If
from ascend_xla_backend.program.scalars import Index

Position = Mapping[int, Index]  # a place along some axes. The other axes are taken whole
Step = Callable[[Ref, Block], Block | None]  # acts on a view, given its part of the operand


@dataclass(frozen=True)
class Selection:
    """The elements of `ref[indices]`, where some indices may be arrays, as NumPy means it.

    The arrays index adjacent axes of `ref`, from `first` on, and `batch` takes the place of those.
    """

    ref: Ref
    arrays: tuple[Ramp | Table, ...] = ()
    first: int = 0
    batch: tuple[int, ...] = ()
    sliced: Mapping[int, int] = field(default_factory=dict)  # an array, and its axis of `batch`

    @classmethod
    def of(cls, builder: Builder, ref: Ref, indices: Sequence[AxisSlice | Block]) -> "Selection":
        """`indices` has an entry for each axis. Its blocks are int32."""
        blocks = {axis: x for axis, x in enumerate(indices) if isinstance(x, Block)}
        slices = [
            AxisSlice(0, size) if isinstance(x, Block) else x
            for x, size in zip(indices, ref.shape, strict=True)
        ]
        first = min(blocks) if max(blocks) - min(blocks) == len(blocks) - 1 else 0
        others = [axis for axis in range(len(indices)) if axis not in blocks]
        ref = ref.select(builder, slices).permute([*others[:first], *blocks, *others[first:]])
        batch = np.broadcast_shapes(*(x.shape for x in blocks.values()))
        arrays = tuple(index_array(builder, x.broadcast_to(batch)) for x in blocks.values())
        sliced = {}
        for axis in range(len(batch)):  # a ramp keeps the last axis along which only it varies
            varying = [(n, x) for n, x in enumerate(arrays) if x.varies(axis)]
            for number, array in varying:
                if len(varying) == 1 and isinstance(array, Ramp) and array.steps[axis] > 0:
                    sliced[number] = axis
        return cls(ref, arrays, first, batch, sliced)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.ref.shape
        return (*shape[: self.first], *self.batch, *shape[self.first + len(self.arrays) :])

    def is_looped(self, axis: int) -> bool:
        """Whether an axis of the result must be visited one place at a time."""
        own = axis - self.first
        return 0 <= own < len(self.batch) and own not in self.sliced.values()

    def margins(self) -> list[Index]:
        """Integers that are all at least 0 if no array that became a slice leaves its axis."""
        margins: list[Index] = []
        for number in self.sliced:
            ramp = self.arrays[number]
            assert isinstance(ramp, Ramp)
            reaches = [step * (size - 1) for step, size in zip(ramp.steps, self.batch, strict=True)]
            least = ramp.start + sum(min(reach, 0) for reach in reaches)
            most = ramp.start + sum(max(reach, 0) for reach in reaches)
            margins += [least, self.ref.shape[self.first + number] - 1 - most]
        return margins

    def at(self, builder: Builder, position: Position, *, drops: bool) -> Ref:
        """A view of the result, in which the axes of `position` have size 1.

        An entry that is out of range selects nothing if `drops`, and else the nearest element.
        """
        parts = _parts(self.shape, position)
        own = parts[self.first : self.first + len(self.batch)]
        indices: list[Index | AxisSlice] = []
        guards = []
        for number, array in enumerate(self.arrays):
            entry = array.entry(builder, [part.start for part in own])
            size = self.ref.shape[self.first + number]
            if number in self.sliced and isinstance(array, Ramp):
                axis = self.sliced[number]
                indices.append(AxisSlice(entry, own[axis].size, array.steps[axis]))
                continue
            entry = builder.from_either_end(entry, size)
            indices.append(clamp(builder, entry, size - 1))
            guards += [entry + 1, size - entry] if drops else []
        after = parts[self.first + len(self.batch) :]
        view = self.ref.select(builder, [*parts[: self.first], *indices, *after])
        end = self.first + len(self.sliced)
        kept = (self.sliced[number] for number in sorted(self.sliced))
        axes = dict(zip(kept, view.axes[self.first : end], strict=True))
        batch = (axes.get(axis, Axis(1, 0)) for axis in range(len(self.batch)))
        view = replace(view, axes=(*view.axes[: self.first], *batch, *view.axes[end:]))
        return view.guarded(builder, guards)


def load(builder: Builder, selection: Selection, mask: Block | None = None) -> Block:
    """Reads the selected elements. Lanes that the mask leaves out hold anything."""
    # Nothing shows that a masked lane was read, unless another core may be writing it.
    is_shared = selection.ref.tensor.role == "output"
    nothing = Block.of(0, "i32")
    access = _Access(builder, lambda view, _: view.load(builder), False, is_strict=is_shared)
    return access.run(selection, nothing, mask)


def update(
    builder: Builder,
    selection: Selection,
    operand: Block,
    mask: Block | None,
    step: Step,
    *,
    is_strict: bool = True,
) -> Block:
    """Calls `step` on views that make up the selected elements, in order, and joins its results.

    Unless `is_strict`, the views may also hold masked lanes that lie inside the ref.
    """
    return _Access(builder, step, True, is_strict).run(selection, operand, mask)


def for_each(builder: Builder, shape: Sequence[int], visit: Callable[[list[Index]], None]) -> None:
    """Emits `visit` in a loop for each axis of `shape`, the first outermost."""
    if not shape:
        return visit([])
    if shape[0] == 1:
        return for_each(builder, shape[1:], lambda rest: visit([0, *rest]))
    counter = builder.integer_variable("i")
    declare_counter(builder, counter, shape[0])
    body = builder.region(
        lambda: for_each(builder, shape[1:], lambda rest: visit([counter, *rest]))
    )
    builder.append(For(counter, 0, shape[0], 1, body))


def when(builder: Builder, conditions: Sequence[Index], build: Callable[[], None]) -> None:
    """Emits `build`, to run if each of `conditions` is positive."""
    holds = _all_positive(builder, conditions)
    if not isinstance(holds, int):
        builder.append(If(holds, builder.region(build)))
    elif holds:
        build()


def _all_positive(builder: Builder, values: Sequence[Index]) -> Index:
    holds: Index = 1
    for value in values:
        holds = builder.product(holds, builder.index("lt", 0, value))
    return holds


def _parts(shape: Sequence[int], position: Position) -> list[AxisSlice]:
    return [
        AxisSlice(position[axis], 1) if axis in position else AxisSlice(0, size)
        for axis, size in enumerate(shape)
    ]


@dataclass(frozen=True)
class _Access:
    """Applies a step to a selection, tile by tile."""

    builder: Builder
    step: Step
    writes: bool
    is_strict: bool  # whether a masked lane must not even be in a view

    def run(self, selection: Selection, operand: Block, mask: Block | None) -> Block:
        builder = self.builder
        if 0 in selection.shape:
            return Block.of(0, selection.ref.dtype, selection.shape)
        # A mask is trusted to keep a slice inside. With none, an index may wrap or be clamped.
        unproved = [x for x in selection.margins() if not is_nonnegative(builder, x)]
        if mask is not None or not unproved:
            return self._tiles(selection, operand, mask)
        by_entries = replace(selection, sliced={})
        is_inside = _all_positive(builder, [margin + 1 for margin in unproved])
        if is_inside == 0:
            return self._tiles(by_entries, operand, None)
        result = Ref.scratch(selection.shape, selection.ref.dtype)

        def branch(chosen: Selection) -> None:
            result.store(builder, self._tiles(chosen, operand, None))

        fast = builder.region(lambda: branch(selection))
        slow = builder.region(lambda: branch(by_entries))
        builder.append(If(is_inside, fast, slow))
        return result.load(builder)

    def _tiles(self, selection: Selection, operand: Block, mask: Block | None) -> Block:
        shape = selection.shape
        operands = operand.broadcast_to(shape).values
        masks = None if mask is None else mask.broadcast_to(shape).values

        def tile(index: tuple[int, ...]) -> Value:
            box = Box() if masks is None else box_of(self.builder, masks[index])
            part = Block.of(operands[index], operand.dtype, shape[-2:])
            return self._tile(selection, index, box, part)

        return Block.build(shape, selection.ref.dtype, tile)

    def _tile(
        self, selection: Selection, index: tuple[int, ...], box: Box, operand: Block
    ) -> Value:
        builder = self.builder
        shape = operand.shape
        diagonals = box.diagonals if self.is_strict else []
        conditions = [x for x in box.conditions if self.is_strict and x not in diagonals]
        looped = [
            axis
            for axis, size in enumerate(shape)
            if (size > 1 and selection.is_looped(len(index) + axis))
            or any(condition.varies(axis - len(shape)) for condition in conditions)
            or (axis == 0 and diagonals)
        ]
        if not looped and not conditions:
            returned = self.step(self._view(selection, index, box, {}), operand)
            return 0 if returned is None else returned.first
        held = Ref.holding(builder, operand) if isinstance(operand.first, Op) else None
        result = Ref.scratch(shape, selection.ref.dtype)
        if conditions:
            result.store(builder, zeros(result.dtype))

        def visit(places: list[Index]) -> None:
            position = dict(zip(looped, places, strict=True))
            parts = _parts(shape, position)

            def act() -> None:
                own = box.in_row(builder, position[0]) if diagonals else box
                view = self._view(selection, index, own, position)
                part = held.select(builder, parts).load(builder) if held else None
                returned = self.step(
                    view, part or Block.of(operand.first, operand.dtype, view.shape)
                )
                if returned is not None:
                    result.select(builder, parts).store(builder, returned)

            lane = [0, 0, *(part.start for part in parts)][-2:]
            when(builder, [condition.entry(builder, lane) for condition in conditions], act)

        for_each(builder, [shape[axis] for axis in looped], visit)
        return result.load(builder).first

    def _view(
        self, selection: Selection, index: tuple[int, ...], box: Box, position: Position
    ) -> Ref:
        """The part of the tile at `index` that lies at `position` and inside `box`."""
        builder = self.builder
        places = [*enumerate(index), *((len(index) + a, i) for a, i in position.items())]
        view = selection.at(builder, dict(places), drops=self.writes)
        view = view.select(builder, [0] * len(index))
        spans = box.spans[2 - len(view.shape) :]
        spans = tuple(span.seen_from(position.get(axis, 0)) for axis, span in enumerate(spans))
        view = view.clipped(builder, spans).guarded(builder, box.guards)
        return view.inside(builder) if box.conditions and not self.is_strict else view
