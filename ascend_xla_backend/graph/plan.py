"""Runs the graph compiler's stages, giving a plan: a function's kernels for one chip."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import starmap
from math import prod

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.codegen.grid import Grid
from ascend_xla_backend.graph.codegen.launch import launch, viewed
from ascend_xla_backend.graph.frontend.translate import Options, translate
from ascend_xla_backend.graph.fusion.partition import Step, partition
from ascend_xla_backend.graph.fusion.term_maker import MustMaterialise
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.builder import FLOAT32, NARROW, NodeBuilder, compute_dtype
from ascend_xla_backend.graph.ir.nodes import (
    Control,
    Graph,
    InputNode,
    Node,
    ScanResultNode,
    without_views,
)
from ascend_xla_backend.graph.ir.terms import LoopNest
from ascend_xla_backend.graph.naming import name_of, principal_operation
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.graph.tiling.schedules import Choice, choices
from ascend_xla_backend.hook import emulate
from ascend_xla_backend.jax_types import JaxprLike
from ascend_xla_backend.jaxprs import Operation
from ascend_xla_backend.kernel.frontend.keys import is_key

MAX_TRANSFERS = 128  # by address in one block, each of which has code of its own
MAX_BUFFERFULS = 64  # a block is unrolled into pieces that fit, so this bounds the code

PlainSchedule = Sequence[Choice]  # one for each kernel
Choices = Mapping["FusedKernel", Choice]


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """One generated kernel, before its block sizes are chosen."""

    name: str
    loops: Loops
    chip: Chip

    @cached_property
    def choices(self) -> list[Choice]:
        """The schedules that are worth timing. The first is the default."""
        return choices(self.loops, self.chip)

    def sizes(self, choice: Choice) -> dict[LoopAxis, int]:
        """Returns the block size along every axis, or refuses a malformed schedule."""
        loops = self.loops
        recurrence = loops.nest.recurrence
        is_whole = isinstance(choice, Sequence) and all(isinstance(n, int) for n in choice)
        if not is_whole or len(choice) != len(loops.tiled) + 1 or min(choice) < 1:
            raise AscendError(
                f"{self.name} cannot take {choice!r}.",
                fix=f"Give {len(loops.tiled)} block sizes and a "
                f"number of buffers, such as {self.choices[0]}.",
            )
        given = dict(zip(loops.tiled, choice, strict=False))
        given |= {recurrence.time: 1} if recurrence else {}
        return {axis: min(given.get(axis, axis.size), axis.size) for axis in loops.axes}

    def largest_block(self, choice: Choice) -> int:
        """Returns the most bytes of one value that a vector core handles in a step.

        It refuses a schedule under which that is too many.
        """
        sizes = self.sizes(choice)
        for rows in self.loops.nest.rows:
            if (count := prod(sizes[axis] for axis in rows)) > MAX_TRANSFERS:
                raise AscendError(
                    f"{self.name} would move {count:,} rows by their addresses in one block.",
                    fix=f"Use blocks of at most {MAX_TRANSFERS} along the axes of the indices.",
                )
        largest = 0
        for term in self.loops.on_vector_cores:
            size = prod(sizes[axis] for axis in term.axes) * compute_dtype(term.dtype).itemsize
            if size > MAX_BUFFERFULS * self.chip.capacity("UB"):
                raise AscendError(
                    f"{self.name} would hold {size / 2**20:,.1f} MiB at once, over "
                    f"{MAX_BUFFERFULS} times the Unified Buffer of the {self.chip.name}.",
                    term.node.operation.source,
                    fix="Use smaller blocks, or shorten the axes that `explain` shows as whole.",
                )
            largest = max(largest, size)
        return largest

    def run(self, arrays: Mapping[Node, ArrayLike], choice: Choice) -> dict[Node, Array]:
        """Launches it on the stored `arrays`, and returns those that it adds."""
        self.largest_block(choice)
        with _attributed_to(principal_operation(self.loops.nest)):
            return launch(
                Grid(self.loops, self.sizes(choice), self.chip), choice[-1], arrays, self.name
            )


@dataclass(frozen=True)
class NestedPlans:
    """A loop or a branch between kernels, with a plan for each of its bodies."""

    control: Control
    bodies: tuple["Plan", ...]

    @property
    def kernels(self) -> tuple[FusedKernel, ...]:
        return tuple(kernel for body in self.bodies for kernel in body.kernels)

    def run(self, arrays: Mapping[Node, ArrayLike], choices: Choices) -> dict[Node, Array]:
        control = self.control
        bodies = [partial(body.launch, choices=choices) for body in self.bodies]
        with _attributed_to(control.operation), jax.disable_jit(False):
            results = control.run(bodies, [_array_of(x, arrays) for x in control.operands])
        return dict(zip(control.results, results, strict=True))


@dataclass(frozen=True)
class Plan:
    """A function as a sequence of kernels, and of loops and branches over more."""

    graph: Graph
    outputs: tuple[Node, ...]
    steps: tuple[FusedKernel | NestedPlans, ...]
    chip: Chip
    keys: frozenset[int] = frozenset()  # the outputs that are the words of random keys
    as_released: Callable[[], "Plan"] | None = None  # makes the first release's plan

    @cached_property
    def kernels(self) -> tuple[FusedKernel, ...]:
        """Every kernel, at any depth. A schedule has an entry for each."""
        groups = ([x] if isinstance(x, FusedKernel) else x.kernels for x in self.steps)
        return tuple(kernel for group in groups for kernel in group)

    @property
    def default(self) -> tuple[Choice, ...]:
        return tuple(kernel.choices[0] for kernel in self.kernels)

    def taking(self, schedule: PlainSchedule) -> "Plan":
        """Returns this plan, or the first release's if a schedule was made for that one."""
        try:
            return self._checked(schedule)
        except AscendError:
            with suppress(AscendError):
                if self.as_released:
                    return self.as_released()._checked(schedule)
            raise

    def _checked(self, schedule: PlainSchedule) -> "Plan":
        if not isinstance(schedule, Sequence) or len(schedule) != len(self.kernels):
            raise AscendError(
                f"The schedule {schedule!r} must have one entry for each of {len(self.kernels)} "
                f"kernels, as {self.default} has."
            )
        for kernel, choice in zip(self.kernels, schedule, strict=True):
            kernel.largest_block(choice)
        return self

    def run(
        self, arguments: Sequence[ArrayLike], schedule: PlainSchedule | None = None
    ) -> list[Array]:
        """Launches the kernels. XLA is left only loops, branches and views, which move nothing."""
        plan = self if schedule is None else self.taking(schedule)
        choices = dict(zip(plan.kernels, schedule or plan.default, strict=True))
        with emulate(self.chip):
            results = plan.launch(arguments, choices)
        wrap = partial(jax.random.wrap_key_data, impl="threefry2x32")
        return [wrap(x) if number in self.keys else x for number, x in enumerate(results)]

    def launch(self, arguments: Sequence[ArrayLike], choices: Choices) -> list[Array]:
        """Launches each kernel under its choice. Random keys come back as their words."""
        inputs = [*arguments, *self.graph.captured]
        each = (x.loops.nest if isinstance(x, FusedKernel) else x.control for x in self.steps)
        nodes = (*(x for step in each for x in step.sources), *map(without_views, self.outputs))
        arrays: dict[Node, ArrayLike] = {
            x: _as_words(inputs[x.number]) for x in nodes if isinstance(x, InputNode)
        }
        for step in self.steps:
            if isinstance(step, FusedKernel):
                arrays |= step.run(arrays, choices[step])
            else:
                arrays |= step.run(arrays, choices)
        return [_array_of(x, arrays) for x in self.outputs]


def _as_words(x: ArrayLike) -> ArrayLike:
    return jax.random.key_data(x) if is_key(x) else x


def _array_of(node: Node, arrays: Mapping[Node, ArrayLike]) -> Array:
    array = arrays[without_views(node)] if node.size else np.zeros(0, node.dtype)
    return viewed(array, node.shape, node.dtype)


@contextmanager
def _attributed_to(operation: Operation) -> Iterator[None]:
    """Gives what is traced inside the line and the named scopes of an operation."""
    with ExitStack() as stack:
        stack.enter_context(jax_internals.attributed_to(operation.traceback))
        for scope in filter(None, operation.scope.split("/")):
            stack.enter_context(jax.named_scope(scope))
        yield


def make_plan(
    closed: JaxprLike,
    chip: Chip,
    name: str | None,
    wide: Collection[str] = (),
    probe: str | None = None,
) -> Plan:
    """Compiles a jaxpr into a plan.

    Its kernels are numbered after `name`, or with None each is named for what it does.
    `wide` has the paths of operations to compute in float32. With a `probe`, the outputs are the
    results of the operation at that path, before they are rounded.
    """
    if name is not None:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "kernel"
    plan = _plan(closed, chip, name, Options(wide), probe)
    results = enumerate(jax_internals.open_jaxpr(closed)[0].outvars if probe is None else ())
    keys = frozenset(number for number, x in results if is_key(x.aval))
    as_released = partial(_plan, closed, chip, name, Options(wide, as_released=True), probe)
    return replace(plan, keys=keys, as_released=as_released)


def _plan(
    closed: JaxprLike, chip: Chip, name: str | None, options: Options, probe: str | None = None
) -> Plan:
    while True:
        graph = translate(closed, options)
        outputs = graph.outputs if probe is None else tuple(map(_unrounded, graph.results[probe]))
        try:
            found = partition(outputs, graph.kept, options.as_released)
            break
        except MustMaterialise as request:
            node = request.node
            scan = node.loop if isinstance(node, ScanResultNode) and not node.scan else node.scan
            if scan is None:
                raise AscendError(
                    f"{node.operation} cannot be tiled.",
                    fix="Compute it outside the tiled function.",
                ) from None
            options = replace(options, unfused=options.unfused | {scan.operation.path})

    def compiled(number: int, step: Step) -> FusedKernel | NestedPlans:
        own = f"{name}_{number}" if name and len(found) > 1 else name
        if isinstance(step, LoopNest):
            return FusedKernel(own or name_of(step), Loops(step), chip)
        bodies = []
        for case, body in enumerate(step.bodies):
            caller = replace(step.operation, path=f"{step.operation.path}.{case}", scope="")
            inner = replace(options, caller=caller)
            bodies.append(_plan(body, chip, own and f"{own}_{case + 1}", inner))
        return NestedPlans(step, tuple(bodies))

    return Plan(graph, outputs, tuple(starmap(compiled, enumerate(found, 1))), chip)


def _unrounded(node: Node) -> Node:
    return NodeBuilder(node.operation).convert(node, FLOAT32) if node.dtype in NARROW else node
