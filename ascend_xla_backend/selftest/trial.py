"""The process of one rung: `python -m ascend_xla_backend.selftest.trial RUNG RUNS FILE`."""

import faulthandler
import sys
from collections.abc import Iterator, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

from ascend_xla_backend.chip import Chip, extend_chip, shipped_chip
from ascend_xla_backend.errors import AscendError, BuildError, DeviceFault, DeviceTimeout
from ascend_xla_backend.exporter.library import as_executable
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.acl import graphs
from ascend_xla_backend.runtime.acl.build import build_library
from ascend_xla_backend.runtime.acl.runtime import AclRuntime, acl_runtime
from ascend_xla_backend.runtime.emulator.launch import Emulator
from ascend_xla_backend.runtime.host import HostMemory, as_bytes
from ascend_xla_backend.runtime.protocol import Loaded
from ascend_xla_backend.selftest.cases import Case
from ascend_xla_backend.selftest.finding import CardFacts, Finding, Outcome, Stage
from ascend_xla_backend.selftest.ladder import RUNGS, Rung

SHOWN = 6  # of a result's differing elements
_GRAPH_RUNS = 3  # the second captures a graph, and the third only replays it
_COPIED_BYTES = 2**20
_OUTCOMES: dict[type[AscendError], Outcome] = {
    BuildError: Outcome.COMPILE_FAILURE,
    DeviceFault: Outcome.FAULT,
    DeviceTimeout: Outcome.HANG,
}


def chip_of(card: CardFacts) -> Chip:
    """Returns the chip to compile for. A virtual device may offer only some of its cores."""
    chip = shipped_chip(card.chip)
    if card.cube_cores >= chip.groups:
        return chip
    return extend_chip(f"{chip.name}-part", chip.name, {"groups": card.cube_cores})


def draw_operands(case: Case, run: int, rank: int = 0) -> list[np.ndarray]:
    random = np.random.default_rng([run, rank])
    return [x.draw(random) for x in case.operands]


class Trial:
    """Takes a rung through its stages, and records each before it begins."""

    def __init__(self, rung: Rung, runs: int, path: Path) -> None:
        self._rung = rung
        self._runs = max(runs, _GRAPH_RUNS) if rung.uses_graphs else runs
        self._path = path
        self._finding = Finding()

    def perform(self) -> None:
        try:
            self._enter(Stage.OPENING)
            runtime = acl_runtime()
            card = runtime.card
            facts = CardFacts(
                chip=card.chip.name, cube_cores=card.cube_cores, devices=card.device_count
            )
            self._finding.card = facts
            if self._rung.make_case:
                self._enter(Stage.PREPARING)
                self._try_case(runtime, self._rung.make_case(chip_of(facts)))
            else:
                self._try_copies(runtime)
        except AscendError as error:
            self._conclude(_OUTCOMES.get(type(error), Outcome.ERROR), error.problem)
            if self._finding.outcome == Outcome.ERROR:  # for the others, the advice is this test
                self._finding.advice = error.fix
        if not self._finding.has_failed:
            self._finding.stage = Stage.CLOSING
        self._finding.write(self._path)

    def _try_copies(self, runtime: AclRuntime) -> None:
        differences = {}
        for run in self._each_run():
            sent = np.random.default_rng(run).integers(256, size=_COPIED_BYTES, dtype=np.uint8)
            back = runtime.hold(HostMemory.of(sent, [0]), [0]).read([0])[0]
            differences[run] = list(_differences("the copy", back, sent, 0))
        self._judge(differences)

    def _try_case(self, runtime: AclRuntime, case: Case) -> None:
        executable = as_executable(case.code) if isinstance(case.code, Program) else case.code
        ranks = range(executable.ranks)
        emulated = Emulator().load(executable, ranks)
        self._enter(Stage.BUILDING)
        build_library({executable.name: executable})
        self._enter(Stage.RUNNING)
        on_card = runtime.load(executable, ranks)
        refusals = BufferingHandler(sys.maxsize)
        graphs.logger.addHandler(refusals)

        differences: dict[int, list[str]] = {}
        for run in self._each_run():
            operands = [draw_operands(case, run, rank) for rank in ranks]
            found, wanted = (_results(x, executable, operands) for x in (on_card, emulated))
            differences[run] = [
                line
                for name in wanted
                for line in _differences(name, found[name], wanted[name], case.tolerance)
            ]
        self._judge(differences)
        if refusals.buffer and not self._finding.has_failed:
            self._conclude(Outcome.ERROR, refusals.buffer[0].getMessage())

    def _each_run(self) -> Iterator[int]:
        for run in range(1, self._runs + 1):
            self._finding.run = run
            self._enter(Stage.RUNNING)
            yield run

    def _judge(self, differences: dict[int, list[str]]) -> None:
        wrong = [run for run, lines in differences.items() if lines]
        if not wrong:
            self._conclude(Outcome.PASSED, "")
            return
        lines = differences[wrong[0]]
        summary = f"{len(wrong)} of {self._runs} runs were wrong. In run {wrong[0]}, {lines[0]}"
        self._conclude(Outcome.WRONG, summary)
        self._finding.run = wrong[0]
        self._finding.details = lines[1:]
        if len(wrong) < self._runs:
            self._finding.advice = "As other runs were right, a race is likely."

    def _enter(self, stage: Stage) -> None:
        self._finding.stage = stage
        self._finding.write(self._path)

    def _conclude(self, outcome: Outcome, summary: str) -> None:
        self._finding.outcome = outcome
        self._finding.summary = summary


def _results(
    loaded: Loaded, executable: Executable, operands: Sequence[Sequence[np.ndarray]]
) -> dict[str, np.ndarray]:
    """Runs on each rank's operands, and returns every rank's results by a name for people."""
    ranks = range(executable.ranks)
    arguments = [
        HostMemory(dict(enumerate(map(as_bytes, parts))), is_borrowed=True)
        for parts in zip(*operands, strict=True)
    ]
    results = {}
    for buffer, memory in zip(executable.results, loaded.run(arguments), strict=True):
        for rank, data in memory.read(ranks).items():
            name = f"`{buffer.name}`" + (f" of rank {rank}" if len(ranks) > 1 else "")
            results[name] = data.view(NUMPY[buffer.dtype]).reshape(buffer.shape)
    return results


def _differences(
    name: str, found: np.ndarray, wanted: np.ndarray, tolerance: float
) -> Iterator[str]:
    """Describes the elements that are off by more than `tolerance` of their size plus the mean."""
    with np.errstate(invalid="ignore"):
        actual = found.astype(np.float64)
        expected = wanted.astype(np.float64)
        is_wrong = ~(abs(actual - expected) <= tolerance * (abs(expected) + abs(expected).mean()))
    if is_wrong.any():
        yield f"{name} differs in {is_wrong.sum():,} of {is_wrong.size:,} elements."
    for place in np.argwhere(is_wrong)[:SHOWN].tolist():
        at = tuple(place)
        yield f"  At {place} the card gives {found[at]!s}, and the emulator {wanted[at]!s}."


if __name__ == "__main__":
    faulthandler.enable()
    Trial(RUNGS[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3])).perform()
