"""Many tilings of one kernel, held as arrays so that they are all estimated at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.tiling.loops import Loops

PerTiling = np.ndarray | float  # an entry for each tiling, or one number for them all


@dataclass(frozen=True)
class Tilings:
    """The block size along each of a kernel's axes."""

    loops: Loops
    sizes: Mapping[LoopAxis, PerTiling]
    chip: Chip

    @cached_property
    def steps(self) -> PerTiling:
        """The steps of the grid."""
        return product(map(self.trip_count, self.loops.nest.parallel))

    def trip_count(self, axis: LoopAxis) -> PerTiling:
        return np.ceil(axis.size / self.sizes[axis])

    def elements(self, axes: Iterable[LoopAxis]) -> PerTiling:
        """Returns the size of a block along some axes."""
        return product(self.sizes[axis] for axis in axes)

    def only(self, numbers: np.ndarray) -> "Tilings":
        """Returns some of the tilings, in the order given."""
        sizes = self.sizes.items()
        return replace(
            self, sizes={a: x[numbers] if isinstance(x, np.ndarray) else x for a, x in sizes}
        )


def product(values: Iterable[PerTiling]) -> PerTiling:
    return prod(values, start=1.0)
