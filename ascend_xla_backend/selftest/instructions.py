"""The rungs that try single instructions.

They are assembled by hand, on one core, with a barrier after every step. So the kernel compiler
plays no part, and each instruction has a result of its own, which bears its name.
"""

from dataclasses import replace
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.limits import SORT_RUN
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Operand, Tile
from ascend_xla_backend.selftest.cases import Case, Values, distinct, uniform, whole
from ascend_xla_backend.validation.assembler import VECTOR_CORE, Assembler, transposed

_ROWS = 16
_COLUMNS = 72  # a whole repeat and a masked one, in 32-bit words


class _Step(NamedTuple):
    name: str
    operands: tuple[Operand, ...]


class _Bench:
    """Collects the steps of one Program, and the operands that they load."""

    def __init__(self, name: str, chip: Chip) -> None:
        self._build = Assembler(name, chip, 1)
        self._values: list[Values] = []
        self._results: list[str] = []
        self._vector: list[_Step] = []
        self._cube: list[_Step] = []

    def operand(self, values: Values) -> Window:
        self._values.append(values)
        return self._build.operand(f"x{len(self._values)}", values.dtype, *values.shape).whole()

    def result(self, label: str, dtype: str, rows: int, columns: int) -> Window:
        self._results.append(label)
        name = f"{label.lower()}_{len(self._results)}"
        return self._build.result(name, dtype, rows, columns).whole()

    def tile(self, dtype: str, rows: int = _ROWS, columns: int = _COLUMNS) -> Tile:
        return self._build.vector.tile("UB", dtype, rows, columns)

    def on_vector(self, name: str, *operands: Operand) -> None:
        self._vector.append(_Step(name, operands))

    def on_cube(self, name: str, *operands: Operand) -> None:
        self._cube.append(_Step(name, operands))

    def load(self, values: Values) -> Tile:
        tile = self.tile(values.dtype, *values.shape)
        self.on_vector("TLOAD", tile, self.operand(values))
        return tile

    def store(self, label: str, tile: Tile) -> None:
        stored = transposed(tile) if tile.transposed else tile
        self.on_vector("TSTORE", self.result(label, tile.dtype, *stored.shape), stored)

    def apply(self, name: str, result: Tile, *sources: Operand) -> Tile:
        """Runs an instruction, and stores its result."""
        self.on_vector(name, result, *sources)
        self.store(name, result)
        return result

    def product(self, a: Values, b: Values, is_b_transposed: bool = False) -> Tile:
        """Multiplies two operands on the cube, and returns the accumulator."""
        cube = self._build.cube
        factors = []
        for values, buffer in ((a, "L0A"), (b, "L0B")):
            held = cube.tile("L1", values.dtype, *values.shape)
            self.on_cube("TLOAD", held, self.operand(values))
            if is_b_transposed and buffer == "L0B":
                held = transposed(held)
            factors.append(cube.tile(buffer, values.dtype, *held.shape))
            self.on_cube("TEXTRACT", factors[-1], held)
        dtype = "i32" if a.dtype == "i8" else "f32"
        total = cube.tile("L0C", dtype, factors[0].rows, factors[1].columns)
        self.on_cube("TMATMUL", total, *factors)
        return total

    def accumulate_again(self) -> None:
        """Adds the last product to its accumulator once more."""
        self.on_cube("TMATMUL_ACC", *self._cube[-1].operands)

    def store_product(self, label: str, total: Tile, dtype: str = "") -> None:
        self.on_cube("TSTORE", self.result(label, dtype or total.dtype, *total.shape), total)

    def case(self, tolerance: float = 0) -> Case:
        vector = self._build.vector
        if self._vector:
            with vector.below(VECTOR_CORE, 1):
                for step in self._vector:
                    vector.do(step.name, *step.operands)
                    vector.do("pipe_barrier", "ALL")
        for step in self._cube:
            self._build.cube.do(step.name, *step.operands)
            self._build.cube.do("pipe_barrier", "ALL")
        return Case(self._build.program(), self._values, tolerance)


def copy(chip: Chip) -> Case:
    bench = _Bench("copy", chip)
    bench.store("copy", bench.load(uniform("f32", _ROWS, 64)))
    return bench.case()


def arithmetic(chip: Chip) -> Case:
    bench = _Bench("arithmetic", chip)
    x = bench.load(uniform("f32", _ROWS, _COLUMNS))
    y = bench.load(uniform("f32", _ROWS, _COLUMNS, low=0.5))
    z = bench.tile("f32")
    for name in ("TADD", "TSUB", "TMUL", "TDIV", "TMAX", "TMIN"):
        bench.apply(name, z, x, y)
    for name in ("TADDS", "TMULS", "TDIVS", "TMAXS"):
        bench.apply(name, z, x, 0.75)
    for name in ("TEXP", "TLOG", "TSQRT", "TABS"):
        bench.apply(name, z, y if name in ("TLOG", "TSQRT") else x)
    return bench.case(tolerance=1e-4)


def masks(chip: Chip) -> Case:
    bench = _Bench("masks", chip)
    x, y = (bench.load(whole("f32", _ROWS, 128)) for _ in range(2))
    z = bench.tile("f32", _ROWS, 128)
    mask = bench.tile("u8", _ROWS, 128 // 8)
    scratch = bench.tile("u8", 1, 32)
    for mode in ("LT", "EQ"):
        bench.apply("TCMPS", mask, x, 1.0, mode)
        bench.apply("TSEL", z, mask, x, y, scratch)
    return bench.case()


def integers(chip: Chip) -> Case:
    bench = _Bench("integers", chip)
    x, y = (bench.load(whole("i32", _ROWS, _COLUMNS, low=-(2**15), high=2**15)) for _ in range(2))
    z = bench.tile("i32")
    for name in ("TADD", "TMUL", "TMAX", "TAND", "TOR"):
        bench.apply(name, z, x, y)
    for name in ("TSHLS", "TSHRS", "TSHRS_LOGICAL"):
        bench.apply(name, z, x, 5)
    return bench.case()


def conversions(chip: Chip) -> Case:
    """The values go past int8's range, where the export asks for saturation."""
    bench = _Bench("conversions", chip)
    x = bench.load(uniform("f32", _ROWS, _COLUMNS, low=-200, high=200))
    halves = bench.apply("TCVT", bench.tile("f16"), x, "RINT")
    brains = bench.apply("TCVT", bench.tile("bf16"), x, "RINT")
    words = bench.apply("TCVT", bench.tile("i32"), x, "TRUNC")
    for source in (halves, brains, words):
        bench.apply("TCVT", bench.tile("f32"), source, "RINT")
    bench.apply("TCVT", bench.tile("f32"), x, "FLOOR")
    narrow = bench.apply("TCVT", bench.tile("i8"), halves, "RINT")
    bench.apply("TCVT", bench.tile("f16"), narrow, "RINT")
    return bench.case()


def reductions(chip: Chip) -> Case:
    bench = _Bench("reductions", chip)
    x = bench.load(whole("f32", _ROWS, _COLUMNS, low=-99, high=99))
    scratch = bench.tile("f32")
    column = transposed(bench.tile("f32", 1, _ROWS))
    row = bench.tile("f32", 1)
    bench.apply("TROWSUM", column, x, scratch)
    bench.apply("TROWMAX", column, x, scratch)
    bench.apply("TCOLSUM", row, x, scratch)
    bench.apply("TCOLMAX", row, x)
    return bench.case()


def broadcasts(chip: Chip) -> Case:
    bench = _Bench("broadcasts", chip)
    x = bench.load(whole("f32", _ROWS, _COLUMNS, low=-99, high=99))
    row = bench.load(whole("f32", 1, _COLUMNS))
    column = transposed(bench.load(whole("f32", 1, _ROWS)))
    z = bench.tile("f32")
    bench.apply("TEXPANDS", z, 1.5)
    bench.apply("TCOLEXPAND", z, row)
    bench.apply("TROWEXPAND", z, replace(x, columns=1))
    bench.apply("TCOLEXPANDMUL", z, x, row)
    bench.apply("TROWEXPANDMUL", z, x, column)
    turned, scratch = (bench.tile("f32", _COLUMNS, _ROWS) for _ in range(2))
    bench.apply("TTRANS", turned, x, scratch)
    return bench.case()


def cube(chip: Chip) -> Case:
    bench = _Bench("cube", chip)
    for dtype in ("f16", "bf16", "i8"):
        total = bench.product(whole(dtype, 32, 64), whole(dtype, 64, 96))
        bench.store_product(f"product_{dtype}", total)
    total = bench.product(whole("f16", 32, 64), whole("f16", 48, 64), is_b_transposed=True)
    bench.store_product("transposed", total)
    total = bench.product(whole("f16", 20, 40), whole("f16", 40, 24))
    bench.accumulate_again()
    bench.store_product("accumulated", total)
    bench.store_product("narrowed", total, "f16")
    return bench.case()


def float32_cube(chip: Chip) -> Case:
    """Padding K to 8 and to 16 agree on the first product, and on no other."""
    bench = _Bench("float32_cube", chip)
    for depth in (32, 24, 8, 5):
        total = bench.product(uniform("f32", 48, depth), uniform("f32", depth, 32))
        bench.store_product(f"k_{depth}", total)
    return bench.case(tolerance=1e-4)


def scaled_store(chip: Chip) -> Case:
    """The int8 results go past their range, and the scale is exact in the Fixpipe's 19 bits."""
    bench = _Bench("scaled_store", chip)
    for source, result in (("i8", "f16"), ("i8", "i8"), ("f16", "i8")):
        factors = whole(source, 32, 32, low=-9, high=9), whole(source, 32, 64, low=-9, high=9)
        total = bench.product(*factors)
        stored = bench.result(f"{total.dtype}_to_{result}", result, *total.shape)
        bench.on_cube("TSTORE_SCALED", stored, total, 0.375)
    return bench.case()


def int4(chip: Chip) -> Case:
    bench = _Bench("int4", chip)
    for pairs in (32, 128):  # less than a repeat, and several
        packed = bench.load(whole("i8", _ROWS, pairs, low=-128, high=127))
        bench.apply("TCVT_UNPACK", bench.tile("f16", _ROWS, 2 * pairs), packed, "RINT")
        halves = bench.load(whole("f16", _ROWS, 2 * pairs, low=-10, high=10))
        bench.apply("TCVT_PACK", bench.tile("i8", _ROWS, pairs), halves, "RINT")
    return bench.case()


def sort(chip: Chip) -> Case:
    """The second set of keys has ties, which the emulator leaves in their order."""
    bench = _Bench("sort", chip)
    for keys in (distinct("f32", 1, 256), whole("f32", 1, 256)):
        sources = bench.load(keys), bench.load(distinct("i32", 1, 256))
        runs = bench.apply("TSORT32", bench.tile("i32", 1, 512), *sources)
        bench.apply("TMRGSORT", bench.tile("i32", 1, 512), runs, SORT_RUN)
    return bench.case()


def gather(chip: Chip) -> Case:
    bench = _Bench("gather", chip)
    table = bench.load(uniform("f32", 4, 64))
    positions = bench.load(distinct("i32", 4, 64))
    z = bench.tile("f32", 4, 64)
    bench.apply("TGATHER", z, table, positions)
    bench.apply("TSCATTER", z, table, positions)
    line = bench.load(uniform("f32", 1, 256))
    bench.apply("TGATHER_PATTERN", bench.tile("f32", 1, 128), line, "P1010")
    bench.apply("TGATHER_PATTERN", bench.tile("f32", 1, 64), line, "P0100")
    return bench.case()


def atomic_add(chip: Chip) -> Case:
    """The plain store at the end must not add as well."""
    bench = _Bench("atomic_add", chip)
    x, y = (bench.load(whole("f32", _ROWS, _COLUMNS)) for _ in range(2))
    total = bench.result("TSTORE_ADD", "f32", _ROWS, _COLUMNS)
    bench.on_vector("TSTORE", total, x)
    bench.on_vector("TSTORE_ADD", total, y)
    replaced = bench.result("TSTORE", "f32", _ROWS, _COLUMNS)
    bench.on_vector("TSTORE", replaced, x)
    bench.on_vector("TSTORE", replaced, y)
    return bench.case()


def prefetch(chip: Chip) -> Case:
    """A prefetch passes through a tile of a few rows, and must leave the next tile alone."""
    bench = _Bench("prefetch", chip)
    passage = bench.tile("f32", 4, 128)
    neighbour = bench.load(uniform("f32", _ROWS, 128))
    array = bench.operand(uniform("f32", 30, 128))
    bench.on_vector("TPREFETCH", passage, array)
    loaded = bench.tile("f32", *array.shape)
    bench.on_vector("TLOAD", loaded, array)
    bench.store("prefetched", loaded)
    bench.store("neighbour", neighbour)
    return bench.case()
