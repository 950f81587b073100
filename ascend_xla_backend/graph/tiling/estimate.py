"""A rough cost of a kernel under many tilings at once, as arithmetic on arrays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.graph.ir.affine import Affine, Axis, axes_of
from ascend_xla_backend.graph.ir.terms import Access, Term
from ascend_xla_backend.graph.tiling.loops import Loops

MAX_PIECES = 500  # instructions, roughly, beyond which compiling is slow

# Rough costs in cycles. They only rank tilings, and are not the timing model.
_START_UP, _TRANSFER, _TURN, _ROUND_TRIP = 40, 120, 400, 1500
_LANES, _VECTOR_RATE, _CUBE_RATE, _SHORT_ROW = 64, 40, 64, 256
_PIECE_ROWS = 32
_STATE_COPIES = 4  # the state itself, and what a turn makes of it
_EFFORT = dict.fromkeys(("tanh", "erf", "erfc", "pow", "log1p", "expm1"), 16) | {"logistic": 4}

Sizes = Mapping[Axis, Any]  # each an array, with one entry for each candidate


def estimate(loops: Loops, sizes: Sizes, chip: Chip) -> Any:
    """In cycles, for the core that takes the most steps."""
    nest, passes = loops.nest, _passes(loops)
    trips = {axis: np.ceil(axis.size / sizes[axis]) for axis in loops.axes}

    def repeats(axes: Sequence[Axis], term: Term | None = None) -> Any:
        """In one step. An axis that is whole needs only one pass."""
        counts = {x: max(len(passes[term][x]), 1) if term else 1 for x in axes}
        looped = (axis for axis in axes if axis not in nest.parallel)
        return _product(np.where(trips[x] > 1, trips[x] * counts[x], 1) for x in looped)

    cube: Any = 0.0
    costs = []  # on a vector core: cycles, instructions and how often
    for term in nest.of_kind("dot"):
        cycles, pieces = _matmul(term, loops, sizes)
        cube += cycles * repeats(term.axes + term.bound, term)
        costs.append((_ROUND_TRIP, pieces, repeats(term.axes + term.bound, term)))
    for term in (x for x in loops.on_vector_cores if x.kind != "constant"):
        cycles, pieces = _on_vector_core(term, loops, sizes)
        costs.append(
            (cycles + _TURN * bool(term.bound), pieces, repeats(term.axes + term.bound, term))
        )
    for store in nest.stores if loops.on_vector_cores else ():
        costs.append((*_transfer(store.access, sizes), repeats(axes_of(store.access.index))))

    steps = _product(trips[axis] for axis in nest.parallel)
    vector = sum((cycles * times for cycles, _, times in costs), _TURN) * bool(
        loops.on_vector_cores
    )
    vector = vector * _spills(loops, sizes, chip) * np.ceil(steps / (2 * chip.groups))
    cube = cube * np.ceil(steps / chip.groups)
    overlapped = np.maximum(cube, vector) + 0.5 * np.minimum(cube, vector)

    # Tails and edges copy the code.
    irregular = [axis for axis in loops.tiled if axis not in loops.regular]
    copies = _product(1 + (x.size % sizes[x] > 0) + bool(loops.edges(x)) for x in irregular)
    code = copies * sum(pieces for _, pieces, _ in costs) / MAX_PIECES
    return overlapped * np.maximum(1, code) * copies**0.1


def _spills(loops: Loops, sizes: Sizes, chip: Chip) -> Any:
    """A factor for what will not stay in the Unified Buffer: reduced rows, and a scan's state."""
    nest, room, held = loops.nest, chip.capacity("UB"), 1.0
    for term in nest.of_kind("reduce", "along"):
        axes = loops.ordered(term.axes + term.bound)
        _, rows, columns = _tiles(axes, sizes)
        rows = np.minimum(rows, _PIECE_ROWS) if axes[-1] in term.bound else rows
        held = np.maximum(held, 4 * rows * columns)
    carries = (axes_of(x.access.index) for x in nest.recurrence.updates) if nest.recurrence else ()
    state = sum(4 * _product(sizes[axis] for axis in axes) for axes in carries)
    factor = 1 + 0.3 * np.maximum(0, np.log2(2.5 * held / room))
    return factor * np.where(_STATE_COPIES * state > room, 2, 1)


def _product(values: Any) -> Any:
    return reduce(np.multiply, values, 1.0)


def _tiles(axes: Sequence[Axis], sizes: Sizes) -> tuple[Any, Any, Any]:
    """A block as the compiler holds it: how many tiles, and their rows and columns."""
    count: Any = 1.0
    rows = columns = count
    for size in (sizes[axis] for axis in reversed(axes)):
        count = np.where(rows > 1, count * size, count)
        rows = np.where((columns > 1) & (rows == 1), size, rows)
        columns = np.where(columns == 1, size, columns)
    return count, rows, columns


def _pieces(count: Any, rows: Any, columns: Any) -> Any:
    least = np.ceil(rows / 128) * np.ceil(columns / 2048)
    return count * np.maximum(least, np.ceil(rows * columns / 8192))


def _transfer(access: Access, sizes: Sizes) -> tuple[Any, Any]:
    """Cycles and instructions."""
    axes = axes_of(access.index)
    count, rows, columns = _tiles(axes, sizes)
    inner = [x for x, size in zip(access.index, access.shape, strict=True) if size > 1][-1:]
    is_adjacent = any(stride == 1 for x in inner for _, stride in x.strides)
    run = sizes[axes[-1]] if is_adjacent else 1.0
    bytes_ = count * rows * columns / run * np.maximum(run * access.node.dtype.itemsize, _SHORT_ROW)
    pieces = np.where(run > 1, _pieces(count, rows, columns), 2 * count * rows)
    return pieces * _TRANSFER + bytes_ / _VECTOR_RATE, pieces


def _on_vector_core(term: Term, loops: Loops, sizes: Sizes) -> tuple[Any, Any]:
    if term.kind == "load":
        return _transfer(term.attribute, sizes)
    if term.kind == "dot":  # its result comes through the workspace
        axes = loops.ordered(term.axes)
        shape, index = tuple(x.size for x in axes), tuple(map(Affine.of, axes))
        return _transfer(Access(term.node, shape, index), sizes)
    count, rows, columns = _tiles(loops.ordered(term.axes + term.bound), sizes)
    effort = _EFFORT.get(term.name, 1) if term.kind == "map" else 3
    if term.kind == "along":
        effort = 3 * term.bound[0].size.bit_length()
    pieces = _pieces(count, rows, columns) * effort
    repeats = count * rows * (np.ceil(columns / _LANES) + 0.5)
    return pieces * _START_UP + 1.5 * effort * repeats, pieces


def _matmul(term: Term, loops: Loops, sizes: Sizes) -> tuple[Any, Any]:
    """The cube works in tiles of up to 128 by 256, and loads both factors for each."""
    left, right = term.operands
    sides = [
        loops.ordered((*(set(a.axes) - set(b.axes)),)) for a, b in ((left, right), (right, left))
    ]
    m, n, k = (sizes[x[-1]] if x else 1.0 for x in (*sides, loops.ordered(term.bound)))
    count = _product(sizes[axis] for axis in term.axes + term.bound) / (m * n * k)
    m, n, k = (np.ceil(x / 16) * 16 for x in (m, n, k))
    width = left.dtype.itemsize
    loaded = (m * np.ceil(n / 256) + n * np.ceil(m / 128)) * np.maximum(k * width, _SHORT_ROW)
    cycles = np.maximum(m * n * k * width**2 / 16384, loaded / _CUBE_RATE) + m * n / 16
    return count * (cycles + _TURN), count * 8


def _passes(loops: Loops) -> dict[Term, dict[Axis, set[object]]]:
    """The loops in which each term is computed, along each of its axes."""
    found: dict[Term, dict[Axis, set[object]]] = defaultdict(lambda: defaultdict(set))
    for store in loops.nest.all_stores:
        for axis in store.value.axes:
            found[store.value][axis].add(None)
    for term in reversed(loops.nest.terms):
        for operand, axis in ((x, axis) for x in term.operands for axis in x.axes):
            own = {loops.followers.get(term, term)}
            found[operand][axis] |= own if axis in term.bound else found[term][axis]
    return found
