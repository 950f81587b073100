"""A traced function as kernels for one chip, and the schedules that they can take."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.codegen.grid import Grid
from ascend_xla_backend.graph.codegen.launch import launch
from ascend_xla_backend.graph.frontend.translate import translate
from ascend_xla_backend.graph.fusion.indexing import Cut
from ascend_xla_backend.graph.fusion.partition import partition, without_reshapes
from ascend_xla_backend.graph.ir.affine import Axis
from ascend_xla_backend.graph.ir.builder import FLOAT32, NARROW, Maker, working
from ascend_xla_backend.graph.ir.nodes import Graph, Node, Scan
from ascend_xla_backend.graph.tiling.loops import Loops
from ascend_xla_backend.graph.tiling.schedules import Choice, choices
from ascend_xla_backend.hook import emulate

MAX_BUFFERFULS = 64  # a block is unrolled into pieces that fit, so this bounds the code

PlainSchedule = Sequence[Choice]  # one for each kernel


@dataclass(frozen=True)
class Kernel:
    name: str
    loops: Loops
    chip: Chip

    @cached_property
    def choices(self) -> list[Choice]:
        """The first is the default."""
        return choices(self.loops, self.chip)

    def sizes(self, choice: Any) -> dict[Axis, int]:
        """The block size along every axis."""
        loops, recurrence = self.loops, self.loops.nest.recurrence
        is_whole = isinstance(choice, Sequence) and all(isinstance(n, int) for n in choice)
        if not is_whole or len(choice) != len(loops.tiled) + 1 or min(choice) < 1:
            raise AscendError(
                f"{self.name} cannot take {choice!r}. Give {len(loops.tiled)} block sizes and a "
                f"number of buffers, such as {self.choices[0]}."
            )
        given = dict(zip(loops.tiled, choice, strict=False))
        given |= {recurrence.time: 1} if recurrence else {}
        return {axis: min(given.get(axis, axis.size), axis.size) for axis in loops.axes}

    def largest_block(self, choice: Choice) -> int:
        """The most bytes of one value that a vector core handles in a step. Refuses too many."""
        sizes, largest = self.sizes(choice), 0
        for term in self.loops.on_vector_cores:
            size = prod(sizes[axis] for axis in term.axes) * working(term.dtype).itemsize
            if size > MAX_BUFFERFULS * self.chip.capacity("UB"):
                raise AscendError(
                    f"{self.name} would hold {size / 2**20:,.1f} MiB at once, over "
                    f"{MAX_BUFFERFULS} times the Unified Buffer of the {self.chip.name}. Use "
                    "smaller blocks, or shorten the axes that `explain` shows as whole.",
                    term.node.operation.source,
                )
            largest = max(largest, size)
        return largest

    def run(self, arrays: dict[Node, Any], choice: Choice) -> dict[Node, Array]:
        self.largest_block(choice)
        return launch(Grid(self.loops, self.sizes(choice)), choice[-1], arrays, self.name)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    outputs: tuple[Node, ...]
    kernels: tuple[Kernel, ...]
    chip: Chip

    @property
    def default(self) -> tuple[Choice, ...]:
        return tuple(kernel.choices[0] for kernel in self.kernels)

    def run(self, arguments: Sequence[Any], schedule: PlainSchedule | None = None) -> list[Array]:
        """XLA is left only the reshapes between kernels, which move nothing."""
        schedule = self.default if schedule is None else schedule
        if not isinstance(schedule, Sequence) or len(schedule) != len(self.kernels):
            raise AscendError(
                f"The schedule {schedule!r} must have one entry for each of {len(self.kernels)} "
                f"kernels, as {self.default} has."
            )
        inputs = [*arguments, *self.graph.captured]
        loads = (x.node for kernel in self.kernels for x in kernel.loops.nest.of_kind("load"))
        nodes = (*loads, *map(without_reshapes, self.outputs))
        arrays = {x: inputs[x.attribute] for x in nodes if x.kind == "input"}
        with emulate(self.chip):
            for kernel, choice in zip(self.kernels, schedule, strict=True):
                arrays |= kernel.run(arrays, choice)
        return [
            jnp.reshape(arrays[without_reshapes(x)] if x.size else jnp.zeros(0, x.dtype), x.shape)
            for x in self.outputs
        ]


def make_plan(
    closed: Any, chip: Chip, name: str, wide: Collection[str] = (), probe: str | None = None
) -> Plan:
    """`wide` are the paths of operations to do in float32.

    With a `probe`, the outputs are the results of that operation, before they are rounded.
    """
    unrolled: set[str] = set()
    while True:
        graph = translate(closed, wide, unrolled)
        outputs = graph.outputs if probe is None else tuple(map(_unrounded, graph.results[probe]))
        try:
            nests = partition(outputs, graph.kept)
            break
        except Cut as cut:
            scan = cut.node.scan or cut.node.attribute
            if not isinstance(scan, Scan):
                raise AscendError(
                    f"{cut.node.operation} cannot be tiled. Compute it outside the tiled function."
                ) from None
            unrolled.add(scan.operation.path)
    name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "kernel"
    names = [f"{name}_{n}" for n in range(1, len(nests) + 1)] if len(nests) > 1 else [name]
    kernels = (Kernel(x, Loops(nest), chip) for x, nest in zip(names, nests, strict=False))
    return Plan(graph, outputs, tuple(kernels), chip)


def _unrounded(node: Node) -> Node:
    return Maker(node.operation).convert(node, FLOAT32) if node.dtype in NARROW else node
