"""Runs the native event simulation. The structures here mirror native/run.h."""

import copy
import ctypes
import weakref
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from ctypes import c_char_p, c_double, c_int64, c_void_p
from dataclasses import dataclass
from threading import Thread

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.library import load_library
from ascend_xla_backend.program.dtypes import round_up
from ascend_xla_backend.program.encode import arrays_of, encode, flatten
from ascend_xla_backend.program.instructions import ALL_PIPES
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.timing.costs import cost_of, size_of_code

CORES = ("cube", "vector0", "vector1")
CAUSES = ("issue", "work", "latency", "HBM", "L2", "signal", "fetch")
ISSUING = -1  # a span's statement, for any work of the scalar unit
MAX_EVENTS = 200_000_000  # statements, and 4 for each 16 KiB that is moved
PATH_WINDOW = 4_000_000  # steps of 24 bytes
MAX_SPANS = 500_000
LINE_BYTES = 512
ADDRESS_SPACE = 2**40  # bytes, for each array that shares its addresses with no other

_ARRAY = np.dtype(
    [(name, "i8") for name in "values address bypasses_l2 stays_in_l2 read written fetched".split()]
)
_SPAN = np.dtype([("core", "i4"), ("statement", "i4"), ("start", "f8"), ("end", "f8")])


class _Run(ctypes.Structure):
    _fields_ = (
        ("words", c_void_p), ("strings", c_char_p), ("hardware", c_double * 14),
        ("costs", c_void_p), ("code", c_void_p), ("arrays", c_void_p),
        ("workspace_stride", c_int64), ("l2", c_void_p),
        ("max_events", c_int64), ("sample_events", c_int64),
        ("cycles", c_double), ("hbm_busy", c_double),
        ("l2_read_busy", c_double), ("l2_write_busy", c_double),
        ("written_back", c_int64), ("last_group", c_int64),
        ("events", c_int64), ("scale", c_double),
        ("busy", c_void_p), ("counts", c_void_p), ("guesses", c_void_p),
        ("path", c_void_p), ("path_window", c_int64),
        ("spans", c_void_p), ("traced_group", c_int64),
        ("max_spans", c_int64), ("span_count", c_int64),
    )  # fmt: skip


class L2Cache:
    """A chip's L2 cache, which keeps its lines from one launch to the next. It starts empty."""

    def __init__(self, chip: Chip) -> None:
        library = load_library()
        library.AscendNewL2.restype = c_void_p
        self.handle = c_void_p(library.AscendNewL2(c_int64(int(chip.l2_mib * 2**20))))
        # At exit, an interrupted simulation may still be using it.
        weakref.finalize(self, library.AscendDeleteL2, self.handle).atexit = False

    def invalidate(self, address: int, size: int) -> None:
        """Drops the lines of some bytes that have been replaced in HBM."""
        load_library().AscendInvalidateL2(self.handle, c_int64(address), c_int64(address + size))


@dataclass(frozen=True)
class Placement:
    """Where the arrays of one launch among several lie, and the L2 that those launches share.

    Attributes:
        transient: The arrays whose written lines cost HBM nothing until L2 evicts them.
    """

    l2: L2Cache
    addresses: Mapping[Tensor, int]
    transient: Collection[Tensor]


@dataclass(frozen=True)
class SimulationResult:
    """What one run found. Times are in cycles, from the end of the launch overhead.

    If it was extrapolated, `cycles` is for the whole launch, and the other figures are for the
    start that was simulated.
    """

    cycles: float
    events: int
    scale: float  # the launch's work, over the work that was simulated
    shared_busy: dict[str, float]  # of the bandwidths that all cores share
    written_back: int  # bytes
    last_group: int  # the one that ended last
    busy: np.ndarray  # [group, core, pipe]
    counts: np.ndarray  # [statement]: how often it ran
    guesses: np.ndarray  # [statement]: how often it depended on a value that is not known
    arrays: np.ndarray  # for each of `arrays_of`, the bytes read, written and fetched from HBM
    path: np.ndarray  # [statement, cause], if asked for: the critical path's cycles
    spans: np.ndarray  # if asked for: what the traced group did, in no order


class Simulation:
    """A legal Program, ready to be run any number of times. Every run gives the same times.

    `bypass_l2` names arrays that the launch tells L2 not to keep.
    """

    def __init__(
        self,
        program: Program,
        values: Mapping[Tensor, np.ndarray],
        bypass_l2: Collection[str] = (),
    ) -> None:
        self.program = program
        self.values = values
        self._bypass_l2 = bypass_l2
        cube = flatten(program.cube)
        self.statements = cube + flatten(program.vector)
        self.cube_statements = len(cube)
        costs = np.array([cost_of(x, program.chip) for x in self.statements], float).reshape(-1, 7)
        self._costs = costs[:, :-1].copy()
        self.ideal_cycles = costs[:, -1]
        self._code = np.cumsum([0, *map(size_of_code, self.statements)], dtype=np.int64)
        self._words, self._strings = encode(program)

    @property
    def launch_us(self) -> float:
        return self.program.chip.speeds.time_to_launch(self.program.groups)

    @property
    def code_bytes(self) -> dict[str, int]:
        """The size of the machine code for each kind of core."""
        cube = int(self._code[self.cube_statements])
        return {"cube": cube, "vector": int(self._code[-1]) - cube}

    def guessed_lines(self, outcome: SimulationResult) -> list[Source | None]:
        """Returns the lines at which a run's branches or addresses depended on unknown values."""
        sources = (
            next((x.source for x in self.statements[number:] if x.source), None)
            for number in np.flatnonzero(outcome.guesses)
        )
        return list(dict.fromkeys(sources))

    def with_values(self, values: Mapping[Tensor, np.ndarray]) -> "Simulation":
        """Returns the same Program with other controlling values, at no cost."""
        other = copy.copy(self)
        other.values = values
        return other

    def run(
        self,
        *,
        find_path: bool = False,
        traced_group: int | None = None,
        placement: Placement | None = None,
        sample_events: int = 0,
    ) -> SimulationResult:
        """Simulates the launch, and also finds its critical path or one group's spans if asked.

        L2 starts cold unless there is a `placement`. A run of far more than `sample_events`, if
        they are given, is extrapolated from its start. Neither goes with `find_path`.

        Python sees no Ctrl-C during a native call, so that goes on a thread of its own. After an
        interruption the thread keeps its arrays, and does not hold up the exit.
        """
        assert not (find_path and (placement or sample_events))
        outcome: Future[SimulationResult] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._run(find_path, traced_group, placement, sample_events))
            except Exception as error:
                outcome.set_exception(error)

        Thread(target=work, daemon=True).start()
        return outcome.result()

    def _stays_in_l2(self, tensor: Tensor) -> bool:
        """Whether what is written to an array costs HBM nothing until L2 overflows.

        The workspace is written over and over. So are the results, from launch to launch, if every
        operand bypasses L2, since then nothing pushes them out.
        """
        bypasses = [x.name in self._bypass_l2 for x in self.program.operands]
        return tensor is self.program.workspace or (bool(bypasses) and all(bypasses))

    def _run(
        self,
        find_path: bool,
        traced_group: int | None,
        placement: Placement | None,
        sample_events: int,
    ) -> SimulationResult:
        statements = len(self.statements)
        tensors = arrays_of(self.program)
        arrays = np.zeros(len(tensors), _ARRAY)
        arrays["values"] = [self.values[x].ctypes.data if x in self.values else 0 for x in tensors]
        arrays["bypasses_l2"] = [x.name in self._bypass_l2 for x in tensors]
        if placement:
            arrays["address"] = [placement.addresses[x] for x in tensors]
            arrays["stays_in_l2"] = [x in placement.transient for x in tensors]
            workspace_stride = round_up(self.program.workspace.size, LINE_BYTES)
        else:
            # The workspace comes last, so that each group's has a space of its own too.
            spaces = np.array([len(tensors), *range(1, len(tensors))])
            arrays["address"] = spaces * ADDRESS_SPACE
            arrays["stays_in_l2"] = [self._stays_in_l2(x) for x in tensors]
            workspace_stride = ADDRESS_SPACE
        busy = np.zeros((self.program.groups, len(CORES), len(ALL_PIPES)))
        counts, guesses = np.zeros((2, statements), np.int64)
        path = np.zeros((statements if find_path else 0, len(CAUSES)))
        spans = np.empty(0 if traced_group is None else MAX_SPANS, _SPAN)
        run = _Run(
            words=self._words.ctypes.data,
            strings=self._strings.encode(),
            hardware=_hardware(self.program.chip),
            costs=self._costs.ctypes.data,
            code=self._code.ctypes.data,
            arrays=arrays.ctypes.data,
            workspace_stride=workspace_stride,
            l2=placement.l2.handle if placement else None,
            max_events=MAX_EVENTS,
            sample_events=sample_events,
            busy=busy.ctypes.data,
            counts=counts.ctypes.data,
            guesses=guesses.ctypes.data,
            path=path.ctypes.data if path.size else None,
            path_window=PATH_WINDOW,
            spans=spans.ctypes.data if spans.size else None,
            traced_group=traced_group or 0,
            max_spans=spans.size,
        )
        if fault := load_library().AscendSimulate(ctypes.byref(run)):
            raise AscendError(fault.decode())
        shared = {"L2.read": run.l2_read_busy, "L2.write": run.l2_write_busy, "HBM": run.hbm_busy}
        totals = (run.cycles, run.events, run.scale, shared, run.written_back, run.last_group)
        return SimulationResult(
            *totals, busy, counts, guesses, arrays, path, spans[: run.span_count].copy()
        )


def _hardware(chip: Chip) -> tuple[float, ...]:
    speeds = chip.speeds
    return (
        speeds.hbm_gb_per_s * speeds.hbm_efficiency * 1000 / chip.clock_mhz,
        speeds.hbm_write_cost,
        speeds.hbm_core_rate,
        speeds.l2_group_rate * chip.groups,
        chip.l2_mib * 2**20,
        speeds.l2_sharing_cost,
        speeds.l2_sharing_cycles,
        speeds.memory_latency_cycles,
        speeds.row_cycles,
        speeds.issue_cycles,
        speeds.core_flag_cycles,
        chip.queue_depth,
        chip.cube_icache_kib * 1024,
        chip.vector_icache_kib * 1024,
    )
