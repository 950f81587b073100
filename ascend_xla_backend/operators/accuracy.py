"""Holds kernels against the checker, and their results on the emulator against the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ascend_xla_backend.calls import compile
from ascend_xla_backend.checker.check import check_program
from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.graph.plan import PlainSchedule, Plan
from ascend_xla_backend.hook import emulate
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.specification import Specification
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors
from ascend_xla_backend.tuning.verify import error_of

_REPORT = "This is a fault in the compiler: please report it."


@dataclass(frozen=True)
class Case:
    """One set of test inputs, with the float64 results that they should give."""

    name: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]

    def save(self, path: Path) -> None:
        """Writes a .npz file. NumPy's format has no bfloat16, so those inputs become float32."""
        inputs = [x.astype(np.float32) if x.dtype.kind == "V" else x for x in self.inputs]
        arrays: dict[str, Any] = {f"input{n}": x for n, x in enumerate(inputs)}
        arrays |= {f"expected{n}": x for n, x in enumerate(self.expected)}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path, specification: Specification) -> "Case":
        types = [x.type.dtype for x in specification.inputs.values()]
        with np.load(path, allow_pickle=False) as arrays:
            inputs = [arrays[f"input{n}"].astype(dtype) for n, dtype in enumerate(types)]
            expected = [arrays[f"expected{n}"] for n in range(len(arrays) - len(inputs))]
        return cls(path.stem, inputs, expected)


def runner(
    plan: Plan, schedule: PlainSchedule | None = None, shuffle: int | None = None
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Returns a function that runs a plan on the emulator."""
    compiled = jax.jit(lambda arrays: plan.run(arrays, schedule))

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with emulate(plan.chip, shuffle=shuffle), faults_as_errors():
            return [np.asarray(x) for x in compiled(arrays)]

    return run


def measure(
    plan: Plan, schedule: PlainSchedule, cases: Iterable[Case], has_ties: bool
) -> dict[str, float]:
    """Returns the error on each case. A random order of the pipes must give the same bits."""
    in_order = runner(plan, schedule)
    shuffled = runner(plan, schedule, shuffle=0)
    errors = {}
    for case in cases:
        results = in_order(case.inputs)
        pairs = zip(results, shuffled(case.inputs), strict=True)
        if any(a.tobytes() != b.tobytes() for a, b in pairs):
            message = f"the results on the {case.name} inputs change with the order of the pipes."
            raise GateError("pipe_order", message, _REPORT, case=case.name)
        errors[case.name] = error_of(results, case.expected, has_ties)
    return errors


def programs_of(plan: Plan, schedule: PlainSchedule, types: Sequence[Shaped]) -> list[Program]:
    """Compiles a plan's kernels under a schedule."""
    return compile(lambda arrays: plan.run(arrays, schedule), types, target=plan.chip)


def require_safe(program: Program) -> list[Diagnostic]:
    """Raises the checker's first error, or else returns its lesser findings."""
    diagnostics = check_program(program)
    for x in (x for x in diagnostics if x.severity == "error"):
        message = f"the checker refuses {program.name}: {x.message}"
        raise GateError("checker", message, _REPORT, x.source, diagnostic=x.kind)
    return diagnostics
