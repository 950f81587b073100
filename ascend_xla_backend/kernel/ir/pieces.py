"""The limits on a piece: a tile small enough that one instruction's operands fit the buffer."""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import size_of

MAX_ROWS = 128  # a machine instruction repeats at most 255 times, often once for each row
MIN_WIDTH = 256  # global memory moves long rows fastest
MAX_WIDTH = 2048  # a view may overhang its tile by a row, which must fit in the reserved bytes
PIECES_AT_ONCE = 5


def largest_tile(chip: Chip) -> int:
    """The most elements in a piece: a power of two, such that several of 32 bits fit at once."""
    most = chip.capacity("UB") // PIECES_AT_ONCE // size_of("f32")
    return 1 << (most.bit_length() - 1)
