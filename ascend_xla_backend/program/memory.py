"""Arrays in global memory (GM), rectangular windows on them, and tiles in a core's buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.scalars import Index, Scalar, substitute

Role = Literal["input", "output", "constant", "workspace", "temporary", "resident"]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in global memory.

    An output may start as one of the inputs. A workspace belongs to one core group. A temporary is
    a part of the workspace that is written whole before each time it is read. One that only the
    cube touches may be resident in its L1 instead.
    """

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray | None = None  # a constant's values, or an operand's if tracing knew them
    is_pinned: bool = False  # scratch that should stay in the Unified Buffer, if it can

    @property
    def read_only(self) -> bool:
        return self.role in ("input", "constant")

    @property
    def size(self) -> int:
        """The size in bytes."""
        return int(np.prod(self.shape, dtype=np.int64)) * size_of(self.dtype)

    def whole(self) -> "Window":
        rows, columns = self.shape
        return Window(self, self.dtype, 0, rows, columns, columns)


@dataclass(frozen=True)
class Window:
    """A rectangle of an array: `rows` runs of `columns` elements.

    `offset` and `stride` count elements. A window that may hang over its array's edge has a valid
    extent: the rows or columns left before that edge. Only those are transferred, and none if the
    extent is not positive.

    `margins` are for the checker alone. Each says how far the kernel's index stays inside its block
    along one axis, and must not be negative if anything is transferred.
    """

    tensor: Tensor
    dtype: str
    offset: Index
    rows: int
    columns: int
    stride: int
    valid_rows: Index | None = None
    valid_columns: Index | None = None
    margins: tuple[Index, ...] = field(default=(), compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def is_whole(self) -> bool:
        return self.valid_rows is None and self.valid_columns is None

    @property
    def valid_extent(self) -> tuple[Index, Index]:
        """The valid rows and columns. Along an axis that cannot overhang, they are its own."""
        rows = self.rows if self.valid_rows is None else self.valid_rows
        columns = self.columns if self.valid_columns is None else self.valid_columns
        return rows, columns

    def part(self, row: Index, column: Index, rows: int, columns: int) -> "Window":
        return replace(
            self,
            offset=self.offset + row * self.stride + column,
            rows=rows,
            columns=columns,
            valid_rows=None if self.valid_rows is None else self.valid_rows - row,
            valid_columns=None if self.valid_columns is None else self.valid_columns - column,
        )

    def substituted(self, replacements: Mapping[str, Scalar]) -> "Window":
        """This window with some of its variables replaced."""

        def extent(valid: Index | None) -> Index | None:
            return None if valid is None else substitute(valid, replacements)

        margins = (substitute(margin, replacements) for margin in self.margins)
        return replace(
            self,
            margins=tuple(x for x in margins if not isinstance(x, int) or x < 0),
            offset=substitute(self.offset, replacements),
            valid_rows=extent(self.valid_rows),
            valid_columns=extent(self.valid_columns),
        )

    def continues_into(self, other: "Window", axis: int) -> bool:
        """Whether `other` is what comes next, below this window (axis 0) or to its right."""
        corner = (self.rows, 0) if axis == 0 else (0, self.columns)
        following = self.part(*corner, *other.shape)
        return (
            self.shape[1 - axis] == other.shape[1 - axis]
            and replace(following, stride=other.stride) == other
            and (self.stride == other.stride or (self.rows, axis) == (1, 1))
        )

    def lengthened(self, axis: int, length: int) -> "Window":
        if axis == 0:
            return replace(self, rows=length)
        return replace(self, columns=length, stride=length if self.rows == 1 else self.stride)

    def as_row(self) -> "Window | None":
        """This column as a row, if its elements are adjacent."""
        if self.columns != 1 or self.stride != 1 or self.rows == 1:
            return None
        return Window(
            self.tensor, self.dtype, self.offset, 1, self.rows, self.rows,
            valid_rows=self.valid_columns, valid_columns=self.valid_rows, margins=self.margins,
        )  # fmt: skip

    def may_overlap(self, other: "Window") -> bool:
        """Whether the two may share a byte. It errs towards yes."""
        if self.tensor is not other.tensor:
            return False
        terms, start, end = self._bytes
        other_terms, other_start, other_end = other._bytes
        if terms != other_terms:
            return True
        if end <= other_start or other_end <= start:
            return False
        if (self.stride, self.dtype) != (other.stride, other.dtype) or self.stride == 0:
            return True
        column = (other_start - start) // size_of(self.dtype) % self.stride
        return column < self.columns or column + other.columns > self.stride

    @cached_property
    def _bytes(self) -> tuple[tuple[tuple[str, int], ...], int, int]:
        """The variable part of the address, and the range of bytes beyond that."""
        address = self.offset * size_of(self.dtype)
        terms = () if isinstance(address, int) else address.terms
        start = address if isinstance(address, int) else address.constant
        span = ((self.rows - 1) * self.stride + self.columns) * size_of(self.dtype)
        return terms, start, start + span


@dataclass(frozen=True)
class Tile:
    """A matrix in an on-core buffer. Rows lie `pitch` elements apart, or columns if transposed."""

    buffer: str
    address: int
    dtype: str
    rows: int
    columns: int
    pitch: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The number of lines in memory, and the elements in each."""
        return (self.columns, self.rows) if self.transposed else self.shape

    @property
    def end(self) -> int:
        """The address after its last byte."""
        lines, length = self.stored_shape
        return self.address + ((lines - 1) * self.pitch + length) * size_of(self.dtype)

    def may_overlap(self, other: "Tile") -> bool:
        return self.buffer == other.buffer and self.address < other.end and other.address < self.end


def temporary(shape: tuple[int, int], dtype: str) -> Window:
    """Returns the whole of a new temporary array."""
    return Tensor("temporary", "temporary", dtype, shape).whole()


def constant_window(values: np.ndarray, dtype: str) -> Window:
    """Returns the whole of a new constant array."""
    return Tensor("constant", "constant", dtype, values.shape, values).whole()
