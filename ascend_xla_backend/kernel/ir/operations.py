"""The tile dialect: the kinds of operation, and the operands and attribute that each takes.

An operation stands for the tile that it produces, so tiles are in static single assignment form.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Body, walk
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import BLOCK_BYTES
from ascend_xla_backend.program.scalars import Scalar, Variable

Shape = tuple[int, int]


class Kind(StrEnum):
    """What an operation does."""

    # Transfers to and from global memory, and to the scalar unit.
    LOAD = auto()
    STORE = auto()
    STORE_ADD = auto()  # an atomic addition
    PRINT = auto()  # reads how to format a line, and its values
    EXTRACT = auto()  # sets a variable from a 1x1 tile
    # New tiles.
    CONSTANT = auto()
    FILL = auto()
    # Elementwise operations. An operand may be a scalar, a row or a column.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAX = auto()
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    SHR_LOGICAL = auto()
    REM = auto()
    EQ = auto()  # a comparison gives a mask: a float32 tile of 0 and 1
    NE = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()  # the second operand where the mask is 1, and the third elsewhere
    ABS = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    CONVERT = auto()
    UNSIGNED = auto()  # the float16 value of a byte that has no sign
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    BROADCAST = auto()
    # Rearrangements.
    TRANSPOSE = auto()
    RESHAPE = auto()
    SLICE = auto()
    CONCAT = auto()
    # These take each run of columns to a run of another length.
    BITCAST = auto()
    UNPACK = auto()  # from a byte to the float16 values of its two signed halves
    PACK = auto()
    REPEAT = auto()  # repeats each column
    STRIDE = auto()  # keeps every second or fourth column, from the corner on
    # A position in these is an element's row times its tile's natural pitch, plus its column.
    GATHER = auto()  # from a table and positions
    SCATTER = auto()  # from values and positions. The rest of its result is zero
    # These make sorted runs of (key, position) pairs, in one row, as TSORT32 and TMRGSORT do.
    SORT = auto()
    MERGE = auto()
    # Reductions.
    SUM = auto()
    AMAX = auto()
    # The cube's work: a sum of products, one for each pair of factors, cast to the result's type.
    MATMUL = auto()  # from tiles to a tile
    STORE_MATMUL = auto()  # from tiles to a window
    GEMM = auto()  # from windows to a window
    # Waits until the group's three cores are all here. It is also a scheduling fence.
    BARRIER = auto()
    # A vector instruction of the Program, before its tiles have addresses.
    PTO = auto()
    SCRATCH = auto()  # the working space of such an instruction, which only the allocator makes


# Signatures, type rules and passes go by these sets, so a new kind must join those that it fits.
BINARY = frozenset({Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.MAX, Kind.MIN})
SHIFTS = frozenset({Kind.SHL, Kind.SHR, Kind.SHR_LOGICAL})
INTEGER_ONLY = frozenset({Kind.AND, Kind.OR, Kind.XOR, Kind.REM}) | SHIFTS
COMPARISONS = frozenset({Kind.EQ, Kind.NE, Kind.LT, Kind.LE})
ROUNDINGS = frozenset({Kind.FLOOR, Kind.CEIL, Kind.ROUND})
UNARY = (
    frozenset({Kind.ABS, Kind.EXP, Kind.LOG, Kind.SQRT, Kind.CONVERT, Kind.UNSIGNED}) | ROUNDINGS
)
ELEMENTWISE = BINARY | INTEGER_ONLY | COMPARISONS | UNARY | {Kind.SELECT, Kind.BROADCAST}
REDUCTIONS = frozenset({Kind.SUM, Kind.AMAX})
RESIZING = frozenset({Kind.BITCAST, Kind.UNPACK, Kind.PACK, Kind.REPEAT, Kind.STRIDE})
VIEWS = frozenset({Kind.SLICE, Kind.RESHAPE, Kind.BITCAST})  # these need no instruction
WRITES = frozenset(
    {Kind.STORE, Kind.STORE_ADD, Kind.STORE_MATMUL, Kind.GEMM}
)  # to their first operand
EFFECTS = WRITES | {Kind.EXTRACT, Kind.PRINT, Kind.BARRIER}  # these produce no tile


@dataclass(frozen=True)
class Along:
    """The axis of a concatenation or a reduction: 0 runs down the rows, and 1 along them."""

    axis: int


@dataclass(frozen=True)
class Corner:
    """The first row and column of a slice."""

    row: int
    column: int


@dataclass(frozen=True, eq=False)
class Elements:
    """The values of a constant."""

    array: np.ndarray


@dataclass(frozen=True)
class Transposed:
    """For each factor of a gemm, whether it is stored transposed."""

    flags: tuple[bool, ...]
    scale: float | None = None  # as in `Scale`


@dataclass(frozen=True)
class Scale:
    """The factor by which the Fixpipe multiplies a matmul's sum, before it rounds and saturates."""

    factor: float


@dataclass(frozen=True)
class Pto:
    """The instruction that was selected for an operation."""

    opcode: str  # a key of the Program's instruction table
    mode: str | None = None  # how it rounds or compares
    pitch: int | None = None  # of its result's rows, if they are padded more than they must be


Attribute = Along | Corner | Elements | Transposed | Scale | Pto


class OperandType(StrEnum):
    """What may stand in one place among an operation's operands."""

    TILE = auto()
    SCALAR = auto()
    VALUE = auto()  # a tile or a scalar
    WINDOW = auto()
    VARIABLE = auto()


@dataclass(frozen=True)
class OpSignature:
    """A kind's operands: `fixed`, and then `repeated` one or more times."""

    fixed: tuple[OperandType, ...] = ()
    repeated: tuple[OperandType, ...] = ()
    attribute: type[Attribute] | None = None
    is_attribute_optional: bool = False


_TILE = (OperandType.TILE,)
_VALUE = (OperandType.VALUE,)
_WINDOW = (OperandType.WINDOW,)

OP_SIGNATURES: dict[Kind, OpSignature] = {
    Kind.LOAD: OpSignature(_WINDOW),
    Kind.STORE: OpSignature(_WINDOW + _TILE),
    Kind.STORE_ADD: OpSignature(_WINDOW + _TILE),
    Kind.PRINT: OpSignature(2 * _WINDOW),
    Kind.EXTRACT: OpSignature((OperandType.VARIABLE, OperandType.TILE)),
    Kind.CONSTANT: OpSignature(attribute=Elements),
    Kind.FILL: OpSignature((OperandType.SCALAR,)),
    **dict.fromkeys(BINARY | INTEGER_ONLY | COMPARISONS, OpSignature(2 * _VALUE)),
    Kind.SELECT: OpSignature(3 * _VALUE),
    **dict.fromkeys(UNARY | {Kind.BROADCAST, Kind.TRANSPOSE, Kind.RESHAPE}, OpSignature(_TILE)),
    **dict.fromkeys(RESIZING - {Kind.STRIDE}, OpSignature(_TILE)),
    **dict.fromkeys((Kind.SLICE, Kind.STRIDE), OpSignature(_TILE, attribute=Corner)),
    **dict.fromkeys((Kind.GATHER, Kind.SCATTER, Kind.SORT), OpSignature(2 * _TILE)),
    Kind.MERGE: OpSignature((OperandType.TILE, OperandType.SCALAR)),
    Kind.CONCAT: OpSignature(repeated=_TILE, attribute=Along),
    **dict.fromkeys(REDUCTIONS, OpSignature(_TILE, attribute=Along)),
    Kind.MATMUL: OpSignature((), 2 * _TILE, Scale, is_attribute_optional=True),
    Kind.STORE_MATMUL: OpSignature(_WINDOW, 2 * _TILE, Scale, is_attribute_optional=True),
    Kind.GEMM: OpSignature(_WINDOW, repeated=2 * _WINDOW, attribute=Transposed),
    Kind.BARRIER: OpSignature(),
    Kind.PTO: OpSignature(repeated=_VALUE, attribute=Pto),
    Kind.SCRATCH: OpSignature(),
}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Op:
    """An operation, and the tile that it produces. An effect has the type of what it writes.

    The properties give its operands and its attribute with the types that its kind declares.
    """

    kind: Kind
    operands: tuple["Operand", ...]
    shape: Shape
    dtype: str
    attribute: Attribute | None = None
    source: Source | None = None

    def __repr__(self) -> str:
        return f"<{self.name} {self.shape[0]}x{self.shape[1]} {self.dtype}>"

    def with_operands(self, operands: Iterable["Operand"]) -> "Op":
        """A new operation that differs from this one only in its operands."""
        return Op(self.kind, tuple(operands), self.shape, self.dtype, self.attribute, self.source)

    @property
    def name(self) -> str:
        """What the text form calls it: its kind or, once that is selected, its instruction."""
        return self.opcode or self.kind.value

    # Operands

    @property
    def tiles(self) -> list["Op"]:
        """The operands that are tiles."""
        return [x for x in self.operands if isinstance(x, Op)]

    @property
    def values(self) -> list["Value"]:
        """The operands that are tiles or scalars."""
        return [x for x in self.operands if not isinstance(x, Window)]

    @property
    def windows(self) -> list[Window]:
        """The operands that are windows."""
        return [x for x in self.operands if isinstance(x, Window)]

    @property
    def input(self) -> "Op":
        """The one tile that it reads."""
        tile = self.operands[-1]
        assert isinstance(tile, Op), self
        return tile

    @property
    def window(self) -> Window:
        """The window that it loads or writes."""
        window = self.operands[0]
        assert isinstance(window, Window), self
        return window

    @property
    def target(self) -> Variable:
        """The variable that an `extract` sets."""
        target = self.operands[0]
        assert isinstance(target, Variable), self
        return target

    @property
    def written(self) -> Window | None:
        """The window that it writes, if there is one."""
        return self.window if self.kind in WRITES else None

    # Attributes

    @property
    def axis(self) -> int:
        assert isinstance(self.attribute, Along), self
        return self.attribute.axis

    @property
    def corner(self) -> Shape:
        assert isinstance(self.attribute, Corner), self
        return self.attribute.row, self.attribute.column

    @property
    def elements(self) -> np.ndarray:
        assert isinstance(self.attribute, Elements), self
        return self.attribute.array

    @property
    def transposed(self) -> tuple[bool, ...]:
        assert isinstance(self.attribute, Transposed), self
        return self.attribute.flags

    @property
    def scale(self) -> float | None:
        """The factor by which a matmul's or a gemm's sum is scaled, if it is."""
        if isinstance(self.attribute, Transposed):
            return self.attribute.scale
        return self.attribute.factor if isinstance(self.attribute, Scale) else None

    @property
    def pto(self) -> Pto:
        assert isinstance(self.attribute, Pto), self
        return self.attribute

    @property
    def opcode(self) -> str | None:
        """Its instruction, if one has been selected."""
        return self.attribute.opcode if isinstance(self.attribute, Pto) else None

    # Facts

    @property
    def base(self) -> "Op":
        """The tile that owns this one's bytes."""
        return self.input.base if self.kind in VIEWS else self

    @property
    def is_rematerialisable(self) -> bool:
        """Whether it is cheap, and gives the same tile wherever it stands."""
        if self.kind is Kind.LOAD:
            return self.window.tensor.read_only
        return self.kind in (Kind.CONSTANT, Kind.FILL) or self.opcode == "TEXPANDS"


Value = Op | Scalar
Operand = Op | Scalar | Window


def operations(body: Body[Op], *kinds: Kind) -> Iterator[Op]:
    """Yields a body's operations in program order: all of them, or those of the given kinds."""
    for statement in walk(body):
        if isinstance(statement, Op) and (not kinds or statement.kind in kinds):
            yield statement


def is_column(shape: Shape) -> bool:
    return shape[1] == 1 and shape[0] > 1


def broadcast_shape(tiles: Sequence[Op]) -> Shape:
    """The shape of an elementwise result."""
    return max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)


def spans(length: int, size: int) -> list[tuple[int, int]]:
    """The start and length of each piece, when `length` is split into pieces of `size`."""
    return [(start, min(size, length - start)) for start in range(0, length, size)]


def parts_of(concat: Op) -> Iterator[tuple[Shape, Op]]:
    """Yields each part of a concatenation, after the row and column at which it begins."""
    start = 0
    for part in concat.tiles:
        yield (start, 0) if concat.axis == 0 else (0, start), part
        start += part.shape[concat.axis]


def barrier(source: Source | None = None) -> Op:
    """A new barrier. It writes nothing, so its type is only a placeholder."""
    return Op(Kind.BARRIER, (), (1, 1), "f32", source=source)


def is_aligned(column: int, dtype: str) -> bool:
    """Whether vector instructions can address a tile from this column on."""
    return column * size_of(dtype) % BLOCK_BYTES == 0
