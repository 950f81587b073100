"""Proposes a kernel's block sizes, best first by the cost estimate. The tuner times them."""

from collections.abc import Sequence

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.terms import DotTerm
from ascend_xla_backend.graph.tiling.estimate import PerTiling, estimate
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.program.dtypes import ceil_div

TILINGS = 12  # offered to the tuner
MAX_VARIED = 4  # axes; the others take blocks of 1

Choice = Sequence[int]  # a block size for each tiled axis, then how many steps are in flight


def choices(loops: Loops, chip: Chip) -> list[Choice]:
    """Returns the schedules that are worth timing. The first is the default."""
    tiled = loops.tiled
    varied = {*tiled[-2:], *sorted(tiled[:-2], key=lambda x: -x.size)[: MAX_VARIED - 2]}
    options = [_options(axis, loops, chip) if axis in varied else [1] for axis in tiled]
    columns = [x.ravel().astype(float) for x in np.meshgrid(*options, indexing="ij")]
    sizes: dict[LoopAxis, PerTiling] = {axis: float(axis.size) for axis in loops.axes}
    sizes.update(zip(tiled, columns, strict=True))
    if recurrence := loops.nest.recurrence:
        sizes[recurrence.time] = 1.0
    best = np.argsort(np.atleast_1d(estimate(loops, sizes, chip)), kind="stable")[:TILINGS]

    found: list[Choice] = []
    for blocks in (tuple(int(column[n]) for column in columns) for n in best):
        pairs = zip(tiled, blocks, strict=True)
        has_loop = recurrence or any(n < x.size and x not in loops.nest.parallel for x, n in pairs)
        depths = (4, 8, 2) if has_loop else (2, 1)
        found += [(*blocks, buffers) for buffers in depths[: 3 if loops.on_vector_cores else 1]]
    return found


def _options(axis: LoopAxis, loops: Loops, chip: Chip) -> list[int]:
    """Returns an axis's block sizes: powers of two, and sizes that share it out evenly."""
    size = axis.size
    unit = 16 if axis == loops.axes[-1] or loops.nest.terms_of(DotTerm) else 1
    shares = (2, 3, 4, 5, chip.groups, 2 * chip.groups, 4 * chip.groups)
    even = {ceil_div(size, n * unit) * unit for n in shares}
    return sorted({size} | {n for n in even | {2**k for k in range(17)} if n < size})
