"""Finds the first operation that diverges from the reference, and what to widen to repair it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import ClosedJaxpr

from ascend_xla_backend.graph.frontend.translate import Options, translate
from ascend_xla_backend.graph.ir.builder import NARROW
from ascend_xla_backend.graph.ir.nodes import (
    ArrangeNode,
    ConstantNode,
    InputNode,
    ReshapeNode,
    SliceNode,
)
from ascend_xla_backend.graph.plan import Plan, make_plan
from ascend_xla_backend.jaxprs import Operation
from ascend_xla_backend.operators.accuracy import Case, runner
from ascend_xla_backend.operators.float64 import steps_in_float64
from ascend_xla_backend.tuning.verify import error_of, ranks_floats

_MOVES = (InputNode, ConstantNode, ArrangeNode, ReshapeNode, SliceNode)


@dataclass(frozen=True)
class Divergence:
    """An operation's error, with the paths of the operations before and after it."""

    operation: Operation
    error: float
    earlier: tuple[str, ...]
    later: tuple[str, ...]


@dataclass(frozen=True)
class Remedy:
    """The operations to compute in float32, and how to tell the user."""

    wide: tuple[str, ...]
    description: str


def first_divergence(
    closed: ClosedJaxpr, plan: Plan, wide: Collection[str], case: Case, tolerance: float
) -> Divergence:
    """Runs the function as far as each operation in turn. If none diverges, gives the worst."""
    steps = steps_in_float64(closed, case.inputs)
    has_ties = ranks_floats(closed)
    found = []
    paths = tuple(operation.path for operation in steps)
    for number, (operation, expected) in enumerate(steps.items()):
        is_move = all(isinstance(x, _MOVES) for x in plan.graph.results[operation.path])
        if is_move and number + 1 < len(steps):
            continue
        probe = make_plan(closed, plan.chip, "probe", wide, operation.path)
        error = error_of(runner(probe)(case.inputs), expected, has_ties)
        found.append(Divergence(operation, error, paths[:number], paths[number + 1 :]))
        if error > tolerance:
            break
    return max(found, key=lambda x: x.error)


def next_remedy(
    closed: ClosedJaxpr, plan: Plan, divergence: Divergence, tried: Sequence[Collection[str]]
) -> Remedy | None:
    """Returns the least widening that gives kernels unlike all those `tried`, which have failed."""

    def kernels(wide: Collection[str]) -> str:
        return str(jax.make_jaxpr(make_plan(closed, plan.chip, "", wide).run)(closed.in_avals))

    failed = set(map(kernels, tried))
    remedies = _remedies(closed, divergence, tried[-1])
    return next((x for x in remedies if kernels(x.wide) not in failed), None)


def _remedies(
    closed: ClosedJaxpr, divergence: Divergence, wide: Collection[str]
) -> Iterator[Remedy]:
    results = translate(closed, Options()).results
    operation = divergence.operation
    narrow = [path for path, nodes in results.items() if any(x.dtype in NARROW for x in nodes)]
    chosen = set(wide)
    for paths, what in (
        ([operation.path], f"{operation}, and what follows from it,"),
        (divergence.earlier, f"everything up to {operation}"),
        (divergence.later, "everything"),
    ):
        chosen |= {x for x in paths if any(f"{y}.".startswith(f"{x}.") for y in narrow)}
        yield Remedy(tuple(sorted(chosen)), f"compute {what} in float32")
