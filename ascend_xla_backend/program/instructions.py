"""The instruction set: Huawei's Parallel Tile Operations (PTO), as far as the compiler emits them.

`_TABLE` is the one table, and `DEFINITIONS` has its rows by name. The parser and the exporter take
each instruction's name from it, the checker its legal forms and hazards, the allocator its first
form, the timing model its cost, and scripts/generate_opcodes.py the C++ opcodes.
It also holds the hardware's rules: `Overlap` here, and each row's requirements in limits.py.
docs/development.md lists what else a new instruction needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ascend_xla_backend.program import limits
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction, Operand, Tile

PIPES = {"cube": ("S", "MTE2", "MTE1", "M", "FIX", "MTE3"), "vector": ("S", "MTE2", "V", "MTE3")}
ALL_PIPES = (*PIPES["cube"], "V")
# The modes that an operand can name.
WORDS = {
    "compare": ("EQ", "NE", "LT", "LE", "GT", "GE"),
    "rounding": ("RINT", "TRUNC", "FLOOR", "CEIL"),
    "pattern": tuple(limits.PATTERN_STEPS),  # which of each four columns, the first on the right
}
# The instructions that touch no memory, with their operands.
SYNCHRONISATION = {
    "set_flag": ("pipe", "pipe", "id"),  # from, to
    "wait_flag": ("pipe", "pipe", "id"),
    "pipe_barrier": ("pipe",),  # or ALL
    "signal_core": ("pipe", "id"),  # from a vector core to its cube, or from the cube to both
    "wait_core": ("id",),
}


class Overlap(Enum):
    """Whether a later instruction on the same pipe may overtake this one, if no barrier stops it.

    The sources are the asc-devkit's pages on DataCopy and Mmad.
    """

    NEVER = auto()
    ALWAYS = auto()  # vector instructions, and transfers
    WHEN_SMALL = auto()  # a matmul whose result has fewer than SMALL_MATMUL fractals


SMALL_MATMUL = 10
_OVERLAPS = {"S": Overlap.NEVER, "MTE1": Overlap.NEVER, "M": Overlap.WHEN_SMALL}  # by pipe


@dataclass(frozen=True)
class Form:
    """One legal use of an instruction. The first operand is written, and the rest are read.

    An operand is `scalar`, `scale` (a constant float), `variable`, `tmp` (scratch in UB), `corner`
    (the row or column where a window of the source begins), a key of WORDS, or
    `PLACE:rc`, where r and c name its rows and
    columns: a letter has one value throughout. A mask has b bytes to a row. A `^` after it marks
    a tile that is stored transposed.
    """

    core: str
    pipe: str
    operands: tuple[str, ...]
    dtypes: frozenset[tuple[str, ...]]  # of the operands that have a place
    in_place: bool = False  # whether the result may take exactly the bytes of a source
    overlap: Overlap = Overlap.ALWAYS


class Expansion(Enum):
    """How the PTO headers expand a vector instruction. timing/expansion.py has each rule."""

    ELEMENTWISE = auto()
    DIVIDE_WITH_SCALAR = auto()
    FILL = auto()
    COPY = auto()
    CONVERT = auto()
    WITH_COLUMN = auto()
    WITH_ROW = auto()
    BROADCAST_COLUMN = auto()
    BROADCAST_ROW = auto()
    REDUCE_ROWS = auto()
    REDUCE_COLUMNS = auto()
    TRANSPOSE = auto()
    COMPARE = auto()
    SELECT = auto()
    GATHER = auto()
    GATHER_PATTERN = auto()
    SCATTER = auto()
    SORT = auto()
    MERGE = auto()


class VectorWork(NamedTuple):
    """What an instruction does on the vector unit. The chip's file prices the `operation`."""

    operation: str
    expansion: Expansion = Expansion.ELEMENTWISE


@dataclass(frozen=True)
class Definition:
    """One row of the instruction table."""

    name: str
    forms: Sequence[Form]
    work: VectorWork | None = None  # if it has a form on the V pipe
    same_as: str | None = None  # an instruction that differs only in an operand's shape
    one_pitch: bool = False  # whether PTO takes its whole tiles as one C++ type, with one pitch
    accumulates: bool = False  # whether it also reads its result
    is_atomic: bool = False  # whether it may share its result with others of its kind, in any order
    requires: tuple[limits.Requirement, ...] = ()
    pto: str | None = None  # the headers' function, if it has another name there
    # The type in which the headers take each tile's bytes, where that is not the tile's own. An i4
    # element is a byte that holds two.
    views: tuple[str | None, ...] = ()

    @property
    def opcode(self) -> str:
        """The instruction whose code the emulator runs for this one."""
        return self.same_as or self.name


_Types = Iterable[str | tuple[str, ...]]  # each a type for all operands, or one for each


def _form(core: str, pipe: str, operands: str, dtypes: _Types, in_place: bool = False) -> Form:
    placed = operands.count(":")
    legal = frozenset((each,) * placed if isinstance(each, str) else each for each in dtypes)
    return Form(
        core, pipe, tuple(operands.split()), legal, in_place, _OVERLAPS.get(pipe, Overlap.ALWAYS)
    )


def _vector(operands: str, dtypes: _Types) -> list[Form]:
    return [_form("vector", "V", operands, dtypes)]


def _in_place(operands: str, dtypes: _Types) -> list[Form]:
    return [_form("vector", "V", operands, dtypes, in_place=True)]


_FLOATS = ("f32", "f16")  # the vector unit has no bfloat16 or int8 arithmetic
_NUMBERS = (*_FLOATS, "i32")
_CUBE = (*_FLOATS, "bf16", "i8")
_EVERY = (*_NUMBERS, "bf16", "i16", "i8", "u8")
_WORDS = ("f32", "i32")
_PRODUCTS = [("i32" if dtype == "i8" else "f32", dtype, dtype) for dtype in _CUBE]
_NARROWINGS = [("f16", "f32"), ("bf16", "f32")]
_WIDENINGS = [("f32", "f16"), ("f32", "bf16"), ("f32", "i32"), ("f16", "i8")]
_CASTS = _WIDENINGS + [(source, result) for result, source in _WIDENINGS]
_CASTS += [("f32", "f32"), ("i32", "f16"), ("i32", "bf16")]  # the first rounds to whole numbers
_CASTS += [("f32", "i16"), ("f16", "i16"), ("i16", "f32"), ("i16", "i32")]
# The Fixpipe's scale has a mantissa of 10 bits.
_SCALINGS = [("f16", "i32"), ("i8", "i32"), ("i8", "f32")]

_LOAD = [
    _form("vector", "MTE2", "UB:rc GM:rc", _EVERY),
    _form("cube", "MTE2", "L1:rc GM:rc", _CUBE),
]
_STORE = [
    _form("vector", "MTE3", "GM:rc UB:rc", _EVERY),
    _form("cube", "FIX", "GM:rc L0C:rc", ["f32", "i32", *_NARROWINGS]),
]
_STORE_LIMITS = (limits.stride_fits_transfer, limits.short_cube_sides)
_MOVE = [*_vector("UB:rc UB:rc", _EVERY), _form("cube", "FIX", "L1:rc L0C:rc", _NARROWINGS)]
_EXTRACT = [
    _form("cube", "MTE1", f"{buffer}:rc {source}", _CUBE)
    for buffer in ("L0A", "L0B")
    for source in ("L1:rc", "L1:rc^", "L1:RC corner corner", "L1:RC^ corner corner")
]
_MATMUL = [_form("cube", "M", "L0C:mn L0A:mk L0B:kn", _PRODUCTS)]
_UNARY = _in_place("UB:rc UB:rc", _FLOATS)
_BINARY = _in_place("UB:rc UB:rc UB:rc", _NUMBERS)
_WITH_SCALAR = _in_place("UB:rc UB:rc scalar", _NUMBERS)
_BITWISE = _in_place("UB:rc UB:rc UB:rc", ["i32"])
_SHIFT = _in_place("UB:rc UB:rc scalar", ["i32"])
_DIVIDE = _in_place("UB:rc UB:rc UB:rc", _FLOATS)
_SCALAR_DIVIDE = _in_place("UB:rc UB:rc scalar", _FLOATS) + _in_place("UB:rc scalar UB:rc", _FLOATS)
# A mask has a bit for each element. Integers can be compared only for equality.
_COMPARE = _vector("UB:rb UB:rc scalar compare", [("u8", t) for t in _NUMBERS])
_SELECT = _vector(
    "UB:rc UB:rb UB:rc UB:rc tmp", [(t, "u8", t, t) for t in (*_NUMBERS, "bf16", "i16")]
)


def _cast(name: str, operands: str, dtypes: _Types) -> Definition:
    """Returns a row for TCVT. A result that is an integer saturates, and NaN gives 0."""
    return Definition(name, _vector(operands, dtypes), VectorWork("cast", Expansion.CONVERT))


def _shift(name: str) -> Definition:
    return Definition(name, _SHIFT, VectorWork("shift"), requires=(limits.count_within_a_word,))


def _with_lines(suffix: str, operation: str, dtypes: _Types) -> list[Definition]:
    """Returns the rows for an operation with a value for each row, and with one for each column."""
    with_column = _in_place("UB:rc UB:rc UB:r1^", dtypes)
    with_row = _in_place("UB:rc UB:rc UB:1c", dtypes)
    return [
        Definition(
            f"TROWEXPAND{suffix}",
            with_column,
            VectorWork(operation, Expansion.WITH_COLUMN),
            f"T{suffix}",
            requires=(limits.whole_batches,),
        ),
        Definition(
            f"TCOLEXPAND{suffix}",
            with_row,
            VectorWork(operation, Expansion.WITH_ROW),
            f"T{suffix}",
            one_pitch=True,
            requires=(limits.rows_fit_repeats,),
        ),
    ]


_TABLE = (
    # Data movement.
    Definition("GETVALUE", [_form("vector", "S", "variable UB:11", _WORDS)]),
    # A line of text, on the emulator alone: how to format it, and its values. It writes nothing.
    Definition("PRINT", [_form("vector", "S", "GM:1c GM:1C", [("u8", "i32")])]),
    Definition("TLOAD", _LOAD, requires=(limits.stride_fits_transfer,)),
    # It brings a window into L2 by passing it through a tile, as many rows at a time as that has.
    # What the tile then holds is unspecified, so the emulator loads only the first rows.
    Definition(
        "TPREFETCH",
        [_form("vector", "MTE2", "UB:rc GM:Rc", _EVERY)],
        same_as="TLOAD",
        requires=(limits.stride_fits_transfer,),
    ),
    Definition("TSTORE", _STORE, requires=_STORE_LIMITS),
    Definition(
        "TSTORE_ADD",
        [_form("vector", "MTE3", "GM:rc UB:rc", (*_NUMBERS, "bf16"))],
        accumulates=True,
        is_atomic=True,
        requires=(limits.stride_fits_transfer,),
        pto="TSTORE",
    ),
    Definition(
        "TSTORE_SCALED",
        [_form("cube", "FIX", "GM:rc L0C:rc scale", _SCALINGS)],
        requires=_STORE_LIMITS,
        pto="TSTORE",
    ),
    Definition("TEXTRACT", _EXTRACT),
    Definition("TMOV", _MOVE, VectorWork("copy", Expansion.COPY), one_pitch=True),
    Definition(
        "TTRANS",
        _vector("UB:cr UB:rc tmp", _EVERY),
        VectorWork("transpose", Expansion.TRANSPOSE),
        requires=(limits.whole_strips_fit,),
    ),
    # Conversions.
    _cast("TCVT", "UB:rc UB:rc rounding", _CASTS),
    replace(
        _cast("TCVT_UNSIGNED", "UB:rc UB:rc rounding", [("f16", "i8")]),
        pto="TCVT",
        views=(None, "u8"),
    ),
    replace(
        _cast("TCVT_UNPACK", "UB:rC UB:rc rounding", [("f16", "i8")]),
        requires=(limits.twice_as_wide, limits.whole_int4_repeats),
        pto="TCVT",
        views=(None, "i4"),
    ),
    replace(
        _cast("TCVT_PACK", "UB:rc UB:rC rounding", [("i8", "f16")]),
        requires=(limits.half_as_wide, limits.whole_int4_repeats),
        pto="TCVT",
        views=("i4", None),
    ),
    # Gathers and scatters. A position is a row times the pitch, plus a column.
    Definition(
        "TGATHER",
        _vector("UB:rc UB:RC UB:rc", [(t, t, "i32") for t in _WORDS]),
        VectorWork("gather", Expansion.GATHER),
        requires=(limits.separate_result,),
    ),
    Definition(
        "TGATHER_PATTERN",
        _vector("UB:1c UB:1C pattern", _WORDS),
        VectorWork("gather_pattern", Expansion.GATHER_PATTERN),
        requires=(limits.whole_patterns, limits.separate_result),
        pto="TGATHER",
    ),
    Definition(  # it sets the rest of its result to zero
        "TSCATTER",
        _vector("UB:RC UB:rc UB:rc", [(t, t, "i32") for t in _WORDS]),
        VectorWork("fill", Expansion.SCATTER),
        requires=(limits.separate_result,),
    ),
    # Stable sorting, largest first, of pairs: the bits of a float32 key, and then a position.
    Definition(
        "TSORT32",
        _vector("UB:1C UB:1c UB:1c", [("i32", "f32", "i32")]),
        VectorWork("sort", Expansion.SORT),
        requires=(limits.twice_as_wide, limits.whole_runs, limits.separate_result),
        views=("f32", None, "u32"),
    ),
    Definition(  # the scalar is the number of pairs in each sorted run
        "TMRGSORT",
        _vector("UB:1c UB:1c scalar", ["i32"]),
        VectorWork("merge", Expansion.MERGE),
        requires=(limits.whole_merges, limits.separate_result),
        views=("f32", "f32"),
    ),
    # The cube.
    Definition("TMATMUL", _MATMUL, requires=(limits.short_cube_sides,)),
    Definition("TMATMUL_ACC", _MATMUL, accumulates=True, requires=(limits.short_cube_sides,)),
    # Elementwise, on one tile or two.
    Definition("TEXP", _UNARY, VectorWork("exp")),
    Definition("TLOG", _UNARY, VectorWork("log")),
    Definition("TSQRT", _UNARY, VectorWork("sqrt")),
    Definition("TABS", _UNARY, VectorWork("abs"), one_pitch=True),
    Definition("TADD", _BINARY, VectorWork("add"), one_pitch=True),
    Definition("TSUB", _BINARY, VectorWork("add"), one_pitch=True),
    Definition("TMUL", _BINARY, VectorWork("multiply"), one_pitch=True),
    Definition("TDIV", _DIVIDE, VectorWork("divide"), one_pitch=True),
    Definition("TMAX", _BINARY, VectorWork("max"), one_pitch=True),
    Definition("TMIN", _BINARY, VectorWork("max"), one_pitch=True),
    Definition("TAND", _BITWISE, VectorWork("bitwise"), one_pitch=True, views=("i16",) * 3),
    Definition("TOR", _BITWISE, VectorWork("bitwise"), one_pitch=True, views=("i16",) * 3),
    Definition(
        "TCMPS",
        _COMPARE,
        VectorWork("compare", Expansion.COMPARE),
        requires=(limits.equality_for_integers,),
    ),
    Definition("TSEL", _SELECT, VectorWork("select", Expansion.SELECT), one_pitch=True),
    # With a scalar.
    Definition("TADDS", _WITH_SCALAR, VectorWork("add_scalar"), "TADD"),
    Definition("TMULS", _WITH_SCALAR, VectorWork("multiply_by_scalar"), "TMUL"),
    Definition("TDIVS", _SCALAR_DIVIDE, VectorWork("divide", Expansion.DIVIDE_WITH_SCALAR), "TDIV"),
    Definition("TMAXS", _WITH_SCALAR, VectorWork("max"), "TMAX"),
    Definition("TMINS", _WITH_SCALAR, VectorWork("max"), "TMIN"),
    _shift("TSHLS"),
    _shift("TSHRS"),
    replace(_shift("TSHRS_LOGICAL"), pto="TSHRS", views=("u32", "u32")),
    # With a value for each row, or for each column.
    *_with_lines("ADD", "add", _NUMBERS),
    *_with_lines("SUB", "add", _NUMBERS),
    *_with_lines("MUL", "multiply", _NUMBERS),
    *_with_lines("DIV", "divide", _FLOATS),
    *_with_lines("MAX", "max", _NUMBERS),
    *_with_lines("MIN", "max", _NUMBERS),
    # Broadcasts.
    Definition(
        "TEXPANDS", _vector("UB:rc scalar", (*_NUMBERS, "i16")), VectorWork("fill", Expansion.FILL)
    ),
    Definition(
        "TROWEXPAND",
        _vector("UB:rc UB:r1", _EVERY),
        VectorWork("fill", Expansion.BROADCAST_COLUMN),
        "TEXPANDS",
    ),
    Definition(
        "TCOLEXPAND",
        _vector("UB:rc UB:1c", _EVERY),
        VectorWork("copy", Expansion.BROADCAST_ROW),
        "TEXPANDS",
    ),
    # Reductions.
    Definition(
        "TROWSUM", _vector("UB:r1^ UB:rc tmp", _NUMBERS), VectorWork("add", Expansion.REDUCE_ROWS)
    ),
    Definition(
        "TROWMAX", _vector("UB:r1^ UB:rc tmp", _FLOATS), VectorWork("max", Expansion.REDUCE_ROWS)
    ),
    Definition(
        "TCOLSUM", _vector("UB:1c UB:rc tmp", _NUMBERS), VectorWork("add", Expansion.REDUCE_COLUMNS)
    ),
    Definition(
        "TCOLMAX", _vector("UB:1c UB:rc", _FLOATS), VectorWork("max", Expansion.REDUCE_COLUMNS)
    ),
)

DEFINITIONS = {definition.name: definition for definition in _TABLE}
# Two of the table's columns.
INSTRUCTIONS = {definition.name: definition.forms for definition in _TABLE}
ONE_PITCH = frozenset(definition.name for definition in _TABLE if definition.one_pitch)


def place_of(operand: Operand) -> str | None:
    """Returns the buffer that holds an operand, GM for global memory, or None for a scalar."""
    if isinstance(operand, Tile):
        return operand.buffer
    return "GM" if isinstance(operand, Window) else None


def _fits(operand: Operand, wanted: str) -> bool:
    place = "UB" if wanted == "tmp" else wanted.partition(":")[0] if ":" in wanted else None
    transposed = isinstance(operand, Tile) and operand.transposed
    return place_of(operand) == place and transposed == wanted.endswith("^")


def form_of(instruction: Instruction) -> Form | None:
    """Returns the form whose operands lie where this instruction's do."""
    for form in INSTRUCTIONS.get(instruction.name, ()):
        same_count = len(form.operands) == len(instruction.operands)
        if same_count and all(map(_fits, instruction.operands, form.operands)):
            return form
    return None


def accesses(instruction: Instruction, form: Form) -> list[tuple[Tile | Window, bool]]:
    """Lists the memory that an instruction touches, and whether it writes there."""
    pairs = enumerate(zip(instruction.operands, form.operands, strict=True))
    has_result = instruction.name != "PRINT"
    return [
        (operand, (has_result and number == 0) or wanted == "tmp")
        for number, (operand, wanted) in pairs
        if isinstance(operand, Tile | Window)
    ]


def finishes_late(instruction: Instruction) -> bool:
    """Whether a later instruction on its pipe needs a barrier to be sure that it has finished."""
    form = form_of(instruction)
    if form is None or form.overlap is not Overlap.WHEN_SMALL:
        return form is not None and form.overlap is Overlap.ALWAYS
    rows, columns = instruction.tiles[0].shape
    return ceil_div(rows, 16) * ceil_div(columns, 16) < SMALL_MATMUL


def is_atomic(instruction: Instruction) -> bool:
    """Whether others of its kind may update the same bytes, with nothing to order them."""
    return instruction.name in DEFINITIONS and DEFINITIONS[instruction.name].is_atomic


def pipe_of(instruction: Instruction) -> str:
    """Returns the pipe that runs a legal instruction."""
    name = instruction.name
    operands = instruction.operands
    if name == "wait_core" or operands == ("ALL",):
        return "S"  # these stop all issue
    if name in SYNCHRONISATION:
        return str(operands[1 if name == "wait_flag" else 0])
    form = form_of(instruction)
    assert form is not None, "the Program has not been checked"
    return form.pipe
