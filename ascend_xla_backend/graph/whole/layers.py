"""Finds the layers in a long run of plain operations, and puts a barrier to fusion between them.

Without kernels or collectives to part them, a deep model would be one vast region. Parted, its
layers are equal regions, which are compiled once.

A layer has ended when a matmul depends on an earlier one from the same line and of the same shapes.
The boundary is the place between those two that the fewest bytes cross.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ascend_xla_backend.graph.whole.dataflow import Dataflow, Op, Plain, Reinterpret, Value

MAX_RUN = 1000  # operations, after which a run is parted even if nothing in it repeats
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def part_layers(dataflow: Dataflow) -> Dataflow:
    """Returns the same function, with each activation stored where it passes to the next layer."""
    ops = dataflow.ops
    lives = _lifetimes(dataflow)
    change = np.zeros(len(ops) + 1, np.int64)
    for value, (birth, death) in lives.items():
        change[birth + 1] += value.size * value.dtype.itemsize
        change[death + 1] -= value.size * value.dtype.itemsize
    crossing = np.cumsum(change)  # the bytes that cross the place before each operation

    boundaries = set()
    start = 0
    while span := _next_repeat(ops, start):
        start = min(reversed(span), key=lambda place: crossing[place])
        boundaries.add(start)
    if not boundaries:
        return dataflow

    parted: list[Op] = []
    stored: dict[Value, Value] = {}
    for number, op in enumerate(ops):
        for value, (birth, death) in lives.items() if number in boundaries else ():
            if birth < number <= death and value not in stored:
                stored[value] = Value(value.shape, value.dtype)
                parted.append(Reinterpret((value,), (stored[value],), op.origin, "layer"))
        parted.append(replace(op, operands=tuple(stored.get(x, x) for x in op.operands)))
    return replace(dataflow, ops=tuple(parted))


def _lifetimes(dataflow: Dataflow) -> dict[Value, tuple[int, int]]:
    """Returns where each activation is made and last used. A mask, say, is not an activation."""
    activations = set(dataflow.arguments)
    births: dict[Value, int] = {}
    lives = {}
    for number, op in enumerate(dataflow.ops):
        lives.update({x: (births[x], number) for x in op.operands if x in births})
        if not activations.isdisjoint(op.operands):
            activations.update(op.results)
            births.update(dict.fromkeys(op.results, number))
    return lives


def _next_repeat(ops: Sequence[Op], start: int) -> range | None:
    """Returns the places among which the next boundary lies, if there is one after `start`."""
    products: dict[Value, dict[Hashable, int]] = {}  # those that each value depends on, by kind
    for number in range(start, len(ops)):
        op = ops[number]
        if not isinstance(op, Plain):
            products.clear()
            start = number + 1
            continue
        if number - start > MAX_RUN:
            return range(start + MAX_RUN // 2, number + 1)
        earlier = {kind: n for x in op.operands for kind, n in products.get(x, {}).items()}
        if op.name in _PRODUCTS:
            kind = op.key, op.origin.source, *(x.shape for x in op.operands)
            if kind in earlier:
                return range(earlier[kind] + 1, number + 1)
            earlier[kind] = number
        products.update(dict.fromkeys(op.results, earlier))
    return None
