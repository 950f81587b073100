"""C1: kernels that each repeat one thing, so that their time shows what that thing costs.

They are built to run on a card: they pass the checker, and read nothing that they have not set.
"""

from dataclasses import dataclass
from typing import Literal

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.instructions import DEFINITIONS
from ascend_xla_backend.program.limits import SORT_RUN
from ascend_xla_backend.program.program import GROUP, Operand, Program, Tile, natural_pitch
from ascend_xla_backend.program.scalars import Index
from ascend_xla_backend.timing.banks import BANK_BYTES
from ascend_xla_backend.validation.assembler import (
    VECTOR_CORE,
    Assembler,
    Core,
    require_multiple,
    window,
)

COPIES = 8  # of a loop's body, so that the loop's own scalar code counts for little
ROW_ELEMENTS = 256  # of the array that a transfer uses. In float16, a row is one line of L2
MAX_TILE_BYTES = 2**15
# Where an instruction's tiles lie in UB. The result has its own bank, and the first two sources are
# half a round of the bank groups apart, so no repeat meets a conflict.
_ADDRESSES = (0, BANK_BYTES, BANK_BYTES + MAX_TILE_BYTES + 256, 2 * BANK_BYTES + 512, 2**15)
_DIVIDEND = 1_000_003

Cores = Literal["1 vector core", "all vector cores", "all cores"]


def empty(chip: Chip, groups: int) -> Program:
    """Builds a launch that does nothing."""
    return Assembler("empty", chip, groups).program()


def signals(chip: Chip, times: int) -> Program:
    """Builds a cube core and its vector cores that signal each other in turn."""
    build = Assembler("signals", chip, 1)
    for _ in build.cube.loop(times):
        build.cube.do("signal_core", "FIX", 0)
        build.cube.do("wait_core", 1)
    for _ in build.vector.loop(times):
        build.vector.do("wait_core", 0)
        build.vector.do("signal_core", "MTE3", 1)
    return build.program()


def vector_loop(
    chip: Chip, name: str, shape: tuple[int, int], times: int, burst: int, divisions: int
) -> Program:
    """Builds `times` rounds on one vector core: `burst` instructions, and then scalar divisions.

    Each division needs the one before, and the last quotient is stored, so no compiler drops them.
    """
    build = Assembler(name.lower(), chip, 1)
    core = build.vector
    result = build.result("y", "i32", 1, 8)
    operands = _vector_operands(name, *shape)
    with core.below(VECTOR_CORE, 1):
        for tile in operands[1:]:
            if isinstance(tile, Tile):
                _set_up(core, tile)
        quotient = core.let("copy", 0)
        for _ in core.unrolled(times, 1 if divisions or burst > 1 else COPIES):
            for _ in core.unrolled(burst, COPIES):
                core.do(name, *operands)
            for _ in core.unrolled(divisions, COPIES):
                core.assign(quotient, core.let("div", quotient + _DIVIDEND, GROUP + 3))
        last = Tile("UB", 0, "i32", 1, 8, 8)
        with core.in_sequence():
            core.do("TEXPANDS", last, quotient)
            core.do("TSTORE", result.whole(), last)
    return build.program()


def _set_up(core: Core, tile: Tile) -> None:
    """Fills a tile with ones, or with zeros if it holds positions or a mask."""
    lines, _ = tile.stored_shape
    words = tile.pitch * size_of(tile.dtype) // 4
    dtype, value = ("f32", 1.0) if tile.dtype == "f32" else ("i32", 0)
    core.do("TEXPANDS", Tile("UB", tile.address, dtype, lines, words, words), value)


def _vector_operands(name: str, rows: int, columns: int) -> list[Operand]:
    """Returns operands for an instruction whose largest source has this shape, in 32-bit words."""
    addresses = iter(_ADDRESSES)

    def tile(
        dtype: str = "f32", height: int = rows, width: int = columns, is_column: bool = False
    ) -> Tile:
        pitch = natural_pitch(height if is_column else width, dtype)
        made = Tile("UB", next(addresses), dtype, height, width, pitch, is_column)
        if made.end - made.address > MAX_TILE_BYTES:
            raise AscendError(f"a tile of {name} is over {MAX_TILE_BYTES >> 10} KiB.")
        return made

    match name:
        case "TCVT":
            return [tile("f16"), tile(), "RINT"]
        case "TCMPS":
            return [tile("u8", width=ceil_div(columns, 8)), tile(), 1.0, "LT"]
        case "TSEL":
            return [
                tile(),
                tile("u8", width=ceil_div(columns, 8)),
                tile(),
                tile(),
                tile("u8", 1, 32),
            ]
        case "TROWSUM" | "TROWMAX":
            return [tile(width=1, is_column=True), tile(), tile()]
        case "TROWEXPAND":
            return [tile(), tile(width=1)]
        case "TROWEXPANDADD":
            return [tile(), tile(), tile(width=1, is_column=True)]
        case "TCOLEXPAND":
            return [tile(), tile(height=1)]
        case "TCOLMAX":
            return [tile(height=1), tile()]
        case "TTRANS":
            return [tile("f32", columns, rows), tile(), tile("f32", columns, rows)]
        case "TGATHER":
            return [tile(), tile(), tile("i32")]
        case "TGATHER_PATTERN":
            return [tile(width=columns // 2), tile(), "P0101"]
        case "TSORT32":
            return [tile("i32", width=2 * columns), tile(), tile("i32")]
        case "TMRGSORT":
            return [tile("i32"), tile("i32"), SORT_RUN]
    form = DEFINITIONS[name].forms[0] if name in DEFINITIONS else None
    if not form or not set(form.operands) <= {"UB:rc", "scalar"}:
        raise AscendError(f"{name} has not been rebuilt as a loop of one instruction.")
    dtype, scalar = ("f32", 1.0) if any("f32" in x for x in form.dtypes) else ("i32", 1)
    return [scalar if kind == "scalar" else tile(dtype) for kind in form.operands]


def cube_loop(chip: Chip, step: str, shape: tuple[int, int, int], times: int) -> Program:
    """Builds one float16 product of (M, N, K) on one cube core, which repeats one of its steps.

    `step` is `l1_to_l0a`, `l1_to_l0b`, `matmul`, `l0c_to_l1` or `l0c_to_gm`.
    """
    m, n, k = shape
    build = Assembler(step, chip, 1)
    core = build.cube
    a = build.operand("a", "f16", m, k)
    b = build.operand("b", "f16", k, n)
    c = build.result("c", "f32", m, n)
    held = [core.tile("L1", "f16", *sides) for sides in ((m, k), (k, n), (m, n))]
    left = core.tile("L0A", "f16", m, k)
    right = core.tile("L0B", "f16", k, n)
    total = core.tile("L0C", "f32", m, n)
    steps: dict[str, tuple[str, *tuple[Operand, ...]]] = {
        "load_a": ("TLOAD", held[0], a.whole()),
        "load_b": ("TLOAD", held[1], b.whole()),
        "l1_to_l0a": ("TEXTRACT", left, held[0]),
        "l1_to_l0b": ("TEXTRACT", right, held[1]),
        "matmul": ("TMATMUL", total, left, right),
        "l0c_to_l1": ("TMOV", held[2], total),
        "l0c_to_gm": ("TSTORE", c.whole(), total),
    }
    with core.in_sequence():
        for instruction in steps.values():
            core.do(*instruction)
    for _ in core.unrolled(times, COPIES):
        core.do(*steps[step])
        if step.startswith("l0c"):
            core.do("pipe_barrier", "FIX")
    return build.program()


@dataclass(frozen=True)
class Traffic:
    """How cores go round the tiles of an array.

    Attributes:
        tiles: How many each core has to itself, or else how many they all share.
        times: The transfers that each core makes.
        in_flight: The transfers between two barriers.
    """

    cores: Cores
    tiles: int
    is_shared: bool
    times: int
    in_flight: int


def transfers(chip: Chip, is_store: bool, shape: tuple[int, int], traffic: Traffic) -> Program:
    """Builds loads or stores of float16 tiles, and nothing else."""
    require_multiple("the count of transfers", traffic.times, traffic.in_flight)
    if shape[1] > ROW_ELEMENTS:
        raise AscendError(f"a tile may have up to {ROW_ELEMENTS} columns.")
    if is_store and (traffic.is_shared or traffic.cores == "all cores"):
        raise AscendError("only vector cores store, and each to tiles of its own.")
    groups = 1 if traffic.cores == "1 vector core" else chip.groups
    vectors = 1 if traffic.cores == "1 vector core" else 2 * groups
    cores = vectors + groups * (traffic.cores == "all cores")
    build = Assembler("stores" if is_store else "loads", chip, groups)
    height = traffic.tiles * (1 if traffic.is_shared else cores) * shape[0]
    array = (build.result if is_store else build.operand)("x", "f16", height, ROW_ELEMENTS)

    def emit(core: Core, buffer: str, number: Index) -> None:
        slots = [core.tile(buffer, "f16", *shape) for _ in range(traffic.in_flight)]
        if is_store:
            for slot in slots:
                core.do("TEXPANDS", slot, 0.0)
            core.order("V", "MTE3")
        start = number * (traffic.tiles // cores) if traffic.is_shared else 0
        first = 0 if traffic.is_shared else number * traffic.tiles
        for done in core.loop(traffic.times, step=traffic.in_flight):
            for count, slot in enumerate(slots):
                tile = first + core.let("rem", start + done + count, traffic.tiles)
                place = window(array, tile * shape[0], 0, shape)
                if is_store:
                    core.do("TSTORE", place, slot)
                else:
                    core.do("TLOAD", slot, place)
            core.do("pipe_barrier", "MTE3" if is_store else "MTE2")

    with build.vector.below(VECTOR_CORE, vectors):
        emit(build.vector, "UB", VECTOR_CORE)
    if traffic.cores == "all cores":
        emit(build.cube, "L1", GROUP + vectors)
    return build.program()
