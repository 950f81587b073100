"""Constant folding, common subexpression elimination, store forwarding and algebraic rewrites.

Other passes build their output with a Simplifier too, so that they can emit the plain form of
what they want and leave the tidying to it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import Builder, OperandKey, operand_key
from ascend_xla_backend.kernel.ir.constant_folding import fold
from ascend_xla_backend.kernel.ir.dead_code import (
    remove_dead_code,
    remove_dead_stores,
)
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import (
    BINARY,
    EFFECTS,
    ELEMENTWISE,
    WRITES,
    Attribute,
    Kind,
    Op,
    Operand,
    Shape,
    Value,
    broadcast_shape,
    is_column,
    operations,
    parts_of,
)
from ascend_xla_backend.program.control import BasicBlock, Body
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.memory import Tensor, Window


def simplify(kernel: TileKernel, chip: Chip) -> TileKernel:
    kernel = rewrite(kernel, _reshape_in_transfers)
    return replace(kernel, body=remove_dead_stores(kernel.body))


def _reshape_in_transfers(builder: "Simplifier", op: Op) -> Op:
    """Copies an operation, but leaves a reshape to its load or its store, if that is contiguous."""
    if op.kind is Kind.RESHAPE and op.input.kind is Kind.LOAD:
        window = builder.window_holding(op.input)
        if window and _can_reshape(window):
            return builder.load(_reshaped(window, op.shape))
    if op.kind is Kind.STORE and op.input.kind is Kind.RESHAPE and _can_reshape(op.window):
        original = op.input.input
        builder.store(_reshaped(op.window, original.shape), original)
        return op
    return builder.copy(op)


def rewrite(kernel: TileKernel, rule: Callable[["Simplifier", Op], Op]) -> TileKernel:
    """Replaces each operation, its operands already replaced, with what `rule` builds for it.

    Only what `rule` emits through the builder is kept. To leave an operation as it is, return
    `builder.copy(op)`: returning `op` itself drops it, even if it is a store.
    """
    replaced: dict[Op, Op] = {}
    users = Counter(x for op in operations(kernel.body) for x in op.tiles)

    def rewrite_op(builder: Simplifier, op: Op) -> None:
        builder.source = op.source
        operands = [replaced[x] if isinstance(x, Op) else x for x in op.operands]
        result = replaced[op] = rule(builder, op.with_operands(operands))
        if any(x is result for x in operands):  # it stands in for one of its own users
            builder.users[result] -= 1
        builder.users[result] += users[op]

    def rewrite_block(block: BasicBlock[Op]) -> Body[Op]:
        builder = Simplifier()

        def build() -> None:
            for statement in block:
                if isinstance(statement, Op):
                    rewrite_op(builder, statement)
                else:
                    builder.append(statement)

        return builder.region(build)

    return replace(kernel, body=remove_dead_code(map_fenced_blocks(kernel.body, rewrite_block)))


def _is_expansion(x: Operand) -> bool:
    """Whether it is a scalar, a row or a column that has been spread over a tile."""
    return isinstance(x, Op) and x.kind in (Kind.BROADCAST, Kind.FILL)


def _can_reshape(window: Window) -> bool:
    is_contiguous = window.rows == 1 or window.stride == window.columns
    return is_contiguous and window.is_whole and not window.tensor.is_pinned


def _reshaped(window: Window, shape: Shape) -> Window:
    rows, columns = shape
    return replace(window, rows=rows, columns=columns, stride=columns)


def _bits_of_nan(dtype: np.dtype) -> int:
    return int(np.asarray(np.nan, dtype).view(f"u{dtype.itemsize}"))


class Simplifier(Builder):
    """Builds one basic block, and simplifies each operation as it is emitted.

    A column is kept as a transposed row, which is how the chip holds one.
    """

    def __init__(self) -> None:
        super().__init__("n")
        self.users: Counter[Op] = Counter()  # of this block's tiles, as `rewrite` found them
        self._built: dict[tuple[Kind, Shape, str, tuple[OperandKey, ...]], Op] = {}
        self._contents: dict[Tensor, dict[Window, Op]] = defaultdict(dict)  # known to be in memory
        self._copies: dict[Op, Window] = {}  # where a tile was loaded from, or stored to

    def emit(
        self,
        kind: Kind,
        operands: Sequence[Operand],
        shape: Shape,
        dtype: str,
        attribute: Attribute | None = None,
    ) -> Op:
        op = Op(kind, tuple(operands), shape, dtype, attribute, self.source)
        values = fold(op)
        if values is not None:
            return self.constant(values, dtype)
        simpler = _RULES[kind](self, op) if kind in _RULES else None
        if simpler:
            return simpler
        if kind not in EFFECTS and kind is not Kind.LOAD:
            key = kind, shape, dtype, tuple(map(operand_key, (*operands, attribute)))
            earlier = self._built.setdefault(key, op)
            if earlier is not op:
                return earlier
        self.append(op)
        self._track_memory(op)
        return op

    def window_holding(self, x: Op) -> Window | None:
        """A window that holds `x` now."""
        if x.kind is Kind.LOAD and x.is_rematerialisable:
            return x.window
        window = self._copies.get(x)
        return window if window and self._contents[window.tensor].get(window) is x else None

    def part(self, x: Value, row: int, column: int, rows: int, columns: int) -> Value:
        """What a rectangle of an elementwise result needs of `x`, which may be broadcast."""
        if not isinstance(x, Op):
            return x
        row, rows = (row, rows) if x.shape[0] > 1 else (0, 1)
        column, columns = (column, columns) if x.shape[1] > 1 else (0, 1)
        return self.slice(x, row, column, rows, columns)

    def _track_memory(self, op: Op) -> None:
        if op.kind in WRITES:
            known = self._contents[op.window.tensor]
            for window in [window for window in known if window.may_overlap(op.window)]:
                del known[window]
        if op.kind is Kind.LOAD:
            self._remember(op.window, op)
        elif op.kind is Kind.STORE:
            self._remember_stored(op.window, op.input)

    def _remember_stored(self, window: Window, x: Op) -> None:
        if window.is_whole:  # a store over an edge drops part of its tile
            self._remember(window, x)

    def _remember(self, window: Window, x: Op) -> None:
        self._contents[window.tensor][window] = x
        if not self.window_holding(x):
            self._copies[x] = window

    # Each rule returns what replaces the operation, or None to keep it.

    def _constant(self, op: Op) -> Op | None:
        """Makes a fill of a constant whose elements are all the same."""
        elements = op.elements
        bits = np.ascontiguousarray(elements).view(f"u{elements.itemsize}")
        if op.dtype == "u8" or (bits != bits.flat[0]).any():
            return None
        if np.isnan(elements.flat[0]) and bits.flat[0] != _bits_of_nan(elements.dtype):
            return None  # a scalar would lose its sign and its payload
        value = float(elements.flat[0]) if op.dtype in FLOATS else int(elements.flat[0])
        return self.expand(value, op.shape, op.dtype)

    def _load(self, op: Op) -> Op | None:
        """Reuses the tile that a window is known to hold, and loads a column as a row."""
        known = self._contents[op.window.tensor].get(op.window)
        if known:
            return known
        row = op.window.as_row()
        return self.transpose(self.load(row)) if row else None

    def _store(self, op: Op) -> Op | None:
        """Stores a column as a row, and a concatenation part by part."""
        window = op.window
        x = op.input
        row = window.as_row()
        if row:
            self.store(row, self.transpose(x))
        elif x.kind is Kind.CONCAT:
            for corner, part in parts_of(x):
                self.store(window.part(*corner, *part.shape), part)
        else:
            return None
        self._remember_stored(window, x)
        return op

    def _broadcast(self, op: Op) -> Op | None:
        """Merges one expansion with another."""
        if not _is_expansion(op.input):
            return None
        return self.expand(op.input.values[0], op.shape, op.dtype)

    def _elementwise(self, op: Op) -> Op | None:
        """Computes on what was broadcast, and broadcasts the result."""
        if op.kind is Kind.CONVERT and op.input.kind is Kind.CONCAT and op.input.axis == 0:
            return self.concat([self.convert(part, op.dtype) for part in op.input.tiles], 0)
        if op.kind in BINARY and (unflattened := self._before_reshape(op)):
            return unflattened
        given = op.values
        operands = [x.values[0] if isinstance(x, Op) and _is_expansion(x) else x for x in given]
        if op.kind is Kind.SELECT and isinstance(operands[0], float):
            return self.expand(operands[1] if operands[0] else operands[2], op.shape, op.dtype)
        if not any(isinstance(x, Op) for x in operands):  # one must stay a tile
            last = max(position for position, x in enumerate(given) if isinstance(x, Op))
            operands[last] = self.expand(operands[last], (1, 1), op.tiles[-1].dtype)
        shape = broadcast_shape([x for x in operands if isinstance(x, Op)])
        if shape == op.shape and all(a is b for a, b in zip(operands, given, strict=True)):
            return None
        return self.expand(self.emit(op.kind, operands, shape, op.dtype), op.shape, op.dtype)

    def _before_reshape(self, op: Op) -> Op | None:
        """Computes in the shape from which an operand was reshaped, if it is a broadcast there."""
        views = (x.input for x in op.tiles if x.kind is Kind.RESHAPE)
        shape = next((x.shape for x in views if x.kind is Kind.BROADCAST), None)
        if shape is None or any(x.shape != op.shape for x in op.tiles):
            return None
        operands = (self.reshape(x, shape) if isinstance(x, Op) else x for x in op.values)
        return self.reshape(self.elementwise(op.kind, *operands), op.shape)

    def _reshape(self, op: Op) -> Op | None:
        """Merges a reshape with another, or with a fill."""
        x = op.input
        if x.kind is Kind.FILL:
            return self.expand(x.values[0], op.shape, op.dtype)
        return self.reshape(x.input, op.shape) if x.kind is Kind.RESHAPE else None

    def _bitcast(self, op: Op) -> Op | None:
        """Moves a bitcast towards the source of its tile, and loads that in the new type."""
        x = op.input
        if x.kind is Kind.BITCAST:
            return self.bitcast(x.input, op.dtype)
        if x.shape != op.shape:
            return None
        if x.kind is Kind.TRANSPOSE:
            return self.transpose(self.bitcast(x.input, op.dtype))
        if x.kind is Kind.BROADCAST:
            return self.expand(self.bitcast(x.input, op.dtype), op.shape, op.dtype)
        if x.kind is Kind.CONCAT:
            return self.concat([self.bitcast(part, op.dtype) for part in x.tiles], x.axis)
        window = self.window_holding(x) if x.kind is Kind.LOAD else None
        return self.load(replace(window, dtype=op.dtype)) if window else None

    def _transpose(self, op: Op) -> Op | None:
        """Cancels two transposes, and moves one inside an expansion."""
        x = op.input
        if x.shape == (1, 1):
            return x
        if x.kind is Kind.FILL:
            return self.expand(x.values[0], op.shape, op.dtype)
        if x.kind is Kind.BROADCAST:
            return self.expand(self.transpose(x.input), op.shape, op.dtype)
        return x.input if x.kind is Kind.TRANSPOSE else None

    def _slice(self, op: Op) -> Op | None:
        """Moves a slice towards the source of its tile."""
        x = op.input
        row, column = op.corner
        rows, columns = op.shape
        if x.kind is Kind.SLICE:
            return self.slice(x.input, row + x.corner[0], column + x.corner[1], rows, columns)
        if x.kind is Kind.LOAD:
            window = self.window_holding(x)
            return self.load(window.part(row, column, rows, columns)) if window else None
        if x.kind is Kind.TRANSPOSE and 1 in x.shape:
            return self.transpose(self.slice(x.input, column, row, columns, rows))
        if _is_expansion(x):
            part = self.part(x.values[0], row, column, rows, columns)
            return self.expand(part, op.shape, op.dtype)
        return self._slice_of_concat(op) if x.kind is Kind.CONCAT else None

    def _slice_of_concat(self, op: Op) -> Op:
        axis = op.input.axis
        pieces = []
        for origin, part in parts_of(op.input):
            start = op.corner[axis] - origin[axis]
            stop = min(start + op.shape[axis], part.shape[axis])
            start = max(start, 0)
            if start < stop and axis == 0:
                pieces.append(self.slice(part, start, op.corner[1], stop - start, op.shape[1]))
            elif start < stop:
                pieces.append(self.slice(part, op.corner[0], start, op.shape[0], stop - start))
        return self.concat(pieces, axis)

    def _concat(self, op: Op) -> Op | None:
        """Joins the parts of a column as rows."""
        if not is_column(op.shape):
            return None
        return self.transpose(self.concat([self.transpose(x) for x in op.tiles], 1))


_RULES: dict[Kind, Callable[[Simplifier, Op], Op | None]] = {
    **dict.fromkeys(ELEMENTWISE, Simplifier._elementwise),
    Kind.BROADCAST: Simplifier._broadcast,
    Kind.RESHAPE: Simplifier._reshape,
    Kind.BITCAST: Simplifier._bitcast,
    Kind.CONSTANT: Simplifier._constant,
    Kind.LOAD: Simplifier._load,
    Kind.STORE: Simplifier._store,
    Kind.TRANSPOSE: Simplifier._transpose,
    Kind.SLICE: Simplifier._slice,
    Kind.CONCAT: Simplifier._concat,
}
