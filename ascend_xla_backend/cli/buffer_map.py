"""Where a Program's tiles lie, and an Executable's temporaries."""

from ascend_xla_backend.program import steps
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import BUFFERS, Instruction, Program, Tile


def format_buffer_map(program: Program) -> str:
    """For each buffer, every place that is written, by what and from which lines."""
    writers: dict[Tile, dict[str, None]] = {}
    for item in walk(program.cube + program.vector):
        if isinstance(item, Instruction) and isinstance(tile := item.operands[0], Tile):
            line = f" line {item.source.line}" if item.source else ""
            writers.setdefault(tile, {})[item.name + line] = None
    tiles = [
        x
        for item in walk(program.cube + program.vector)
        for x in getattr(item, "operands", ())
        if isinstance(x, Tile)
    ]
    lines = [f"{program.name} on the {program.chip.name}"]
    for buffer in BUFFERS:
        top = max((tile.end for tile in tiles if tile.buffer == buffer), default=0)
        lines.append(f"{buffer}: {top / 1024:.1f} of {program.chip.capacity(buffer) >> 10} KiB")
        for tile in sorted(
            (x for x in writers if x.buffer == buffer), key=lambda x: (x.address, x.end)
        ):
            shown = list(writers[tile])
            more = f" and {len(shown) - 3} more" if len(shown) > 3 else ""
            size = f"{tile.rows}x{tile.columns} {tile.dtype}"
            lines.append(
                f"  {tile.address:>7} to {tile.end:<7} {size:<13} {', '.join(shown[:3])}{more}"
            )
    lines.append(
        f"workspace: {program.workspace.size / 1024:.1f} KiB for each of {program.groups} groups"
    )
    lines.append(f"constants: {program.constants.size / 1024:.1f} KiB")
    return "\n".join([*lines, ""])


def format_arena(executable: Executable) -> str:
    """For each temporary, its bytes in the arena, and the steps from its first use to its last."""
    uses: dict[steps.Buffer, list[int]] = {}
    for number, step in enumerate(steps.walk(executable.steps), 1):
        for buffer in steps.reads(step) + steps.writes(step):
            uses.setdefault(buffer, []).append(number)
    lines = [f"{executable.name} on the {executable.chip.name}"]
    for x in (x for x in uses if x.role == "temporary"):
        place = f"{x.offset:>11} to {x.offset + x.size:<11}"
        lines.append(f"{place} {x} {x.dtype}{list(x.shape)}, steps {uses[x][0]} to {uses[x][-1]}")
    lines.append(f"arena: {executable.arena_bytes / 1024:,.1f} KiB")
    lines.append(f"workspace: {executable.workspace_bytes / 1024:,.1f} KiB")
    return "\n".join([*lines, ""])
