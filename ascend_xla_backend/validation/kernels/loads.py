"""V2: a matrix loaded tile by tile, and nothing else."""

from dataclasses import replace
from typing import Literal

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.program import GROUP, Program
from ascend_xla_backend.validation.assembler import VECTOR_CORE, Assembler, require_multiple, window

# Each core reads its own rows, or all rows from the first, or all from its own block of them on.
Order = Literal["split", "same", "rotated"]


def loads(
    chip: Chip,
    buffer: str,
    shape: tuple[int, int],
    dtype: str,
    cores: int,
    tile: tuple[int, int],
    order: Order = "split",
    bands: int = 1,
    passes: int = 1,
    pitch: int | None = None,
) -> Program:
    """Builds a kernel that reads each of `bands` of columns `passes` times before the next."""
    build = Assembler("loads", chip, ceil_div(cores, 2) if buffer == "UB" else cores)
    core, number = (build.vector, VECTOR_CORE) if buffer == "UB" else (build.cube, GROUP)
    x = build.operand("x", dtype, shape[0], pitch or shape[1])
    target = core.tile(buffer, dtype, *tile)
    rows, columns = shape
    width = shape[1] // bands
    require_multiple("the width", columns, bands)
    share = ceil_div(rows, cores) if order == "split" else rows
    blocks = ceil_div(share, tile[0])
    with core.below(number, cores):
        top = number * share if order == "split" else 0
        bottom = core.let("min", top + share, rows)
        for band in core.loop(bands):
            for _ in core.loop(passes):
                for iteration in core.loop(blocks):
                    block = (
                        core.let("rem", iteration + number, blocks)
                        if order == "rotated"
                        else iteration
                    )
                    row = top + block * tile[0]
                    for column in core.loop(width, step=tile[1]):
                        place = window(x, row, band * width + column, tile)
                        if share % tile[0] or rows % share:
                            place = replace(place, valid_rows=bottom - row)
                        if width % tile[1]:
                            place = replace(place, valid_columns=width - column)
                        core.do("TLOAD", target, place)
    return build.program()
