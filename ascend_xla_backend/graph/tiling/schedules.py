"""Proposes a kernel's block sizes, best first by the cost estimate, after any that was tuned."""

from collections.abc import Sequence

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.terms import DotTerm, LoadTerm
from ascend_xla_backend.graph.tiling.estimate import estimate
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.graph.tiling.stored import stored_choice
from ascend_xla_backend.graph.tiling.tilings import PerTiling, Tilings
from ascend_xla_backend.kernel.passes.schedule.gemm_tiling import LINE_BYTES
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.program import BLOCK_BYTES

TILINGS = 12  # offered to the tuner
SHORTLIST = 48  # the tilings whose matmuls are estimated as the kernel compiler would cut them up
MAX_VARIED = 4  # axes; the others take blocks of 1

Choice = Sequence[int]  # a block size for each tiled axis, then how many steps are in flight


def choices(loops: Loops, chip: Chip) -> list[Choice]:
    """Returns the schedules that are worth timing. The first is the default."""
    estimated = estimated_choices(loops, chip)
    stored = stored_choice(loops, chip)
    return [stored, *(x for x in estimated if x != stored)] if stored else estimated


def estimated_choices(loops: Loops, chip: Chip) -> list[Choice]:
    """Returns the best schedules by the estimate, best first."""
    tilings = _candidates(loops, chip)
    if loops.nest.terms_of(DotTerm):
        tilings = tilings.only(_ranked(estimate(tilings, is_exact=False))[:SHORTLIST])
    found: list[Choice] = []
    for number in _ranked(estimate(tilings))[:TILINGS]:
        blocks = [int(np.atleast_1d(tilings.sizes[axis])[number]) for axis in loops.tiled]
        pairs = zip(loops.tiled, blocks, strict=True)
        has_loop = any(n < x.size and x not in loops.nest.parallel for x, n in pairs)
        depths = (4, 8, 2) if has_loop or loops.nest.recurrence else (2, 1)
        found += [(*blocks, buffers) for buffers in depths[: 3 if loops.on_vector_cores else 1]]
    return found


def _candidates(loops: Loops, chip: Chip) -> Tilings:
    """Returns every combination of the block sizes that are worth estimating."""
    tiled = loops.tiled
    varied = {*tiled[-2:], *sorted(tiled[:-2], key=lambda x: -x.size)[: MAX_VARIED - 2]}
    options = [_options(axis, loops, chip) if axis in varied else [1] for axis in tiled]
    columns = [x.ravel().astype(float) for x in np.meshgrid(*options, indexing="ij")]
    sizes: dict[LoopAxis, PerTiling] = {axis: float(axis.size) for axis in loops.axes}
    sizes.update(zip(tiled, columns, strict=True))
    if recurrence := loops.nest.recurrence:
        sizes[recurrence.time] = 1.0
    return Tilings(loops, sizes, chip)


def _ranked(cycles: PerTiling) -> np.ndarray:
    return np.argsort(np.atleast_1d(cycles), kind="stable")


def _options(axis: LoopAxis, loops: Loops, chip: Chip) -> list[int]:
    """Returns an axis's block sizes: powers of two, and sizes that share it out evenly."""
    size = axis.size
    units = _units(axis, loops)
    groups = chip.groups
    shares = (2, 3, 4, 5, 6, 8, 12, ceil_div(groups, 2), groups, 2 * groups, 4 * groups)
    even = {ceil_div(size, n * unit) * unit for n in shares for unit in units}
    return sorted({size} | {n for n in even | {2**k for k in range(17)} if n < size})


def _units(axis: LoopAxis, loops: Loops) -> list[int]:
    """Returns the lengths of which an even share of an axis may be a multiple.

    A row that starts inside a 32-byte block is moved as whole lines of L2. The cube also gains by
    rows that start at half a line.
    """
    nest = loops.nest
    has_matmul = bool(nest.terms_of(DotTerm))
    if not (has_matmul or axis == loops.axes[-1]):
        return [1]
    accesses = [x.access for x in nest.terms_of(LoadTerm)] + [x.access for x in nest.stores]
    widths = [x.dtype.itemsize for x in accesses if axes_of(x.index)[-1:] == (axis,)]
    narrowest = min([2, *widths])
    units = [BLOCK_BYTES // narrowest]
    return [*units, LINE_BYTES // 2 // narrowest] if has_matmul else units
