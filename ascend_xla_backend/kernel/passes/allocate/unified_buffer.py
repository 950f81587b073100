"""Gives each tile an address in the Unified Buffer, and so turns operations into instructions.

This is register allocation, one basic block at a time. When the buffer is full, the tiles whose
next use is furthest away are evicted (Belady's rule). One that can be loaded or filled again is
rematerialised, and any other is spilled to the workspace.
"""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.kernel.ir.fences import map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import MachineKernel, TileKernel
from ascend_xla_backend.kernel.ir.machine import CallKind, CubeCall, MachineOp
from ascend_xla_backend.kernel.ir.operations import VIEWS, WRITES, Kind, Op, Shape, parts_of
from ascend_xla_backend.kernel.passes.allocate.addresses import (
    BANK_CYCLE,
    LARGE,
    ByteRange,
    RecentReads,
    slot_size,
)
from ascend_xla_backend.kernel.passes.legalise.layout import ONES, pitch_of
from ascend_xla_backend.kernel.passes.schedule.cost_estimates import vector_cycles
from ascend_xla_backend.program.control import BasicBlock, Body, Let
from ascend_xla_backend.program.dtypes import NUMPY, round_up, size_of
from ascend_xla_backend.program.instructions import INSTRUCTIONS, ONE_PITCH
from ascend_xla_backend.program.memory import Tensor, Tile, Window, temporary
from ascend_xla_backend.program.program import BLOCK_BYTES, Instruction, natural_pitch
from ascend_xla_backend.program.scalars import Scalar, Variable


class BufferOverflow(AscendError):
    """The tiles of one instruction do not fit the Unified Buffer together."""


def allocate(kernel: TileKernel, chip: Chip, capacity: int) -> MachineKernel:
    """Allocates within the first `capacity` bytes of the buffer."""
    body = map_fenced_blocks(kernel.body, lambda block: _Allocator(block, chip, capacity).run())
    return MachineKernel(kernel.interface, kernel.prologue, kernel.parallel, body)


def copy_instruction(target: Tile, origin: Tile, source: Source | None) -> Instruction:
    """A copy within the buffer. TMOV cannot change the pitch, but a multiplication by one can."""
    if target.pitch == origin.pitch:
        return Instruction("TMOV", (target, origin), source)
    return Instruction("TMULS", (target, origin, ONES[target.dtype]), source)


def _size(x: Op) -> int:
    return x.shape[0] * pitch_of(x) * size_of(x.dtype)


def _part(tile: Tile, corner: Shape, shape: Shape) -> Tile:
    row, column = corner
    rows, columns = shape
    address = tile.address + (row * tile.pitch + column) * size_of(tile.dtype)
    pitch = tile.pitch if rows > 1 else natural_pitch(columns, tile.dtype)
    return replace(tile, address=address, rows=rows, columns=columns, pitch=pitch)


def _as_column(row: Tile) -> Tile:
    return replace(row, rows=row.columns, columns=1, transposed=True)


def _scratch_for(op: Op) -> Op:
    """The working space of an instruction that needs some."""
    if op.opcode == "TTRANS":  # it transposes whole blocks there, then copies out what is valid
        shape = round_up(op.shape[0], BLOCK_BYTES), round_up(op.shape[1], BLOCK_BYTES)
    elif op.opcode == "TSEL":
        shape = 1, BLOCK_BYTES
    else:
        shape = op.input.shape
    return Op(Kind.SCRATCH, (), shape, op.dtype)


def _can_overwrite_an_operand(op: Op) -> bool:
    return op.opcode is not None and INSTRUCTIONS[op.opcode][0].in_place


class _Allocator:
    """Allocates one basic block. Time is an operation's position in it."""

    def __init__(self, block: BasicBlock[Op], chip: Chip, capacity: int) -> None:
        self.block = block
        self.chip = chip
        self.capacity = capacity
        self.body: list[Let | MachineOp] = []
        self.addresses: dict[Op, int] = {}  # of the tiles that are in the buffer
        self.slots: dict[Op, ByteRange] = {}  # the bytes set aside for each of those
        self.recent = RecentReads()
        self.spill_slots: dict[Op, Window] = {}  # where a tile can be loaded from again
        self.ops = {time: op for time, op in enumerate(block) if isinstance(op, Op)}
        self.uses: dict[Op, deque[int]] = defaultdict(deque)  # those that are still to come
        self.writes: dict[Tensor, list[tuple[int, Window]]] = defaultdict(list)
        for time, op in self.ops.items():
            if op.kind not in VIEWS:
                for x in op.tiles:
                    self.uses[x.base].append(time)
            if op.kind in WRITES:
                self.writes[op.window.tensor].append((time, op.window))

    def run(self) -> Body[MachineOp]:
        for time, statement in enumerate(self.block):
            if isinstance(statement, Let):
                self.body.append(statement)
            else:
                self.recent.clock += vector_cycles(statement, self.chip)
                self._lower(statement, time)
        return tuple(self.body)

    # Operations

    def _lower(self, op: Op, time: int) -> None:
        if op.kind is Kind.GEMM:
            call = CubeCall(
                CallKind.GEMM, tuple(op.windows), op.transposed, source=op.source, scale=op.scale
            )
            self.body.append(call)
        elif op.kind is Kind.BARRIER:
            self.body.append(CubeCall(CallKind.BARRIER, source=op.source))
        elif op.kind is Kind.LOAD:
            self._load(op, time)
        elif op.kind is Kind.CONCAT:
            self._concat(op)
        elif op.kind is Kind.STORE:
            self._move_out("TSTORE", op.window, op)
        elif op.kind is Kind.STORE_ADD:
            self._move_out("TSTORE_ADD", op.window, op)
        elif op.kind is Kind.PRINT:
            self._emit("PRINT", op, *op.windows)
        elif op.kind is Kind.EXTRACT:
            self._move_out("GETVALUE", op.target, op)
        elif op.kind not in VIEWS and op.opcode != "TEXPANDS":  # a fill waits until it is needed
            self._compute(op)

    def _load(self, op: Op, time: int) -> None:
        """Puts off a load until its tile is needed, unless its window is overwritten by then."""
        window = op.window
        last_use = self.uses[op][-1]
        self.spill_slots[op] = window
        writes = self.writes[window.tensor]
        if any(time < at <= last_use and window.may_overlap(other) for at, other in writes):
            self._bring_together([op], op)
            del self.spill_slots[op]

    def _move_out(self, opcode: str, target: Window | Variable, op: Op) -> None:
        x = op.input
        self._bring_together([x.base], op)
        self._emit(opcode, op, target, self._tile(x))
        self.recent.note(self.slots[x.base], by_store=True)
        self._release([x])

    def _concat(self, op: Op) -> None:
        for corner, x in parts_of(op):
            # A load may write to the end of a 32-byte block, so only whole blocks go straight in.
            is_whole = op.axis == 0 or x.shape[1] == natural_pitch(x.shape[1], x.dtype)
            is_loadable = is_whole and x in self.spill_slots and x not in self.addresses
            self._bring_together([op] if is_loadable else [op, x.base], op)
            target = _part(self._tile(op), corner, x.shape)
            if is_loadable:
                self._emit("TLOAD", x, target, self.spill_slots[x])
            else:
                self.body.append(copy_instruction(target, self._tile(x), op.source))
            self.spill_slots.pop(op, None)
            self._release([x])

    def _compute(self, op: Op) -> None:
        pto = op.pto
        form = INSTRUCTIONS[pto.opcode][0]
        sources = [x.base for x in op.tiles]
        scratch = [_scratch_for(op)] if "tmp" in form.operands else []
        donor = self._dying_operand(op) if form.in_place else None
        if donor:
            self._bring_together([*sources, *scratch], op)
            self.addresses[op] = self.addresses[donor]
            self.slots[op] = self.slots[donor]
        else:
            self._bring_together([*sources, *scratch, op], op)
        operands: list[Tile | Scalar | str] = []
        for x, wanted in zip((op, *op.values, *scratch), form.operands, strict=False):
            if isinstance(x, Op):
                tile = self._tile(x)
                operands.append(_as_column(tile) if wanted.endswith("^") else tile)
            else:
                operands.append(x)
        if pto.mode:
            operands.append(pto.mode)
        self._emit(pto.opcode, op, *operands)
        self._release(op.tiles)
        for x in scratch:
            self._free(x)

    def _dying_operand(self, op: Op) -> Op | None:
        """An operand that is laid out as the result is, and that nothing else will read."""
        sources = [x.base for x in op.tiles]
        for x in op.tiles:
            owner = x
            while owner.kind in (Kind.RESHAPE, Kind.BITCAST):
                owner = owner.input
            is_alike = x.shape == op.shape and pitch_of(x) == pitch_of(op)
            if is_alike and len(self.uses[owner]) == sources.count(owner) == 1:
                return owner
        return None

    def _emit(self, opcode: str, cause: Op, *operands: Tile | Window | Scalar | str) -> None:
        self.body.append(Instruction(opcode, operands, cause.source))

    def _tile(self, x: Op) -> Tile:
        if x.kind is Kind.SLICE:
            return _part(self._tile(x.input), x.corner, x.shape)
        address = self._tile(x.input).address if x.kind in VIEWS else self.addresses[x]
        return Tile("UB", address, x.dtype, *x.shape, pitch_of(x))

    # Space

    def _release(self, tiles: list[Op]) -> None:
        """Counts off one use of each tile, and frees those that have no more."""
        for x in tiles:
            owner = x.base
            self.uses[owner].popleft()
            if not self.uses[owner] and owner in self.addresses:
                self._free(owner)

    def _free(self, x: Op) -> None:
        del self.addresses[x]
        self.recent.note(self.slots.pop(x), by_store=False)

    def _bring_together(self, tiles: list[Op], cause: Op) -> None:
        """Has all of `tiles` in the buffer at once."""
        if all(self._bring(x, keep=tiles) for x in tiles):
            return
        for x in list(self.addresses):  # those that were there fragment the free space
            self._evict(x)
        tiles = list(dict.fromkeys(tiles))
        if sum(map(_size, tiles)) > self.capacity:
            raise BufferOverflow(self._describe_overflow(tiles), cause.source)
        start = 0
        for x in tiles:
            self._put(x, start, ByteRange(start, start + _size(x)))
            start += _size(x)

    def _describe_overflow(self, tiles: list[Op]) -> str:
        lines = [
            f"this line needs {sum(map(_size, tiles)) / 1024:.1f} KiB of Unified Buffer at once; "
            f"the {self.chip.name} has {self.capacity >> 10} KiB free."
        ]
        for x in tiles:
            name = x.window.tensor.name if x.kind is Kind.LOAD else x.name
            where = f"  (line {x.source.line})" if x.source else ""
            size = f"{x.shape[0]}x{x.shape[1]} {NUMPY[x.dtype]}  {_size(x) / 1024:.1f} KiB"
            lines.append(f"  {name}  {size}{where}")
        return "\n".join([*lines, "Try a smaller block."])

    def _bring(self, x: Op, keep: Collection[Op]) -> bool:
        """Gives a tile an address, if that can be done without evicting any of `keep`."""
        if x in self.addresses:
            return True
        size = slot_size(_size(x))
        start = self.recent.choose(self._gaps(), size, is_loaded=x in self.spill_slots)
        if start is None:
            start = self._make_space(size, keep)
        if start is None:
            return False
        address = start + self._bank_offset(x) if size >= LARGE else start
        self._put(x, address, ByteRange(start, start + size))
        return True

    def _put(self, x: Op, address: int, slot: ByteRange) -> None:
        """Places a tile, and reloads or rematerialises it if it already has a value."""
        self.addresses[x] = address
        self.slots[x] = slot
        if x in self.spill_slots:
            self._emit("TLOAD", x, self._tile(x), self.spill_slots[x])
        elif x.opcode == "TEXPANDS":
            value = x.values[0]
            assert not isinstance(value, Op)
            self._emit("TEXPANDS", x, self._tile(x), value)

    def _gaps(self) -> list[ByteRange]:
        edges = [edge for slot in sorted(self.slots.values()) for edge in slot]
        edges = [0, *edges, self.capacity]
        return list(map(ByteRange, edges[::2], edges[1::2]))

    def _bank_offset(self, x: Op) -> int:
        """An offset that avoids the banks of the first tile that is read together with `x`.

        If there is none, it looks on to the result that will overwrite `x`.
        """
        half = BANK_CYCLE // 2
        while self.uses[x]:
            for time in self.uses[x]:
                user = self.ops[time]
                for other in user.tiles if user.opcode in ONE_PITCH else ():
                    if other.base in self.addresses and _size(other) >= LARGE:
                        return (self.addresses[other.base] + half) & half
            if not _can_overwrite_an_operand(user):
                break
            x = user
        return 0

    def _make_space(self, size: int, keep: Collection[Op]) -> int | None:
        """Clears `size` bytes, where the tiles in the way are needed latest."""
        alignment = BANK_CYCLE if size >= LARGE else BLOCK_BYTES
        victims_at: dict[int, list[Op]] = {}
        for start in sorted({0, *(round_up(slot.end, alignment) for slot in self.slots.values())}):
            end = start + size
            victims = [x for x, (low, high) in self.slots.items() if low < end and start < high]
            if end <= self.capacity and not any(x in keep for x in victims):
                victims_at[start] = victims
        if not victims_at:
            return None
        start = max(victims_at, key=lambda at: self._next_use(victims_at[at]))
        for victim in victims_at[start]:
            self._evict(victim)
        return start

    def _next_use(self, tiles: list[Op]) -> int:
        return min((self.uses[x][0] for x in tiles), default=len(self.block))

    def _evict(self, x: Op) -> None:
        needs_no_spill = x in self.spill_slots or x.kind is Kind.SCRATCH or x.opcode == "TEXPANDS"
        if not needs_no_spill:
            self.spill_slots[x] = temporary(x.shape, x.dtype)
            self._emit("TSTORE", x, self.spill_slots[x], self._tile(x))
            self.recent.note(self.slots[x], by_store=True)
        self._free(x)
