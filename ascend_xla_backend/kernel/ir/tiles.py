"""Operations on tiles. An operation stands for the tile that it produces.

    load(window)  store(window, x)      transfers to and from global memory
    constant  fill(scalar)              `attribute` holds a constant's values
    extract(variable, x)                sets a scalar variable from a 1x1 tile
    add sub mul div max min (a, b)      elementwise; an operand may be a scalar, a row or a column
    and or xor shl shr rem (a, b)       on integers
    abs exp log sqrt convert floor ceil round (x)
    eq ne lt le (a, b)                  masks are float32 tiles of 0 and 1
    select(mask, a, b)
    broadcast(x)  transpose(x)  reshape(x)
    slice(x)                            `attribute` is the first row and column
    concat(x, ...)  sum(x)  amax(x)     `attribute` is the axis
    matmul(a, b, ...)                   a sum of products, one for each pair, cast to `dtype`
    gemm(window, a, b, ...)             the same, stored by the cube. After `hand_off` the factors
                                        are windows too, and `attribute` is a Request
    meet                                waits until the group's three cores are all here

After `legalise`, arithmetic is named by its PTO instruction.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ascend_xla_backend.errors import Source
from ascend_xla_backend.kernel.ir.variables import Body
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import AffineExpr, Index, Scalar

Shape = tuple[int, int]

BINARY = frozenset({"add", "sub", "mul", "div", "max", "min"})
INTEGER_ONLY = frozenset({"and", "or", "xor", "shl", "shr", "rem"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
UNARY = frozenset({"abs", "exp", "log", "sqrt", "convert", "floor", "ceil", "round"})
ELEMENTWISE = BINARY | INTEGER_ONLY | COMPARISONS | UNARY | {"select", "broadcast"}
REDUCTIONS = frozenset({"sum", "amax"})
VIEWS = frozenset({"slice", "reshape"})  # these need no instruction
CUBE_CALLS = frozenset({"gemm", "meet"})
EFFECTS = CUBE_CALLS | {"store", "extract"}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    operands: tuple[Any, ...]  # tiles, scalars and windows
    shape: Shape
    dtype: str
    attribute: Any = None
    source: Source | None = None

    def __repr__(self) -> str:
        return f"<{self.name} {self.shape[0]}x{self.shape[1]} {self.dtype}>"

    @property
    def tiles(self) -> list["Op"]:
        return [operand for operand in self.operands if isinstance(operand, Op)]

    @property
    def base(self) -> "Op":
        """The tile that owns this one's bytes."""
        return self.tiles[0].base if self.name in VIEWS else self

    @property
    def written(self) -> Window | None:
        return self.operands[0] if self.name in ("store", "gemm") else None

    @property
    def is_repeatable(self) -> bool:
        """Whether it is cheap, and gives the same tile wherever it stands."""
        if self.name == "load":
            return bool(self.operands[0].tensor.read_only)
        return self.name in ("constant", "fill", "TEXPANDS")


Value = Op | Scalar


class Request(NamedTuple):
    """How the vector cores ask the cube for a gemm."""

    transposed: tuple[bool, ...]  # which factors are stored so
    opens: bool = True  # it waits for a signal; otherwise the previous gemm's serves for both
    answers: bool = True  # the cube signals when it is done


@dataclass(frozen=True)
class Kernel:
    """`body` runs once for each point of the parallel axes, in any order and on any core."""

    name: str
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]  # one that is also an operand is updated in place
    prologue: Body  # reads the extents of a dynamic grid
    parallel: tuple[tuple[AffineExpr, Index], ...]  # each axis's variable and extent
    body: Body
    buffers: int  # how many steps may be in flight on a core


def spans(length: int, size: int) -> list[tuple[int, int]]:
    """The start and length of each piece, when `length` is cut into pieces of `size`."""
    return [(start, min(size, length - start)) for start in range(0, length, size)]
