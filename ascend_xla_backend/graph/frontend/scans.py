"""Translates a scan: into a loop, or unrolled into a copy of its body for each iteration."""

from collections.abc import Callable
from dataclasses import replace

from ascend_xla_backend.graph.ir.builder import NodeBuilder
from ascend_xla_backend.graph.ir.nodes import (
    CarryNode,
    Dimension,
    ElementNode,
    FinalNode,
    Node,
    Scan,
    StackedNode,
)

# From the carries and an iteration's slices, to the next carries and the iteration's results.
ScanBody = Callable[[list[Node], list[Node]], list[Node]]


def as_loop(
    builder: NodeBuilder,
    body: ScanBody,
    initial: list[Node],
    sequences: list[Node],
    length: int,
    reverse: bool,
) -> list[Node]:
    """Returns a scan's results, with its body translated once."""
    scan = Scan(builder.operation, Dimension(length), reverse, initial)
    for number, x in enumerate(initial):
        carry = CarryNode(*builder.fields([], x.dimensions, x.dtype), number)
        scan.carries.append(replace(carry, scan=scan))
    elements: list[Node] = []
    for x in sequences:
        element = ElementNode(*builder.fields([x], x.dimensions[1:], x.dtype))
        elements.append(replace(element, scan=scan))

    results = body(scan.carries, elements)
    scan.updates = results[: len(initial)]
    for x in sequences:
        scan.time.join(x.dimensions[0])
    for before, after in zip(scan.carries, scan.updates, strict=True):
        for old, new in zip(before.dimensions, after.dimensions, strict=True):
            old.join(new)

    outputs: list[Node] = []
    for x in scan.carries:
        outputs.append(FinalNode(*builder.fields([x], x.dimensions, x.dtype), scan))
    for x in results[len(initial) :]:
        outputs.append(StackedNode(*builder.fields([x], (scan.time, *x.dimensions), x.dtype), scan))
    return [replace(x, scan=None) for x in outputs]


def unrolled(
    builder: NodeBuilder,
    body: ScanBody,
    initial: list[Node],
    sequences: list[Node],
    length: int,
    reverse: bool,
) -> list[Node]:
    """Returns a scan's results, with its body translated for each iteration."""

    def element(x: Node, time: int) -> Node:
        starts = [time] + [0] * (len(x.shape) - 1)
        return builder.reshape(builder.slice(x, (1, *x.shape[1:]), starts, None), x.shape[1:])

    carries = initial
    rows = []
    step = -1 if reverse else 1
    for time in range(length)[::step]:
        results = body(carries, [element(x, time) for x in sequences])
        carries = results[: len(carries)]
        rows.append([builder.reshape(x, (1, *x.shape)) for x in results[len(carries) :]])
    return carries + [builder.concatenate(parts, 0) for parts in zip(*rows[::step], strict=True)]
