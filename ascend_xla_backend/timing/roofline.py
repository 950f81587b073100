"""The roofline of the kernel that the user wrote, whatever the compiler has made of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.encode import arrays_of
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import CUBE_CYCLES, VECTOR_CYCLES, Program
from ascend_xla_backend.program.scalars import AffineExpr
from ascend_xla_backend.timing.engine import Simulation, SimulationResult


@dataclass(frozen=True)
class Roofline:
    """The time that each resource would need at its nominal peak, over the whole chip."""

    cube_us: float
    vector_us: float
    hbm_us: float


def roofline_of(
    simulation: Simulation, outcome: SimulationResult, transient: Collection[Tensor] = ()
) -> Roofline:
    """Returns a launch's roofline. Arrays that are `transient` need not pass through HBM.

    A Program that does not state its kernel's arithmetic is judged by its own instructions. They
    are also the upper limit, since the compiler folds some of what a kernel names away. They also
    serve for a launch that was extrapolated, whose arithmetic would take too long to count.
    """
    program = simulation.program
    chip = program.chip
    work = outcome.scale * outcome.counts * simulation.ideal_cycles
    cube, vector = (float(x.sum()) for x in np.split(work, [simulation.cube_statements]))
    if program.arithmetic and outcome.scale == 1:
        own = _own_cycles(program, simulation.values)
        cube = min(cube, own[CUBE_CYCLES])
        vector = min(vector, own[VECTOR_CYCLES])
    return Roofline(
        cube / chip.groups / chip.clock_mhz,
        vector / (2 * chip.groups) / chip.clock_mhz,
        own_bytes(program, outcome, transient) / chip.speeds.hbm_gb_per_s / 1000,
    )


def own_bytes(
    program: Program, outcome: SimulationResult, transient: Collection[Tensor] = ()
) -> int:
    """Counts the bytes of operands that a launch reads, and of results that it writes, once."""
    total = 0
    for tensor, moved in zip(arrays_of(program), outcome.arrays, strict=True):
        if tensor in transient:
            continue
        if tensor in program.operands:
            total += min(tensor.size, outcome.scale * min(moved["read"], moved["fetched"]))
        if tensor in program.results:
            total += min(tensor.size, outcome.scale * moved["written"])
    return int(total)


def _own_cycles(program: Program, values: Mapping[Tensor, np.ndarray]) -> dict[AffineExpr, int]:
    """Runs `program.arithmetic`. Its sums would overflow a variable, so they are added up here."""
    counting = Simulation(replace(program, groups=1, cube=program.arithmetic, vector=()), values)
    sums = {CUBE_CYCLES: 0, VECTOR_CYCLES: 0}
    for statement, count in zip(counting.statements, counting.run().counts.tolist(), strict=True):
        if isinstance(statement, Let) and statement.target in sums:
            [value] = statement.operands
            if isinstance(value, AffineExpr):
                sums[statement.target] += count * value.constant
    return sums
