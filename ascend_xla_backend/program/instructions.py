"""The instruction set: PTO on the A2 and A3, as far as the compiler emits it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Instruction, Tile

PIPES = {"cube": ("S", "MTE2", "MTE1", "M", "FIX", "MTE3"), "vector": ("S", "MTE2", "V", "MTE3")}
ALL_PIPES = (*PIPES["cube"], "V")
WORDS = {
    "compare": ("EQ", "NE", "LT", "LE", "GT", "GE"),
    "rounding": ("RINT", "TRUNC", "FLOOR", "CEIL"),
}
# The operands of what has no tiles.
SYNCHRONISATION = {
    "set_flag": ("pipe", "pipe", "id"),  # from, to
    "wait_flag": ("pipe", "pipe", "id"),
    "pipe_barrier": ("pipe",),  # or ALL
    "signal_core": ("pipe", "id"),  # from a vector core to its cube, or from the cube to both
    "wait_core": ("id",),
}


@dataclass(frozen=True)
class Form:
    """One legal use of an instruction. The first operand is written, and the rest are read.

    An operand is `scalar`, `variable`, `tmp` (scratch in UB), `corner` (the row or column where a
    window of the source begins), a key of WORDS, or `PLACE:rc`, where r and c name its rows and
    columns: a letter has one value throughout. A mask has b bytes to a row. A `^` after it marks
    a tile that is stored transposed.
    """

    core: str
    pipe: str
    operands: tuple[str, ...]
    dtypes: frozenset[tuple[str, ...]]  # of the operands that have a place
    in_place: bool = False  # whether the result may take exactly the bytes of a source


def _same(dtypes: Iterable[str], count: int) -> list[tuple[str, ...]]:
    return [(dtype,) * count for dtype in dtypes]


def _form(core: str, pipe: str, operands: str, dtypes: Any, in_place: bool = False) -> Form:
    """`dtypes` is a list of combinations, or a tuple of types that all operands share."""
    legal = dtypes if isinstance(dtypes, list) else _same(dtypes, operands.count(":"))
    return Form(core, pipe, tuple(operands.split()), frozenset(legal), in_place)


def _vector(
    names: str, operands: str, dtypes: Any, in_place: bool = False
) -> dict[str, list[Form]]:
    return {name: [_form("vector", "V", operands, dtypes, in_place)] for name in names.split()}


_F = ("f32", "f16")  # the vector unit has no bfloat16 or int8 arithmetic
_FI = (*_F, "i32")
_CUBE = (*_F, "bf16", "i8")
_ANY = (*_FI, "bf16", "i8", "u8")
_PRODUCTS = [("i32" if dtype == "i8" else "f32", dtype, dtype) for dtype in _CUBE]
_NARROWINGS = [("f16", "f32"), ("bf16", "f32")]
_CASTS = [("f32", "f16"), ("f32", "bf16"), ("f32", "i32"), ("f16", "i8")]

INSTRUCTIONS: dict[str, list[Form]] = {
    "TLOAD": [
        _form("vector", "MTE2", "UB:rc GM:rc", _ANY),
        _form("cube", "MTE2", "L1:rc GM:rc", _CUBE),
    ],
    "TSTORE": [
        _form("vector", "MTE3", "GM:rc UB:rc", _ANY),
        _form("cube", "FIX", "GM:rc L0C:rc", _same(("f32", "i32"), 2) + _NARROWINGS),
    ],
    "TEXTRACT": [
        _form("cube", "MTE1", f"{buffer}:rc {source}", _CUBE)
        for buffer in ("L0A", "L0B")
        for source in ("L1:rc", "L1:rc^", "L1:RC corner corner", "L1:RC^ corner corner")
    ],
    "TMATMUL": [_form("cube", "M", "L0C:mn L0A:mk L0B:kn", _PRODUCTS)],
    "TMATMUL_ACC": [_form("cube", "M", "L0C:mn L0A:mk L0B:kn", _PRODUCTS)],
    "GETVALUE": [_form("vector", "S", "variable UB:11", ("f32", "i32"))],
    **_vector("TADD TSUB TMUL TMAX TMIN", "UB:rc UB:rc UB:rc", _FI, True),
    **_vector("TDIV", "UB:rc UB:rc UB:rc", _F, True),
    **_vector("TADDS TMULS TMAXS TMINS", "UB:rc UB:rc scalar", _FI, True),
    "TDIVS": [
        _form("vector", "V", operands, _F, True)
        for operands in ("UB:rc UB:rc scalar", "UB:rc scalar UB:rc")
    ],
    **_vector("TEXP TLOG TSQRT TABS", "UB:rc UB:rc", _F, True),
    **_vector("TCVT", "UB:rc UB:rc rounding", _CASTS + [(b, a) for a, b in _CASTS]),
    "TMOV": [
        _form("vector", "V", "UB:rc UB:rc", _ANY),
        _form("cube", "FIX", "L1:rc L0C:rc", _NARROWINGS),
    ],
    **_vector("TEXPANDS", "UB:rc scalar", _FI),
    **_vector("TROWSUM", "UB:r1^ UB:rc tmp", _FI),
    **_vector("TROWMAX", "UB:r1^ UB:rc tmp", _F),
    **_vector("TCOLSUM", "UB:1c UB:rc tmp", _FI),
    **_vector("TCOLMAX", "UB:1c UB:rc", _F),
    **_vector(
        "TROWEXPANDADD TROWEXPANDSUB TROWEXPANDMUL TROWEXPANDDIV", "UB:rc UB:rc UB:r1^", _F, True
    ),
    **_vector(
        "TCOLEXPANDADD TCOLEXPANDSUB TCOLEXPANDMUL TCOLEXPANDDIV", "UB:rc UB:rc UB:1c", _F, True
    ),
    **_vector("TROWEXPAND", "UB:rc UB:r1", _ANY),
    **_vector("TCOLEXPAND", "UB:rc UB:1c", _ANY),
    **_vector("TTRANS", "UB:cr UB:rc tmp", _ANY),
    # A mask has a bit for each element. Integers can be compared only for equality.
    **_vector("TCMPS", "UB:rb UB:rc scalar compare", [("u8", t) for t in _FI]),
    **_vector(
        "TSEL", "UB:rc UB:rb UB:rc UB:rc tmp", [(t, "u8", t, t) for t in (*_FI, "bf16")], False
    ),
}
# These take their whole-tile operands as one C++ type, and so with one pitch.
ONE_PITCH = frozenset("TADD TSUB TMUL TDIV TMAX TMIN TABS TSEL TMOV".split())


def place_of(operand: object) -> str | None:
    if isinstance(operand, Tile):
        return operand.buffer
    return "GM" if isinstance(operand, Window) else None


def _fits(operand: object, wanted: str) -> bool:
    place = "UB" if wanted == "tmp" else wanted.partition(":")[0] if ":" in wanted else None
    transposed = isinstance(operand, Tile) and operand.transposed
    return place_of(operand) == place and transposed == wanted.endswith("^")


def form_of(instruction: Instruction) -> Form | None:
    """The form whose operands lie where this instruction's do."""
    for form in INSTRUCTIONS.get(instruction.name, ()):
        same_count = len(form.operands) == len(instruction.operands)
        if same_count and all(map(_fits, instruction.operands, form.operands)):
            return form
    return None


def accesses(instruction: Instruction, form: Form) -> list[tuple[Tile | Window, bool]]:
    """The memory that an instruction touches, and whether it writes there."""
    pairs = enumerate(zip(instruction.operands, form.operands, strict=True))
    return [(x, number == 0 or wanted == "tmp") for number, (x, wanted) in pairs if place_of(x)]


def pipe_of(instruction: Instruction) -> str:
    name, operands = instruction.name, instruction.operands
    if name == "wait_core" or operands == ("ALL",):
        return "S"  # these stop all issue
    if name in SYNCHRONISATION:
        return str(operands[1 if name == "wait_flag" else 0])
    form = form_of(instruction)
    assert form is not None, "the Program has not been checked"
    return form.pipe
