"""Gives each tile an address in the Unified Buffer, and so turns operations into instructions.

When the buffer is full, the tiles needed last make way. One that can be loaded or filled again is
dropped, and any other is spilled to the workspace.
"""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.ir.tiles import CUBE_CALLS, VIEWS, Kernel, Op, Shape
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.kernel.passes.allocate.addresses import (
    BANK_CYCLE,
    LARGE,
    Recency,
    Span,
    slot_size,
)
from ascend_xla_backend.kernel.passes.legalise.layout import ONES, pitch_of
from ascend_xla_backend.kernel.passes.schedule.cost_estimates import vector_cycles
from ascend_xla_backend.program.control import map_basic_blocks
from ascend_xla_backend.program.dtypes import NUMPY, round_up, size_of
from ascend_xla_backend.program.instructions import INSTRUCTIONS, ONE_PITCH
from ascend_xla_backend.program.memory import Window, temporary
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, Tile, natural_pitch


def allocate(kernel: Kernel, chip: Chip) -> Kernel:
    return replace(kernel, body=map_basic_blocks(kernel.body, lambda s: Allocator(s, chip).run()))


def _size(x: Op) -> int:
    return x.shape[0] * pitch_of(x) * size_of(x.dtype)


def _part(tile: Tile, corner: Shape, shape: Shape) -> Tile:
    (row, column), (rows, columns) = corner, shape
    address = tile.address + (row * tile.pitch + column) * size_of(tile.dtype)
    pitch = tile.pitch if rows > 1 else natural_pitch(columns, tile.dtype)
    return replace(tile, address=address, rows=rows, columns=columns, pitch=pitch)


def _as_column(row: Tile) -> Tile:
    return replace(row, rows=row.columns, columns=1, transposed=True)


def _scratch_shape(op: Op) -> Shape:
    if op.name == "TTRANS":  # it transposes whole blocks there, then copies out what is valid
        return round_up(op.shape[0], BLOCK_BYTES), round_up(op.shape[1], BLOCK_BYTES)
    return (1, BLOCK_BYTES) if op.name == "TSEL" else op.operands[0].shape


class Allocator:
    def __init__(self, segment: Body, chip: Chip) -> None:
        self.segment, self.chip = segment, chip
        self.body: list[Any] = []
        self.addresses: dict[Op, int] = {}
        self.slots: dict[Op, Span] = {}
        self.recency = Recency()
        self.homes: dict[Op, Window] = {}  # where a tile can be loaded from again
        self.uses: dict[Op, deque[int]] = defaultdict(deque)
        self.writes: dict[object, list[tuple[int, Window]]] = defaultdict(list)
        for time, op in enumerate(segment):
            if isinstance(op, Op) and op.name not in VIEWS:
                for x in op.tiles:
                    self.uses[x.base].append(time)
                if op.written:
                    self.writes[op.written.tensor].append((time, op.written))

    def run(self) -> Body:
        for time, op in enumerate(self.segment):
            self.recency.clock += vector_cycles(op) if isinstance(op, Op) else 0
            if not isinstance(op, Op) or op.name in CUBE_CALLS:
                self.body.append(op)
            elif op.name == "load":
                self._load(op, time)
            elif op.name == "concat":
                self._concat(op)
            elif op.name in ("store", "extract"):
                self._gather([op.operands[1].base], op)
                name = "TSTORE" if op.name == "store" else "GETVALUE"
                self._emit(name, op, op.operands[0], self._tile(op.operands[1]))
                self.recency.note(self.slots[op.operands[1].base], by_store=True)
                self._release(op.tiles)
            elif op.name not in (*VIEWS, "TEXPANDS"):  # a fill waits until it is needed
                self._compute(op)
        return tuple(self.body)

    def _load(self, op: Op, time: int) -> None:
        window, last = op.operands[0], self.uses[op][-1]
        self.homes[op] = window
        writes = self.writes[window.tensor]
        if any(time < at <= last and window.may_overlap(other) for at, other in writes):
            self._gather([op], op)
            del self.homes[op]

    def _concat(self, op: Op) -> None:
        start = 0
        for x in op.operands:
            # A load may write to the end of a 32-byte block, so only whole blocks go straight in.
            is_whole = op.attribute == 0 or x.shape[1] == natural_pitch(x.shape[1], x.dtype)
            is_loadable = is_whole and x in self.homes and x not in self.addresses
            self._gather([op] if is_loadable else [op, x.base], op)
            corner = (start, 0) if op.attribute == 0 else (0, start)
            target = _part(self._tile(op), corner, x.shape)
            if is_loadable:
                self._emit("TLOAD", x, target, self.homes[x])
            elif target.pitch == self._tile(x).pitch:
                self._emit("TMOV", op, target, self._tile(x))
            else:
                self._emit("TMULS", op, target, self._tile(x), ONES[op.dtype])
            self.homes.pop(op, None)
            self._release([x])
            start += x.shape[op.attribute]

    def _compute(self, op: Op) -> None:
        form, bases = INSTRUCTIONS[op.name][0], [x.base for x in op.tiles]
        scratch = [Op("tmp", (), _scratch_shape(op), op.dtype)] if "tmp" in form.operands else []
        alike = (x for x in op.tiles if (x.shape, pitch_of(x)) == (op.shape, pitch_of(op)))
        owners = (x.operands[0] if x.name == "reshape" else x for x in alike if form.in_place)
        donors = [x for x in owners if len(self.uses[x]) == bases.count(x) == 1]
        self._gather([*bases, *scratch, *([] if donors else [op])], op)
        if donors:
            self.addresses[op], self.slots[op] = self.addresses[donors[0]], self.slots[donors[0]]
        operands = [self._tile(x) if isinstance(x, Op) else x for x in (op, *op.operands, *scratch)]
        for number, wanted in enumerate(form.operands):
            if wanted.endswith("^"):
                operands[number] = _as_column(operands[number])
        self._emit(op.name, op, *operands)
        self._release(op.tiles)
        for x in scratch:
            self._free(x)

    def _emit(self, name: str, cause: Op, *operands: Any) -> None:
        self.body.append(Instruction(name, operands, cause.source))

    def _tile(self, x: Op) -> Tile:
        if x.name == "slice":
            return _part(self._tile(x.operands[0]), x.attribute, x.shape)
        is_view = x.name == "reshape"
        address = self._tile(x.operands[0]).address if is_view else self.addresses[x]
        return Tile("UB", address, x.dtype, *x.shape, pitch_of(x))

    def _release(self, tiles: list[Op]) -> None:
        for x in (x.base for x in tiles):
            self.uses[x].popleft()
            if not self.uses[x] and x in self.addresses:
                self._free(x)

    def _free(self, x: Op) -> None:
        del self.addresses[x]
        self.recency.note(self.slots.pop(x), by_store=False)

    def _gather(self, tiles: list[Op], cause: Op) -> None:
        """Brings `tiles` into the buffer together."""
        if all(self._bring(x, tiles) for x in tiles):
            return
        for x in list(self.addresses):  # those that were there split up the free space
            self._evict(x)
        tiles, start = list(dict.fromkeys(tiles)), 0
        if sum(map(_size, tiles)) > self.chip.capacity("UB"):
            raise AscendError(self._overflow(tiles), cause.source)
        for x in tiles:
            self._put(x, start, (start, start + _size(x)))
            start += _size(x)

    def _overflow(self, tiles: list[Op]) -> str:
        lines = [
            f"this line needs {sum(map(_size, tiles)) / 1024:.1f} KiB of Unified Buffer at once; "
            f"the {self.chip.name} has {self.chip.capacity('UB') >> 10} KiB free."
        ]
        for x in tiles:
            name = x.operands[0].tensor.name if x.name == "load" else x.name
            where = f"  (line {x.source.line})" if x.source else ""
            size = f"{x.shape[0]}x{x.shape[1]} {NUMPY[x.dtype]}  {_size(x) / 1024:.1f} KiB"
            lines.append(f"  {name}  {size}{where}")
        return "\n".join([*lines, "Try a smaller block."])

    def _bring(self, x: Op, pinned: Collection[Op]) -> bool:
        if x in self.addresses:
            return True
        size = slot_size(_size(x))
        start = self.recency.choose(self._gaps(), size, is_loaded=x in self.homes)
        start = self._make_room(size, pinned) if start is None else start
        if start is None:
            return False
        self._put(x, start + (self._bank(x) if size >= LARGE else 0), (start, start + size))
        return True

    def _put(self, x: Op, address: int, slot: Span) -> None:
        self.addresses[x], self.slots[x] = address, slot
        if x in self.homes:
            self._emit("TLOAD", x, self._tile(x), self.homes[x])
        elif x.name == "TEXPANDS":
            self._emit(x.name, x, self._tile(x), *x.operands)

    def _gaps(self) -> list[Span]:
        edges = [0, *(edge for slot in sorted(self.slots.values()) for edge in slot)]
        return list(zip(edges[::2], [*edges[1::2], self.chip.capacity("UB")], strict=True))

    def _bank(self, x: Op) -> int:
        """Away from the first placed tile that is read with `x`, or with what overwrites it."""
        while self.uses[x]:
            for time in self.uses[x]:
                user = self.segment[time]
                for other in user.tiles if user.name in ONE_PITCH else ():
                    if other.base in self.addresses and _size(other) >= LARGE:
                        return (self.addresses[other.base] + BANK_CYCLE // 2) & BANK_CYCLE // 2
            if not (user.name in INSTRUCTIONS and INSTRUCTIONS[user.name][0].in_place):
                break
            x = user
        return 0

    def _make_room(self, size: int, pinned: Collection[Op]) -> int | None:
        step, choices = BANK_CYCLE if size >= LARGE else BLOCK_BYTES, {}
        for start in sorted({0, *(round_up(end, step) for _, end in self.slots.values())}):
            end = start + size
            victims = [x for x, (low, high) in self.slots.items() if low < end and start < high]
            if end <= self.chip.capacity("UB") and not any(x in pinned for x in victims):
                choices[start] = victims
        if not choices:
            return None
        start = max(choices, key=lambda at: self._worth_evicting(choices[at]))
        for victim in choices[start]:
            self._evict(victim)
        return start

    def _worth_evicting(self, victims: list[Op]) -> int:
        return min((self.uses[x][0] for x in victims), default=len(self.segment))

    def _evict(self, x: Op) -> None:
        if x not in self.homes and x.name not in ("TEXPANDS", "tmp"):
            self.homes[x] = temporary(x.shape, x.dtype)
            self._emit("TSTORE", x, self.homes[x], self._tile(x))
            self.recency.note(self.slots[x], by_store=True)
        self._free(x)
