"""A scan's nodes: as a loop, or as a copy of its body for each turn."""

from collections.abc import Callable
from dataclasses import replace

from ascend_xla_backend.graph.ir.builder import Maker
from ascend_xla_backend.graph.ir.nodes import Dimension, Node, Scan

# From the carries and the turn's slices, to the next carries and the turn's results.
Turn = Callable[[list[Node], list[Node]], list[Node]]


def as_loop(
    maker: Maker, turn: Turn, initial: list[Node], inputs: list[Node], length: int, reverse: bool
) -> list[Node]:
    scan = Scan(maker.operation, Dimension(length), reverse, initial)

    def within(node: Node, owner: Scan | None) -> Node:
        return replace(node, scan=owner)

    for number, x in enumerate(initial):
        scan.states.append(within(maker.node("state", [], x.dimensions, x.dtype, number), scan))
    elements = [within(maker.node("element", [x], x.dimensions[1:], x.dtype), scan) for x in inputs]
    results = turn(scan.states, elements)
    scan.updates = results[: len(initial)]
    for x in inputs:
        scan.time.join(x.dimensions[0])
    for state, update in zip(scan.states, scan.updates, strict=True):
        for old, new in zip(state.dimensions, update.dimensions, strict=True):
            old.join(new)
    outputs = [maker.node("final", [x], x.dimensions, x.dtype, scan) for x in scan.states]
    for x in results[len(initial) :]:
        outputs.append(maker.node("stacked", [x], (scan.time, *x.dimensions), x.dtype, scan))
    return [within(x, None) for x in outputs]


def as_copies(
    maker: Maker, turn: Turn, states: list[Node], inputs: list[Node], length: int, reverse: bool
) -> list[Node]:
    def element(x: Node, time: int) -> Node:
        starts = time, *[0] * (len(x.shape) - 1)
        return maker.reshape(maker.slice(x, (1, *x.shape[1:]), starts, None), x.shape[1:])

    rows, step = [], -1 if reverse else 1
    for time in range(length)[::step]:
        results = turn(states, [element(x, time) for x in inputs])
        states = results[: len(states)]
        rows.append([maker.reshape(x, (1, *x.shape)) for x in results[len(states) :]])
    return states + [maker.concatenate(parts, 0) for parts in zip(*rows[::step], strict=True)]
