"""Bank conflicts in the Unified Buffer, after the asc-devkit's bank_conflict_ub example.

Blocks of 32 bytes go round 16 bank groups, and each 64 KiB is another bank of every group.
"""

from itertools import combinations
from typing import NamedTuple

from ascend_xla_backend.program.program import BLOCK_BYTES

GROUPS = 16
BANK_BYTES = 2**16


class Stream(NamedTuple):
    """The blocks that one operand touches: `width` of them in each row, `pitch` bytes apart."""

    address: int
    pitch: int
    width: int

    def group(self, row: int) -> int:
        return (self.address + row * self.pitch) // BLOCK_BYTES % GROUPS

    def shares_group_with(self, other: "Stream", row: int) -> bool:
        ahead = (other.group(row) - self.group(row)) % GROUPS
        return ahead < self.width or GROUPS - ahead < other.width


def conflict_share(result: Stream, sources: list[Stream], rows: int) -> float:
    """Returns the share of repeats that take a second cycle.

    Two reads conflict in one group. A read and the write conflict in one bank, unless their blocks
    line up exactly.
    """
    beside = [x for x in sources if x.address // BANK_BYTES == result.address // BANK_BYTES]

    def conflicts(row: int) -> bool:
        return any(a.shares_group_with(b, row) for a, b in combinations(sources, 2)) or any(
            x.shares_group_with(result, row) and x.group(row) != result.group(row) for x in beside
        )

    period = 1 if len({x.pitch for x in (result, *sources)}) == 1 else min(rows, GROUPS)
    return sum(map(conflicts, range(period))) / period
