"""Where a BlockSpec's block lies, and copies of those blocks that cannot be used in place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax.experimental import pallas as pl

from ascend_xla_backend.jax_internals import BlockMapping, open_jaxpr
from ascend_xla_backend.kernel.frontend.grid import Copying
from ascend_xla_backend.kernel.frontend.refs import AxisSlice, Ref, Span, zeros
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.control import If
from ascend_xla_backend.program.scalars import Index, as_index


def locate_block(builder: Builder, array: Ref, spec: BlockMapping, indices: Sequence[Index]) -> Ref:
    """A view of the block at `indices`, which are what the spec's index map returned."""
    selection: list[Index | AxisSlice] = []
    axes = list(array.axes)
    is_bounded = any(isinstance(x, pl.BoundedSlice) for x in spec.block_shape)
    # The entry for a bounded axis is a `pl.Slice` of our own indices.
    entries: Any = spec.index_map_out_tree.unflatten(indices) if is_bounded else indices
    entries = [entries] if isinstance(entries, pl.Slice) else entries
    for number, (dimension, index) in enumerate(zip(spec.block_shape, entries, strict=True)):
        if isinstance(dimension, pl.Squeezed):
            selection.append(index)
            continue
        size = dimension.block_size
        whole = axes[number].size
        if isinstance(dimension, pl.BoundedSlice):
            selection.append(AxisSlice(index.start, size, length=index.size))
            axes[number] = replace(axes[number], valid=Span(high=whole))
        elif isinstance(dimension, pl.Element):
            padding = dimension.padding[0]
            selection.append(AxisSlice(index - padding, size))
            axes[number] = replace(axes[number], valid=Span(0 if padding else None, whole))
        else:
            selection.append(AxisSlice(index * size, size))
            if whole % max(size, 1):
                axes[number] = replace(axes[number], valid=Span(high=whole))
    if axes:  # an index that leaves the first axis leaves the array, which is checked anyway
        axes[0] = replace(axes[0], enclosures=())
    return replace(array, axes=tuple(axes)).select(builder, selection)


class BlockCopy:
    """A block kept in the workspace. As in Pallas, it is exchanged only when the block moves."""

    def __init__(self, builder: Builder, array: Ref, spec: BlockMapping, copying: Copying) -> None:
        self._builder = builder
        self._copying = copying
        self._locate = partial(locate_block, builder, array, spec)
        count = len(open_jaxpr(spec.index_map_jaxpr)[0].outvars)
        self._held = [builder.integer_variable() for _ in range(count + 1)]
        for cell in self._held:  # whether a block is held, then its indices
            builder.assign(cell, 0)
        self.ref = Ref.scratch(self._locate([0] * count).shape, array.dtype)
        if not copying.fetches:  # the kernel may read it first, and select nothing from it
            self.ref.store(builder, zeros(array.dtype))

    def move_to(self, indices: Sequence[Index]) -> Ref:
        """Holds the block at `indices`, after writing back another if that was held."""
        builder = self._builder
        wanted = [1, *indices]
        pairs = zip(self._held, wanted, strict=True)
        changes = [builder.index("ne", builder.snapshot(cell), index) for cell, index in pairs]

        def exchange() -> None:
            self.write_back()
            if self._copying.fetches:
                self.ref.store(builder, self._locate(indices).load(builder))
            for cell, index in zip(self._held, wanted, strict=True):
                builder.assign(cell, index)

        builder.append(If(sum(changes), builder.region(exchange)))
        return self.ref

    def write_back(self) -> None:
        if self._copying.writes_back:
            builder = self._builder
            is_held, *indices = (as_index(builder.snapshot(cell)) for cell in self._held)
            body = builder.region(
                lambda: self._locate(indices).store(builder, self.ref.load(builder))
            )
            builder.append(If(is_held, body))
