"""Tells when two core groups do the same thing to different data, so that one walk serves for both.

A group's flags, and its races on its own memories, depend only on the statements that its cores
issue and on its addresses in the workspace. Those on a result depend also on which of its accesses
share bytes. So if each two are the same region or are apart, the regions' places do not matter.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ascend_xla_backend.checker.ledger import Region
from ascend_xla_backend.checker.ordering import Touch
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Instruction


@dataclass
class RegionUse:
    """What a group does to one region of a result."""

    statement: Let | Instruction  # the first that touches it
    writes: bool = False
    places: list[tuple[int, int]] = field(default_factory=list)  # each access's core and number


@dataclass
class GroupPattern:
    """A record of what one group's three cores issue."""

    digests: list[int] = field(default_factory=lambda: [0, 0, 0])
    counts: list[int] = field(default_factory=lambda: [0, 0, 0])
    uses: dict[tuple[Tensor, Region], RegionUse] = field(default_factory=dict)

    def add(self, core: int, statement: Let | Instruction, touches: list[Touch]) -> None:
        """Records a statement, with its accesses to the global memory that can change."""
        self.digests[core] = hash((self.digests[core], id(statement)))
        for tensor, region, writes in touches:
            assert isinstance(tensor, Tensor)
            if tensor.role == "workspace":
                self.digests[core] = hash((self.digests[core], region))
                continue
            use = self.uses.setdefault((tensor, region), RegionUse(statement))
            use.writes |= writes
            use.places.append((core, self.counts[core]))
        self.counts[core] += 1

    @property
    def key(self) -> Hashable:
        """What equal patterns share."""
        sharing = frozenset(frozenset(use.places) for use in self.uses.values())
        return tuple(self.digests), hash(sharing)
