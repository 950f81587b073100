"""V4, and single instructions: one vector instruction, timed on the core."""

from collections.abc import Sequence
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.instructions import INSTRUCTIONS
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.validation.assembler import Assembler


def repeated(
    chip: Chip, name: str, dtype: str, elements: int, times: int, addresses: Sequence[int] = ()
) -> Program:
    """Builds a loop of one instruction.

    `addresses` are the result's and then the sources'. By default they lie back to back.
    """
    kinds = INSTRUCTIONS[name][0].operands if name in INSTRUCTIONS else ("",)
    if not set(kinds) <= {"UB:rc", "scalar"}:
        raise AscendError(f"{name} is not an elementwise instruction.")
    build = Assembler(name.lower(), chip, 1)
    core = build.vector
    x = build.operand("x", dtype, 1, elements)
    tiles = [core.tile("UB", dtype, 1, elements) for kind in kinds if kind != "scalar"]
    if addresses:
        tiles = [replace(tile, address=at) for tile, at in zip(tiles, addresses, strict=True)]
    for source in tiles[1:]:
        core.do("TLOAD", source, x.whole())
    core.order("MTE2", "V")
    for _ in core.loop(times):
        core.do(name, *tiles, *[1 if dtype == "i32" else 1.0] * kinds.count("scalar"))
    return build.program()
