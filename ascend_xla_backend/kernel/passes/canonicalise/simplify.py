"""Folds constants, removes duplicates and dead code, and moves slices towards their sources.

Other passes build their output with a Simplifier too, so that they can emit the plain form of
what they want and leave the tidying to it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascend_xla_backend.kernel.ir.builder import Builder, operand_key
from ascend_xla_backend.kernel.ir.tiles import EFFECTS, ELEMENTWISE, Kernel, Op, Shape
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.canonicalise.constant_folding import fold
from ascend_xla_backend.kernel.passes.canonicalise.dead_code import prune, prune_stores
from ascend_xla_backend.program.control import map_basic_blocks, walk
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.memory import Tensor, Window


def simplify(kernel: Kernel) -> Kernel:
    kernel = rewrite(kernel, Simplifier.copy)
    return replace(kernel, body=prune_stores(kernel.body))


def rewrite(kernel: Kernel, rule: Callable[["Simplifier", Op], Op]) -> Kernel:
    """Replaces each operation, its operands already replaced, with what `rule` builds for it."""
    replaced: dict[Op, Op] = {}
    users = Counter(x for item in walk(kernel.body) if isinstance(item, Op) for x in item.tiles)

    def rewrite_segment(segment: Body) -> Body:
        builder = Simplifier()

        def build() -> None:
            for item in segment:
                if not isinstance(item, Op):
                    builder.append(item)
                    continue
                builder.source = item.source
                operands = tuple(replaced[x] if isinstance(x, Op) else x for x in item.operands)
                replaced[item] = rule(builder, replace(item, operands=operands))
                if replaced[item] in operands:  # it stands in for one of its own users
                    builder.users[replaced[item]] -= 1
                builder.users[replaced[item]] += users[item]

        return builder.region(build)

    return replace(kernel, body=prune(map_basic_blocks(kernel.body, rewrite_segment)))


def is_column(shape: Shape) -> bool:
    return shape[1] == 1 and shape[0] > 1


class Simplifier(Builder):
    """Builds one segment. A column is kept as a transposed row, which is how the chip holds one."""

    def __init__(self) -> None:
        super().__init__()
        self.users: Counter[Op] = Counter()  # of this segment's tiles, as `rewrite` found them
        self._built: dict[Any, Op] = {}
        # What each window is known to hold.
        self._memory: dict[Tensor, dict[Window, Op]] = defaultdict(dict)
        self._homes: dict[Op, Window] = {}

    def emit(
        self, name: str, operands: Sequence[Any], shape: Shape, dtype: str, attribute: Any = None
    ) -> Op:
        op = Op(name, tuple(operands), shape, dtype, attribute, self.source)
        values = fold(name, operands, shape, dtype, attribute)
        if values is not None:
            return self.constant(values, dtype)
        rule = getattr(self, "_elementwise" if name in ELEMENTWISE else f"_{name}", None)
        simpler: Op | None = rule(op) if rule else None
        if simpler:
            return simpler
        if name not in EFFECTS and name != "load":
            key = name, *map(operand_key, operands), shape, dtype, operand_key(attribute)
            if self._built.setdefault(key, op) is not op:
                return self._built[key]
        self.append(op)
        if op.written:
            known = self._memory[op.written.tensor]
            for window in [window for window in known if window.may_overlap(op.written)]:
                del known[window]
        if name in ("load", "store"):
            self._remember(operands[0], op if name == "load" else operands[1], name == "store")
        return op

    def home_of(self, x: Op) -> Window | None:
        """A window that holds `x` now."""
        if x.name == "load" and x.is_repeatable:
            return x.operands[0]
        window = self._homes.get(x)
        return window if window and self._memory[window.tensor].get(window) is x else None

    def _remember(self, window: Window, x: Op, stored: bool) -> None:
        if window.is_whole or not stored:  # a store over an edge drops part of its tile
            self._memory[window.tensor][window] = x
            if not self.home_of(x):
                self._homes[x] = window

    # Each rule returns what replaces the operation, or None to keep it.

    def _constant(self, op: Op) -> Op | None:
        bits = np.ascontiguousarray(op.attribute).view(f"u{op.attribute.itemsize}")
        if op.dtype == "u8" or (bits != bits.flat[0]).any():
            return None
        value = (float if op.dtype in FLOATS else int)(op.attribute.flat[0])
        return self.expand(value, op.shape, op.dtype)

    def _load(self, op: Op) -> Op | None:
        window: Window = op.operands[0]
        if known := self._memory[window.tensor].get(window):
            return known
        return self.transpose(self.load(row)) if (row := window.as_row()) else None

    def _store(self, op: Op) -> Op | None:
        window, x = op.operands
        if row := window.as_row():
            self.store(row, self.transpose(x))
        elif x.name == "concat":
            start = 0
            for part in x.operands:
                corner = (start, 0) if x.attribute == 0 else (0, start)
                self.store(window.part(*corner, *part.shape), part)
                start += part.shape[x.attribute]
        else:
            return None
        self._remember(window, x, stored=True)
        return op

    def _elementwise(self, op: Op) -> Op | None:
        """Computes on what was broadcast, and broadcasts the result."""
        operands = [
            x.operands[0] if isinstance(x, Op) and x.name in ("broadcast", "fill") else x
            for x in op.operands
        ]
        if op.name == "broadcast":
            changed = operands[0] is not op.operands[0]
            return self.expand(operands[0], op.shape, op.dtype) if changed else None
        if op.name == "convert" and (x := op.operands[0]).name == "concat" and x.attribute == 0:
            return self.concat([self.convert(part, op.dtype) for part in x.operands], 0)
        if op.name == "select" and isinstance(operands[0], float):
            return self.expand(operands[1 if operands[0] else 2], op.shape, op.dtype)
        if not any(isinstance(x, Op) for x in operands):
            last = max(n for n, x in enumerate(op.operands) if isinstance(x, Op))
            operands[last] = self.expand(operands[last], (1, 1), op.operands[last].dtype)
        tiles = [x for x in operands if isinstance(x, Op)]
        shape = max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)
        if shape == op.shape and all(a is b for a, b in zip(operands, op.operands, strict=True)):
            return None
        return self.expand(self.emit(op.name, operands, shape, op.dtype), op.shape, op.dtype)

    def _transpose(self, op: Op) -> Op | None:
        [x] = op.operands
        if x.shape == (1, 1):
            return x
        if x.name in ("broadcast", "fill"):
            inner = x.operands[0] if x.name == "fill" else self.transpose(x.operands[0])
            return self.expand(inner, op.shape, op.dtype)
        return x.operands[0] if x.name == "transpose" else None

    def _slice(self, op: Op) -> Op | None:
        [x], (row, column), (rows, columns) = op.operands, op.attribute, op.shape
        if x.name == "slice":
            return self.slice(
                x.operands[0], row + x.attribute[0], column + x.attribute[1], *op.shape
            )
        if x.name == "load" and (window := self.home_of(x)):
            return self.load(window.part(row, column, rows, columns))
        if x.name == "transpose" and 1 in x.shape:
            return self.transpose(self.slice(x.operands[0], column, row, columns, rows))
        if x.name in ("broadcast", "fill"):
            return self.expand(self.part(x.operands[0], row, column, *op.shape), op.shape, op.dtype)
        if x.name != "concat":
            return None
        axis, corner, size, parts = x.attribute, [row, column], [rows, columns], []
        start, stop = corner[axis], corner[axis] + size[axis]
        for part in x.operands:
            length = part.shape[axis]
            if start < length and stop > 0:
                corner[axis], size[axis] = max(start, 0), min(stop, length) - max(start, 0)
                parts.append(self.slice(part, *corner, *size))
            start, stop = start - length, stop - length
        return self.concat(parts, axis)

    def _concat(self, op: Op) -> Op | None:
        if is_column(op.shape):
            return self.transpose(self.concat([self.transpose(x) for x in op.operands], 1))
        return None

    def part(self, x: Any, row: int, column: int, rows: int, columns: int) -> Any:
        """What a rectangle of an elementwise result needs of `x`, which may be broadcast."""
        if not isinstance(x, Op):
            return x
        row, rows = (row, rows) if x.shape[0] > 1 else (0, 1)
        column, columns = (column, columns) if x.shape[1] > 1 else (0, 1)
        return self.slice(x, row, column, rows, columns)
