"""Runs the graph compiler's stages, giving a plan: a function's kernels for one chip."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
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
from ascend_xla_backend.graph.frontend.translate import translate
from ascend_xla_backend.graph.fusion.indexing import MustMaterialise
from ascend_xla_backend.graph.fusion.partition import partition
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.builder import FLOAT32, NARROW, NodeBuilder, compute_dtype
from ascend_xla_backend.graph.ir.nodes import Graph, InputNode, Node, ScanResultNode, without_views
from ascend_xla_backend.graph.naming import name_of, principal_operation
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.graph.tiling.schedules import Choice, choices
from ascend_xla_backend.hook import emulate
from ascend_xla_backend.jax_types import JaxprLike

MAX_BUFFERFULS = 64  # a block is unrolled into pieces that fit, so this bounds the code

PlainSchedule = Sequence[Choice]  # one for each kernel


@dataclass(frozen=True)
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
        operation = principal_operation(self.loops.nest)
        with ExitStack() as stack:
            stack.enter_context(jax_internals.attributed_to(operation.traceback))
            for scope in filter(None, operation.scope.split("/")):
                stack.enter_context(jax.named_scope(scope))
            return launch(Grid(self.loops, self.sizes(choice)), choice[-1], arrays, self.name)


@dataclass(frozen=True)
class Plan:
    """A function as a sequence of kernels."""

    graph: Graph
    outputs: tuple[Node, ...]
    kernels: tuple[FusedKernel, ...]
    chip: Chip

    @property
    def default(self) -> tuple[Choice, ...]:
        return tuple(kernel.choices[0] for kernel in self.kernels)

    def run(
        self, arguments: Sequence[ArrayLike], schedule: PlainSchedule | None = None
    ) -> list[Array]:
        """Launches the kernels. XLA is left only the reshapes between them, which move nothing."""
        schedule = self.default if schedule is None else schedule
        if not isinstance(schedule, Sequence) or len(schedule) != len(self.kernels):
            raise AscendError(
                f"The schedule {schedule!r} must have one entry for each of {len(self.kernels)} "
                f"kernels, as {self.default} has."
            )
        inputs = [*arguments, *self.graph.captured]
        sources = (x for kernel in self.kernels for x in kernel.loops.nest.sources)
        nodes = (*sources, *map(without_views, self.outputs))
        arrays: dict[Node, ArrayLike] = {
            x: inputs[x.number] for x in nodes if isinstance(x, InputNode)
        }
        with emulate(self.chip):
            for kernel, choice in zip(self.kernels, schedule, strict=True):
                arrays |= kernel.run(arrays, choice)
        return [
            viewed(arrays[without_views(x)] if x.size else np.zeros(0, x.dtype), x.shape, x.dtype)
            for x in self.outputs
        ]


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
    to_unroll: set[str] = set()
    while True:
        graph = translate(closed, wide, to_unroll)
        outputs = graph.outputs if probe is None else tuple(map(_unrounded, graph.results[probe]))
        try:
            nests = partition(outputs, graph.kept)
            break
        except MustMaterialise as request:
            node = request.node
            scan = node.loop if isinstance(node, ScanResultNode) and not node.scan else node.scan
            if scan is None:
                raise AscendError(
                    f"{node.operation} cannot be tiled.",
                    fix="Compute it outside the tiled function.",
                ) from None
            to_unroll.add(scan.operation.path)
    if name is None:
        names = list(map(name_of, nests))
    else:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "kernel"
        names = [f"{name}_{n}" for n in range(1, len(nests) + 1)] if len(nests) > 1 else [name]
    kernels = (FusedKernel(x, Loops(nest), chip) for x, nest in zip(names, nests, strict=False))
    return Plan(graph, outputs, tuple(kernels), chip)


def _unrounded(node: Node) -> Node:
    return NodeBuilder(node.operation).convert(node, FLOAT32) if node.dtype in NARROW else node
