"""Strip mining: rolls a basic block that would overflow the instruction cache into a loop.

Tiles have fixed addresses, so `split_tiles` emits an instruction for every piece of a large one.
Where each row of what a block stores depends only on the same row of what it loads, a loop can take
a strip of rows at a time instead, and likewise for columns.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import (
    EFFECTS,
    ELEMENTWISE,
    REDUCTIONS,
    RESIZING,
    Kind,
    Op,
    Shape,
    operations,
)
from ascend_xla_backend.kernel.ir.pieces import MAX_ROWS, MAX_WIDTH, MIN_WIDTH, largest_tile
from ascend_xla_backend.kernel.passes.canonicalise.simplify import simplify
from ascend_xla_backend.kernel.passes.pipeline.code_estimates import code_size, overflows_cache
from ascend_xla_backend.program.control import BasicBlock, Body, For, Let, variables_read
from ascend_xla_backend.program.memory import Window, constant_window
from ascend_xla_backend.program.scalars import AffineExpr, Index, name_of, variable

MIN_ROWS = 8  # a column of float32, such as a strip's sums, then fills a 32-byte block

_STORES = (Kind.STORE, Kind.STORE_ADD)


class _NotSeparable(Exception):
    """A strip of some tile depends on more than the same strip of what is loaded."""


def mine_strips(kernel: TileKernel, chip: Chip) -> TileKernel:
    indices = (variable(f"strip{number}") for number in count())
    for axis in (0, 1):  # a strip of very long rows is then mined again, along them
        users = Counter(x for op in operations(kernel.body) for x in op.tiles)
        body = map_fenced_blocks(kernel.body, partial(_mine, indices, users, axis, chip))
        if body != kernel.body:
            kernel = simplify(replace(kernel, body=body), chip)
    return kernel


def _mine(
    indices: Iterator[AffineExpr], users: Counter[Op], axis: int, chip: Chip, block: BasicBlock[Op]
) -> Body[Op]:
    """Returns a block as a loop over strips along `axis`, if it needs that and allows it."""
    if not (overflows_cache(code_size(block, chip), chip) and _can_reorder(block, users)):
        return block
    length = max(x.shape[axis] for x in operations(block))
    step = _strip_length(block, axis, length, chip)
    trip_count, rest = divmod(length, step)
    if trip_count < 2:
        return block
    index = next(indices)
    try:
        body = _Strip(block, length, index * step, step).run(axis)
        last = _Strip(block, length, length - rest, rest).run(axis) if rest else ()
    except _NotSeparable:
        return block
    # Of these tiles, only those that every strip uses whole are not dead code.
    before = (x for x in block if isinstance(x, Let) or x.kind not in _STORES)
    return (*before, For(index, 0, trip_count, 1, body), *last)


def _strip_length(block: BasicBlock[Op], axis: int, length: int, chip: Chip) -> int:
    """Returns the longest strip in which a tile is one piece, within the limits of efficiency."""
    across = max(x.shape[1 - axis] for x in operations(block) if x.shape[axis] == length)
    least, most = (MIN_ROWS, MAX_ROWS) if axis == 0 else (MIN_WIDTH, MAX_WIDTH)
    return min(most, max(least, largest_tile(chip) >> (across - 1).bit_length()))


def _can_reorder(block: BasicBlock[Op], users: Counter[Op]) -> bool:
    """Whether a block only stores, and its stores may all follow its other work, strip by strip."""
    ops = list(operations(block))
    effects = [op for op in ops if op.kind in EFFECTS]
    if not effects or not all(op.kind in _STORES and _may_be_split(op.window) for op in effects):
        return False
    own_users = Counter(x for op in ops for x in op.tiles)
    if any(users[op] > own_users[op] for op in ops):
        return False
    read: set[str] = set()
    written: list[Window] = []
    for statement in block:
        if isinstance(statement, Let) and name_of(statement.target) in read:
            return False
        if isinstance(statement, Op):
            read.update(variables_read(statement))
        for window in (x for x in statement.operands if isinstance(x, Window)):
            clashes = [op.window for op in effects if op.window.may_overlap(window)]
            if any(other != window for other in clashes):
                return False
            if statement in effects:
                written.append(window)
            elif window in written:
                return False
    return True


def _may_be_split(window: Window) -> bool:
    """A temporary is written whole, and pinned scratch needs offsets that are constants."""
    return window.tensor.role != "temporary" and not window.tensor.is_pinned


class _Strip:
    """Builds `size` of a block's `length` rows or columns, from `start` on."""

    def __init__(self, block: BasicBlock[Op], length: int, start: Index, size: int) -> None:
        self._block = block
        self._own = set(operations(block))
        self._length = length
        self._start = start
        self._size = size
        self._builder = Builder()
        self._strips: dict[tuple[Op, int], Op] = {}

    def run(self, axis: int) -> Body[Op]:
        return self._builder.region(partial(self._emit, axis))

    def _emit(self, axis: int) -> None:
        # A column is stored as a row, so its strips run along the other axis.
        stores = [
            (op, axis if op.shape[axis] > 1 else 1 - axis)
            for op in operations(self._block, *_STORES)
        ]
        if any(op.shape[along] != self._length for op, along in stores):
            raise _NotSeparable
        needed = self._needed(stores)
        for op in operations(self._block):
            for along in sorted(needed.get(op, ())):
                self._strips[op, along] = self._build(op, along)
        for op, along in stores:
            loads = (x for x in needed if x.kind is Kind.LOAD and x.window == op.window)
            if any(needed[x] != {along} for x in loads):  # such as a transpose in place
                raise _NotSeparable
            tile = self._strips[op.input, along]
            self._builder.source = op.source
            self._builder.emit(op.kind, [self._part(op.window, along), tile], tile.shape, op.dtype)

    def _needed(self, stores: Sequence[tuple[Op, int]]) -> dict[Op, set[int]]:
        """Finds the tiles whose strips the stores depend on, and the axes along which they run."""
        needed: dict[Op, set[int]] = defaultdict(set)
        pending = [(op.input, axis) for op, axis in stores]
        while pending:
            op, axis = pending.pop()
            if op.shape[axis] == 1 or axis in needed[op]:
                continue
            if op not in self._own or op.shape[axis] != self._length or not _is_separable(op, axis):
                raise _NotSeparable
            needed[op].add(axis)
            pending += ((x, _operand_axis(op, axis)) for x in op.tiles)
        return needed

    def _build(self, op: Op, axis: int) -> Op:
        builder = self._builder
        builder.source = op.source
        if op.kind is Kind.LOAD:
            return builder.load(self._part(op.window, axis))
        if op.kind is Kind.CONSTANT:
            return builder.load(self._part(constant_window(op.elements, op.dtype), axis))
        inner = _operand_axis(op, axis)
        operands = [self._strips.get((x, inner), x) if isinstance(x, Op) else x for x in op.values]
        shape = self._shape(op.shape, axis)
        if op.kind is Kind.BROADCAST:
            return builder.expand(operands[0], shape, op.dtype)
        return builder.emit(op.kind, operands, shape, op.dtype, op.attribute)

    def _shape(self, whole: Shape, axis: int) -> Shape:
        return (self._size, whole[1]) if axis == 0 else (whole[0], self._size)

    def _part(self, window: Window, axis: int) -> Window:
        if axis == 0:
            return window.part(self._start, 0, self._size, window.columns)
        return window.part(0, self._start, window.rows, self._size)


def _is_separable(op: Op, axis: int) -> bool:
    """Whether each strip of a result along `axis` needs only the same strip of its operands."""
    if op.kind in REDUCTIONS or op.kind is Kind.CONCAT:
        return op.axis != axis
    if op.kind in RESIZING:
        return axis == 0
    if op.kind is Kind.SLICE:
        return op.input.shape[axis] == op.shape[axis]
    return op.kind in ELEMENTWISE | {Kind.LOAD, Kind.CONSTANT, Kind.FILL, Kind.TRANSPOSE}


def _operand_axis(op: Op, axis: int) -> int:
    return 1 - axis if op.kind is Kind.TRANSPOSE else axis
