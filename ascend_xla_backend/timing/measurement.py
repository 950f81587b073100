"""The time of a Program or an Executable on a card, which no model has a part in."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ascend_xla_backend.checking import check
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import Scalars, controlling_values
from ascend_xla_backend.program.steps import Buffer
from ascend_xla_backend.runtime.acl.measure import measure_us
from ascend_xla_backend.runtime.emulator.unrolling import argument_leaves

REPEATS = 20


@dataclass(frozen=True, repr=False)
class Measurement:
    """The times of some runs on a card, each between two events on its stream. L2 is warm."""

    program: Program | Executable
    times_us: tuple[float, ...]

    @property
    def time_us(self) -> float:
        """The median."""
        return statistics.median(self.times_us)

    def __str__(self) -> str:
        program = self.program
        if isinstance(program, Program):
            extent = f"on {program.groups} of {program.chip.groups} core groups"
        else:
            extent = (
                f"for {len(program.launches)} launches and {len(program.collectives)} collectives"
            )
        return (
            f"{program.name} on the {program.chip.base}: {self.time_us:,.1f} us measured, {extent}"
            f"\nThat is the median of {len(self.times_us)} runs on a warm L2, from "
            f"{min(self.times_us):,.1f} to {max(self.times_us):,.1f} us."
        )

    def __repr__(self) -> str:
        return f"<Measurement of {self.program.name}: {self.time_us:.1f} us measured>"


def measure(program: Program | Executable, given: PyTree = None) -> Measurement:
    """Times code on the card, unless the checker refuses it, since that could hang the card.

    `given` is as for `profile`. Of the arrays that it lacks, floats are random and integers zero.
    """
    if isinstance(program, Program):
        controlling_values(program, given)  # refuses to make up any of those
        known = _operands_given(program, given)
        arrays: Sequence[Tensor | Buffer] = program.operands
    else:
        known = argument_leaves(program, given)
        arrays = program.arguments
    random = np.random.default_rng(0)
    operands = [
        _made_up(array, random) if x is None or isinstance(x, jax.ShapeDtypeStruct) else x
        for array, x in zip(arrays, known, strict=True)
    ]
    for diagnostic in check(program, operands):
        if diagnostic.severity == "error":
            problem = f"{program.name} is not safe to run on a card. {diagnostic}"
            raise AscendError(problem, fix="Mend it, or give the integers that control it.")
    return Measurement(program, tuple(measure_us(program, operands, REPEATS)))


def measurement_data(measurement: Measurement) -> dict[str, Json]:
    """Returns a measurement as `--json` gives it."""
    program = measurement.program
    if isinstance(program, Program):
        names: dict[str, Json] = {"kernel": program.name, "groups": program.groups}
    else:
        names = {"executable": program.name, "launches": len(program.launches)}
    times: dict[str, Json] = {"time_us": measurement.time_us, "times_us": measurement.times_us}
    return {**names, "chip": program.chip.base, "timing": "measured", **times}


def _operands_given(program: Program, scalars: Scalars | None) -> list[np.ndarray | None]:
    if not isinstance(scalars, Mapping):
        names = (x.name for x in program.operands)
        scalars = dict(zip(names, () if scalars is None else scalars, strict=False))
    values = (x.data if scalars.get(x.name) is None else scalars[x.name] for x in program.operands)
    return [
        None if value is None else np.asarray(value, NUMPY[x.dtype])
        for x, value in zip(program.operands, values, strict=True)
    ]


def _made_up(array: Tensor | Buffer, random: np.random.Generator) -> np.ndarray:
    if array.dtype not in FLOATS:
        return np.zeros(array.shape, NUMPY[array.dtype])
    return np.asarray(2 * random.random(array.shape, np.float32) - 1, NUMPY[array.dtype])
