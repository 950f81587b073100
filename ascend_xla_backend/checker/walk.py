"""Walks every group's streams, checking each access for bounds, races and unwritten bytes."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ascend_xla_backend.checker.diagnostics import Diagnostic, Kind, Severity
from ascend_xla_backend.checker.ledger import Access, Ledger, Region
from ascend_xla_backend.checker.ordering import (
    CORES,
    Clock,
    GroupOrdering,
    Issued,
    Memory,
    Touch,
    describe_pipe,
    pipe_number,
)
from ascend_xla_backend.checker.symmetry import GroupPattern
from ascend_xla_backend.checker.values import ScalarUnit, World
from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Let, walk
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.instructions import (
    ALL_PIPES,
    DEFINITIONS,
    accesses,
    finishes_late,
    form_of,
    is_atomic,
    pipe_of,
)
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import BUFFERS, Instruction, Program, Tile
from ascend_xla_backend.program.scalars import Index

MAX_STATEMENTS = 20_000_000
LONG_WALK = 5_000  # statements of a group, from which it pays to look for groups that are alike
_SKIMMED_FOR_ONE = 8  # statements that are only recorded, in the time that one is walked
_NOTHING_FINISHED: Clock = [0] * (len(CORES) * len(ALL_PIPES))


class _Footprint(NamedTuple):
    """A statement's pipe, and what it touches with whether it writes there. Reads come first."""

    pipe: str
    touched: list[tuple[Window | tuple[str, Region], bool]]  # a window, or bytes of a buffer
    finishes_late: bool = False


class NotAlike(Exception):
    """A group that seemed like an earlier one shares bytes of a result, so it must be walked."""


class Walk:
    """One pass over a Program with one way of guessing. It adds its diagnostics to `found`."""

    def __init__(
        self, program: Program, world: World, found: dict[object, Diagnostic], skips_alike: bool
    ) -> None:
        self.skips_alike = skips_alike
        self.pattern = GroupPattern()
        self.walked: set[Hashable] = set()  # the patterns of long walks
        self.program = program
        self.world = world
        self.found = found
        self.statements = self.group = 0
        self.ledgers: dict[Memory, Ledger] = {
            tensor: Ledger(tensor.size, tensor in program.operands) for tensor in program.results
        }
        self.is_exact = True  # until a write goes to an address that is not known
        self.has_strayed = False  # whether a guessed path has left an array, and so is not real
        # Races between grid steps, which are certain only if no guessed path has strayed.
        self.races_of_steps: dict[object, tuple[Let | Instruction, str]] = {}
        self.footprints: dict[int, _Footprint] = {}

    @property
    def has_guessed(self) -> bool:
        return bool(self.world.guesses)

    def run(self) -> None:
        program = self.program
        for self.group in range(program.groups):
            if self.walked and self._skim().key in self.walked:
                self._enter_regions()
                continue
            self.pattern = GroupPattern()
            self.ledgers[program.workspace] = Ledger(program.workspace.size)
            for buffer in BUFFERS:
                for core in (1, 2) if buffer == "UB" else (0,):
                    self.ledgers[core, buffer] = Ledger(program.chip.capacity(buffer))
            streams = [self._issue(core) for core in range(3)]
            group = GroupOrdering(streams, program.chip.core_flag_depth, self._access, self._forget)
            group.run()
            if self.statements > MAX_STATEMENTS:
                message = (
                    f"the check stopped after {MAX_STATEMENTS:,} statements. Use smaller shapes."
                )
                self.found["limit"] = Diagnostic("limit", message, severity="unproved")
                break
            for fault in group.faults:
                self.found.setdefault((fault.kind, fault.source), fault)
            if self.skips_alike and sum(self.pattern.counts) >= LONG_WALK:
                self.walked.add(self.pattern.key)
        for item, message in self.races_of_steps.values():
            self._report("race", item, message, is_doubtful=self.has_strayed)
        has_fault = any(x.severity == "error" or x.kind == "limit" for x in self.found.values())
        if self.is_exact and not self.has_guessed and not has_fault:
            for result in program.results:
                self._check_is_written(result)
        for source, origins in self.world.guesses.items():
            message = f"the path to this line depends on {_blame(origins)}"
            self.found.setdefault(
                ("path", origins), Diagnostic("limit", message, source, "unproved")
            )

    def _skim(self) -> GroupPattern:
        """Records the current group's pattern. It checks bounds, but not order."""
        self.pattern = GroupPattern()
        before = self.statements
        for core in range(3):
            for _ in self._statements(core):
                pass
        if self.statements <= MAX_STATEMENTS:
            self.statements = before + (self.statements - before) // _SKIMMED_FOR_ONE
        return self.pattern

    def _enter_regions(self) -> None:
        """Enters a skimmed group's regions of the results, none of which may meet another."""
        for (tensor, region), use in self.pattern.uses.items():
            ledger = self.ledgers[tensor]
            access = Access(region, use.writes, self.group, 0, 1, use.statement, is_atomic=False)
            if any(list(ledger.add(access, _NOTHING_FINISHED))):
                raise NotAlike
            if use.writes:
                ledger.mark_written(region)
            elif not ledger.is_written(region):
                raise NotAlike

    def _check_is_written(self, result: Tensor) -> None:
        gap = self.ledgers[result].unwritten()
        if not gap:
            return
        first = np.unravel_index(gap.first // size_of(result.dtype), result.shape)
        message = (
            f"nothing writes {gap.total} of the {result.size} bytes of `{result.name}`, starting "
            f"at {list(map(int, first))}. Write all of it, or alias it to an operand."
        )
        source = _first_store(self.program, result)
        self.found["unwritten", result] = Diagnostic("unwritten", message, source, "warning")

    def _report(
        self,
        kind: Kind,
        item: Let | Instruction,
        message: str,
        severity: Severity = "error",
        key: object = None,
        is_doubtful: bool = False,
    ) -> None:
        if is_doubtful:
            severity = "unproved"
            message = f"on a path that may not be taken, {message}"
        diagnostic = Diagnostic(kind, message, item.source, severity)
        self.found.setdefault((kind, severity, key or (item.name, item.source)), diagnostic)

    def _issue(self, core: int) -> Iterator[Issued]:
        for item, footprint, located in self._statements(core):
            windows = iter(located)
            places = [
                Touch((core, x[0]), x[1], writes) if isinstance(x, tuple) else next(windows)
                for x, writes in footprint.touched
            ]
            pipe = pipe_number(core, footprint.pipe)
            yield Issued(item, pipe, list(filter(None, places)), footprint.finishes_late)

    def _statements(
        self, core: int
    ) -> Iterator[tuple[Let | Instruction, _Footprint, list[Touch | None]]]:
        """Yields and records what a core issues, with the place of each window in global memory."""
        unit = ScalarUnit(self.world, self.group, core - 1)
        for item in unit.run(self.program.vector if core else self.program.cube):
            self.statements += 1
            if self.statements > MAX_STATEMENTS:
                return
            if isinstance(item, Let) and item.name != "load":
                continue
            if id(item) not in self.footprints:
                self.footprints[id(item)] = _footprint(item)
            footprint = self.footprints[id(item)]
            located = [
                self._locate(x, writes, item, unit)
                for x, writes in footprint.touched
                if isinstance(x, Window)
            ]
            self.pattern.add(core, item, [*filter(None, located)] if located else [])
            yield item, footprint, located

    def _locate(
        self, window: Window, writes: bool, item: Let | Instruction, unit: ScalarUnit
    ) -> Touch | None:
        """Returns the bytes of a window, if they are known, in bounds and able to change."""
        tensor = window.tensor
        size = size_of(window.dtype)
        offset, rows, columns = map(unit.index, (window.offset, *window.valid_extent))
        if not (isinstance(offset, int) and isinstance(rows, int) and isinstance(columns, int)):
            origins = self.world.origins_of(offset, rows, columns)
            message = f"the address in `{tensor.name}` depends on {_blame(origins)}"
            self._report("bounds", item, message, "unproved", (tensor, origins))
            self.is_exact &= not writes
            return None
        rows = min(rows, window.rows)
        columns = min(columns, window.columns)
        if rows <= 0 or columns <= 0:
            return None
        region = Region.of(offset * size, rows, columns * size, window.stride * size)
        if region.start < 0 or region.end > tensor.size:
            reach = (
                f"bytes {region.start} to {region.end} of `{tensor.name}`, which has {tensor.size}"
            )
            message = f"{item.name} reaches {reach}. Check the index."
            guessed = self.has_guessed
            self._report("bounds", item, message, is_doubtful=guessed)
            self.has_strayed |= guessed
            return None
        for margin in window.margins:
            self._check_margin(unit.index(margin), tensor, item)
        return None if tensor.read_only else Touch(tensor, region, writes)

    def _check_margin(self, margin: Index, tensor: Tensor, item: Let | Instruction) -> None:
        """Reports an index that leaves its block, though its address lies in the array."""
        if isinstance(margin, int) and margin >= 0:
            return
        block = "its scratch" if tensor.role == "workspace" else f"its block of `{tensor.name}`"
        if isinstance(margin, int):
            message = f"{item.name} has an index that leaves {block} by {-margin}. Check the index."
            self._report("bounds", item, message, is_doubtful=self.has_guessed)
            self.has_strayed |= self.has_guessed
        else:
            origins = self.world.origins_of(margin)
            message = f"whether an index stays in {block} depends on {_blame(origins)}"
            self._report("bounds", item, message, "unproved", (tensor, origins))

    def _access(self, issued: Issued, time: int, clock: Clock) -> None:
        item, pipe, places, _ = issued
        is_update = isinstance(item, Instruction) and is_atomic(item)
        for memory, region, writes in places:
            ledger = self.ledgers[memory]
            name = f"`{memory.name}`" if isinstance(memory, Tensor) else memory[1]
            if writes:
                ledger.mark_written(region)
            elif self.is_exact and not ledger.is_written(region):
                is_output = isinstance(memory, Tensor) and memory.role == "output"
                message = (
                    f"{item.name} reads bytes of {name} that nothing has written. Set them first."
                )
                severity: Severity = "warning" if is_output else "error"
                self._report("uninitialised", item, message, severity, is_doubtful=self.has_guessed)
            if is_update and not writes and isinstance(memory, Tensor):
                continue  # the read is part of the update that follows
            access = Access(region, writes, self.group, pipe, time, item, is_update and writes)
            for other in list(ledger.add(access, clock)):
                if _are_two_steps(access, other) and memory is not self.program.workspace:
                    race = item, _describe_race(access, other, name)
                    self.races_of_steps.setdefault((item.name, item.source), race)
                elif (other.group, other.pipe, other.time) != (self.group, pipe, time):
                    self._report("race", item, _describe_race(access, other, name))

    def _forget(self, core: int) -> None:
        for buffer in BUFFERS:
            if ledger := self.ledgers.get((core, buffer)):
                ledger.forget()


def _footprint(item: Let | Instruction) -> _Footprint:
    if isinstance(item, Let):
        return _Footprint("S", [(x, False) for x in item.operands if isinstance(x, Window)])
    touched = []
    if form := form_of(item):
        touched = sorted(accesses(item, form), key=lambda access: access[1])
        if DEFINITIONS[item.name].accumulates:
            touched.insert(0, (touched[-1][0], False))
    return _Footprint(
        pipe_of(item),
        [((x.buffer, _region(x)) if isinstance(x, Tile) else x, writes) for x, writes in touched],
        finishes_late(item),
    )


def _first_store(program: Program, tensor: Tensor) -> Source | None:
    """Returns the line of the first instruction that may write to an array."""
    for item in walk(program.cube + program.vector):
        target = item.operands[0] if isinstance(item, Instruction) else None
        if isinstance(item, Instruction) and isinstance(target, Window) and target.tensor is tensor:
            return item.source
    return None


def _region(tile: Tile) -> Region:
    lines, length = tile.stored_shape
    size = size_of(tile.dtype)
    return Region.of(tile.address, lines, length * size, tile.pitch * size)


def _blame(origins: frozenset[str]) -> str:
    if not origins:
        return "the data. The emulator checks bounds as it runs."
    return f"{', '.join(f'`{name}`' for name in sorted(origins))}. Give the values as scalars."


def _core_of(access: Access) -> int:
    return access.pipe // len(ALL_PIPES)


def _are_two_steps(a: Access, b: Access) -> bool:
    """Whether they come from different groups, or from a group's two vector cores."""
    return a.group != b.group or {_core_of(a), _core_of(b)} == {1, 2}


def _describe_race(later: Access, earlier: Access, memory: str) -> str:
    def line(access: Access) -> str:
        statement = access.statement
        region = access.region
        verb = "writes" if access.writes else "reads"
        place = describe_pipe(access.pipe)
        return (
            f"  {statement.name} {verb} bytes {region.start} to {region.end} on {place}, "
            f"group {access.group}  ({statement.source})"
        )

    if _are_two_steps(earlier, later):
        remedy = 'Steps of a "parallel" grid axis must not share what they write.'
    elif _core_of(earlier) != _core_of(later):
        remedy = "Signal the other core after the first, and wait for that before the second."
    else:
        remedy = (
            "Put a pipe_barrier between them."
            if later.pipe == earlier.pipe
            else "Put a flag between them."
        )
    return "\n".join(
        [f"a race on {memory}: nothing orders these two.", line(earlier), line(later), remedy]
    )
