"""V1's add and G3's GELU: contiguous tiles streamed through the vector cores."""

from collections.abc import Callable
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Program, Tile
from ascend_xla_backend.validation.assembler import VECTOR_CORE, Assembler, Core

BANK_GROUP_SPAN = 512  # sources that lie half of this apart never meet in a bank group


def add(core: Core, z: Tile, x: Tile, y: Tile) -> None:
    core.do("TADD", z, x, y)


def gelu(core: Core, z: Tile, x: Tile) -> None:
    """x / (1 + exp(-1.595769 (x + 0.044715 x^3)))"""
    core.do("TMUL", z, x, x)
    core.do("TMUL", z, z, x)
    core.do("TMULS", z, z, 0.044715)
    core.do("TADD", z, z, x)
    core.do("TMULS", z, z, -1.595769)
    core.do("TEXP", z, z)
    core.do("TADDS", z, z, 1.0)
    core.do("TDIV", z, x, z)


def elementwise(
    chip: Chip,
    compute: Callable[..., None],
    inputs: str,
    shape: tuple[int, int],
    dtype: str,
    cores: int,
    tile: int,
    buffers: int = 1,
    avoid_conflicts: bool = False,
) -> Program:
    """Builds a kernel that splits rows evenly over the cores. `inputs` has a letter for each."""
    # These kernels are in Ascend C, which may use the part of UB that PTO keeps.
    build = Assembler(compute.__name__, replace(chip, ub_reserved_kib=0), ceil_div(cores, 2))
    core = build.vector
    rows, columns = shape
    arrays = [build.operand(name, dtype, *shape) for name in inputs]
    result = build.result("z", dtype, *shape)

    def lay_out() -> list[Tile]:
        tiles = [core.tile("UB", dtype, 1, tile)]
        for _ in inputs:
            skip = (BANK_GROUP_SPAN // 2 - (tiles[-1].end - tiles[-1].address)) % BANK_GROUP_SPAN
            tiles.append(core.tile("UB", dtype, 1, tile, skip // 32 * 32 * avoid_conflicts))
        return tiles

    slots = [(lay_out(), core.relay("MTE2", "V"), core.relay("V", "MTE3")) for _ in range(buffers)]
    with core.below(VECTOR_CORE, cores):
        start, stop = (core.let("div", (VECTOR_CORE + n) * rows, cores) * columns for n in (0, 1))
        longest = ceil_div(rows, cores) * columns
        for number, slot in core.unrolled(ceil_div(longest, tile), buffers):
            (*sources, z), loaded, computed = slots[slot]
            offset = start + number * tile
            valid = None if rows % cores == longest % tile == 0 else stop - offset
            place = Window(result, dtype, offset, 1, tile, tile, valid_columns=valid)
            with loaded.on("MTE2"):
                for source, array in zip(sources, arrays, strict=True):
                    core.do("TLOAD", source, replace(place, tensor=array))
            with loaded.on("V"), computed.on("V"):
                compute(core, z, *sources)
            with computed.on("MTE3"):
                core.do("TSTORE", place, z)
    return build.program()
