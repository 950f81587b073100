"""Times the probes on a card."""

import logging
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import sqrt
from multiprocessing.pool import ThreadPool

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import BuildError
from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.acl.build import build_library
from ascend_xla_backend.runtime.acl.measure import measure_us
from ascend_xla_backend.validation.families import rebuild
from ascend_xla_backend.validation.kernels.probes import empty
from ascend_xla_backend.validation.rows import Row

logger = logging.getLogger(__name__)

CHAIN = 32  # launches of an empty kernel that are timed together, since one is so short
_MAX_COMPILERS = 16
_MEDIAN_ERROR = 1.2533  # the standard error of a median, over that of a mean
_DEVIATIONS = 1.4826  # a standard deviation, over the median absolute deviation


def measure_rows(rows: Sequence[Row], chip: Chip, repeats: int) -> Iterator[Row]:
    """Yields each row with the median of its times, or with no time if it does not build.

    A time leaves out what a call costs however many launches it has, such as a graph's start.
    """
    programs = [rebuild(row, chip).program for row in rows]
    chains = [_chain(x, 1 if x.cube or x.vector else CHAIN) for x in programs]
    idle = [_chain(empty(chip, 1), launches) for launches in (1, CHAIN)]
    _build_all([*idle, *chains])
    alone, chained = (statistics.median(_times(x, repeats)) for x in idle)
    overhead = max(0, (CHAIN * alone - chained) / (CHAIN - 1))
    for row, chain in zip(rows, chains, strict=True):
        try:
            times = [(time - overhead) / len(chain.steps) for time in _times(chain, repeats)]
        except BuildError as error:
            logger.warning("%s is left out. %s", row.id, error.problem)
            yield row
            continue
        median = statistics.median(times)
        deviation = _DEVIATIONS * statistics.median(abs(time - median) for time in times)
        uncertainty = _MEDIAN_ERROR * deviation / sqrt(repeats)
        # A clock that is too coarse, or broken, can leave no time at all.
        time = round(median, 4) if median >= 1e-4 else None
        yield replace(row, time_us=time, uncertainty_us=round(uncertainty, 4))


def _chain(program: Program, launches: int) -> Executable:
    once = as_executable(program)
    return replace(once, steps=once.steps * launches)


def _build_all(executables: Sequence[Executable]) -> None:
    """Fills the cache of libraries, several at a time, so that no compiler runs during a timing."""

    def build(executable: Executable) -> None:
        with suppress(BuildError):  # it is raised again when that kernel's turn comes
            build_library({executable.name: executable})

    first, *others = executables
    build_library({first.name: first})
    with ThreadPool(min(os.cpu_count() or 1, _MAX_COMPILERS)) as pool:
        pool.map(build, others, chunksize=1)


def _times(executable: Executable, repeats: int) -> list[float]:
    zeros = [np.zeros(x.shape, NUMPY[x.dtype]) for x in executable.arguments]
    return measure_us(executable, zeros, repeats)
