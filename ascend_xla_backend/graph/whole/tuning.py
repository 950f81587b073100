"""Tunes the kernels that the tiler generates for a function, each alone, by the timing model."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax
from jax import Array

from ascend_xla_backend import calls
from ascend_xla_backend.checker.check import check_program
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.plan import FusedKernel, make_plan
from ascend_xla_backend.graph.tiling.schedules import Choice, estimated_choices
from ascend_xla_backend.graph.tiling.stored import KERNEL, fingerprint, shape_of
from ascend_xla_backend.graph.whole.jitted import Jitted
from ascend_xla_backend.graph.whole.kernels import KernelCompiler
from ascend_xla_backend.graph.whole.tile import all_regions, as_jaxpr
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.scalar_operands import missing_scalars
from ascend_xla_backend.timing.api import profile
from ascend_xla_backend.tuning.store import Entry, chip_key, save

MAX_TRIED = 17  # schedules beside the default, in the estimate's order
# A winner is stored only if it saves this share of the default's time, and this many microseconds.
LEAST_GAIN = 0.05
LEAST_GAIN_US = 0.25


class TunedKernel(NamedTuple):
    """A generated kernel's modelled time by default, and under the schedule that was stored."""

    name: str
    default_us: float
    time_us: float
    choice: Choice


def tune_generated(function: Jitted, *arguments: PyTree, store: Path) -> Iterator[TunedKernel]:
    """Times each generated kernel's schedules, and stores any that is clearly the fastest and safe.

    It passes over a kernel whose addresses or branches depend on data.
    """
    for kernel in _generated_kernels(function, *arguments):
        default, *others = estimated_choices(kernel.loops, kernel.chip)
        programs = {tuple(default): _compiled(kernel, default)}
        if missing_scalars(programs[tuple(default)]):
            continue
        for choice in others[:MAX_TRIED]:
            with suppress(AscendError):  # it does not fit
                programs[tuple(choice)] = _compiled(kernel, choice)
        times = {choice: profile(program).time_us for choice, program in programs.items()}
        default_us = times[tuple(default)]
        enough = default_us - max(LEAST_GAIN * default_us, LEAST_GAIN_US)
        ranked = (x for x in sorted(times, key=times.__getitem__) if times[x] <= enough)
        if best := next((x for x in ranked if not check_program(programs[x])), None):
            shape = shape_of(kernel.loops, kernel.chip)
            time_us = round(times[best], 2)
            save(Entry(KERNEL, shape, chip_key(kernel.chip), {"schedule": best}, time_us), store)
            yield TunedKernel(kernel.name, default_us, times[best], best)


def _generated_kernels(function: Jitted, *arguments: PyTree) -> list[FusedKernel]:
    rank_function, chip = function.rank_function(*arguments)
    compiler = KernelCompiler(chip)
    regions = {compiler.region_key(x): x for x in all_regions(rank_function.dataflow)}
    plans = (make_plan(as_jaxpr(region), chip, None) for region in regions.values())
    return list({fingerprint(x.loops): x for plan in plans for x in plan.kernels}.values())


def _compiled(kernel: FusedKernel, choice: Choice) -> Program:
    sources = kernel.loops.nest.sources

    def run(*arrays: Array) -> list[Array]:
        return list(kernel.run(dict(zip(sources, arrays, strict=True)), choice).values())

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in sources]
    [program] = calls.compile(run, *types, target=kernel.chip)
    return program
