"""The block sizes that a kernel might take, best first by a rough cost. The tuner times them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.passes.pin import MAX_SHARE
from ascend_xla_backend.tiler.affine import Affine, Axis, axes_of
from ascend_xla_backend.tiler.loops import Loops
from ascend_xla_backend.tiler.terms import Access, Term

TILINGS = 12  # offered to the tuner
MAX_VARIED = 4  # axes; the others take blocks of 1
MAX_PIECES = 500  # instructions, roughly, beyond which compiling is slow

# Rough costs in cycles. They only rank tilings, and are not the timing model.
_START_UP, _TRANSFER, _TURN, _ROUND_TRIP = 40, 120, 400, 1500
_LANES, _VECTOR_RATE, _CUBE_RATE, _SHORT_ROW = 64, 40, 64, 256
_PIECE_ROWS = 32
_EFFORT = dict.fromkeys(("tanh", "erf", "erfc", "pow", "log1p", "expm1"), 16) | {"logistic": 4}

Sizes = Mapping[Axis, Any]  # each an array, with one entry for each candidate
Choice = Sequence[int]  # a block size for each tiled axis, then how many steps are in flight


def choices(loops: Loops, chip: Chip) -> list[Choice]:
    """The first is the default."""
    tiled = loops.tiled
    varied = {*tiled[-2:], *sorted(tiled[:-2], key=lambda x: -x.size)[: MAX_VARIED - 2]}
    options = [_options(axis, loops, chip) if axis in varied else [1] for axis in tiled]
    columns = [x.ravel().astype(float) for x in np.meshgrid(*options, indexing="ij")]
    sizes = {axis: float(axis.size) for axis in loops.axes} | dict(zip(tiled, columns, strict=True))
    if recurrence := loops.nest.recurrence:
        sizes[recurrence.time] = 1.0
    best = np.argsort(np.atleast_1d(_cycles(loops, sizes, chip)), kind="stable")[:TILINGS]

    found: list[Choice] = []
    for blocks in (tuple(int(column[n]) for column in columns) for n in best):
        pairs = zip(tiled, blocks, strict=True)
        has_loop = recurrence or any(n < x.size and x not in loops.nest.parallel for x, n in pairs)
        depths = (4, 8, 2) if has_loop else (2, 1)
        found += [(*blocks, buffers) for buffers in depths[: 3 if loops.on_vector_cores else 1]]
    return found


def _options(axis: Axis, loops: Loops, chip: Chip) -> list[int]:
    """Powers of two, and sizes that share the axis out evenly."""
    size, unit = axis.size, 16 if axis == loops.axes[-1] or loops.nest.of_kind("dot") else 1
    shares = (2, 3, 4, 5, chip.groups, 2 * chip.groups, 4 * chip.groups)
    even = {-(-size // (n * unit)) * unit for n in shares}
    return sorted({size} | {n for n in even | {2**k for k in range(17)} if n < size})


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
    last = next(
        (x for x, n in zip(access.index[::-1], access.shape[::-1], strict=True) if n > 1), None
    )
    is_adjacent = last and last.strides and last.strides[0][1] == 1
    run = sizes[axes[-1]] if is_adjacent else 1.0
    bytes_ = count * rows * columns / run * np.maximum(run * access.node.dtype.itemsize, _SHORT_ROW)
    pieces = np.where(run > 1, _pieces(count, rows, columns), 2 * count * rows)
    return pieces * _TRANSFER + bytes_ / _VECTOR_RATE, pieces


def _arithmetic(term: Term, axes: Sequence[Axis], sizes: Sizes) -> tuple[Any, Any]:
    count, rows, columns = _tiles(axes, sizes)
    effort = _EFFORT.get(term.name, 1) if term.kind == "map" else 3
    if term.kind == "along":
        effort = 3 * term.bound[0].size.bit_length()
    pieces = _pieces(count, rows, columns) * effort
    return pieces * _START_UP + 1.5 * effort * count * rows * (
        np.ceil(columns / _LANES) + 0.5
    ), pieces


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


def _cycles(loops: Loops, sizes: Sizes, chip: Chip) -> Any:
    nest, passes, is_cube_only = loops.nest, _passes(loops), not loops.on_vector_cores
    trips = {axis: np.ceil(axis.size / sizes[axis]) for axis in loops.axes}

    def repeats(axes: Sequence[Axis], term: Term | None = None) -> Any:
        counts = ((trips[x], len(passes[term][x]) if term else 1, x in nest.parallel) for x in axes)
        return _product(np.where(n > 1, n * max(p, 1), 1) for n, p, apart in counts if not apart)

    costs, cube, held, state = [], 0.0, 1.0, 0.0
    for term in nest.terms:
        axes = loops.ordered(term.axes + term.bound)
        if term.kind == "dot":
            cycles, pieces = _matmul(term, loops, sizes)
            cube += cycles * repeats(axes, term)
            costs.append((0 if is_cube_only else _ROUND_TRIP, pieces, repeats(axes, term)))
        if term.kind == "constant" or term not in loops.on_vector_cores:
            continue
        if term.kind in ("load", "dot"):
            result = loops.ordered(term.axes)
            access = term.attribute or _in_workspace(term, result)
            costs.append((*_transfer(access, sizes), repeats(axes, term)))
        else:
            costs.append((*_arithmetic(term, axes, sizes), repeats(axes, term)))
        if term.bound:
            costs.append((_TURN, 0, repeats(axes, term)))
        if term.kind in ("reduce", "along"):  # a few rows at a time pass through it and its users
            _, rows, columns = _tiles(axes, sizes)
            rows = np.minimum(rows, _PIECE_ROWS) if axes[-1] in term.bound else rows
            held = np.maximum(held, 4 * rows * columns)
    for store in nest.recurrence.updates if nest.recurrence else ():
        state += 4 * _product(sizes[axis] for axis in axes_of(store.access.index))
    for store in () if is_cube_only else nest.stores:
        costs.append((*_transfer(store.access, sizes), repeats(axes_of(store.access.index))))

    vector = sum((cycles * times for cycles, _, times in costs), _TURN)
    spills = 1 + 0.3 * np.maximum(0, np.log2(2.5 * held / chip.capacity("UB")))
    spills *= np.where(state > MAX_SHARE * chip.capacity("UB"), 2, 1)
    irregular = [axis for axis in loops.tiled if axis not in loops.regular]
    copies = _product(1 + (x.size % sizes[x] > 0) + bool(loops.edges(x)) for x in irregular)
    code = np.maximum(1, copies * sum(pieces for _, pieces, _ in costs) / MAX_PIECES)
    steps = _product(trips[axis] for axis in nest.parallel)
    on_cube = cube * np.ceil(steps / chip.groups)
    on_vector = 0 if is_cube_only else vector * spills * np.ceil(steps / (2 * chip.groups))
    overlapped = np.maximum(on_cube, on_vector) + 0.5 * np.minimum(on_cube, on_vector)
    return overlapped * code * copies**0.1


def _in_workspace(term: Term, axes: Sequence[Axis]) -> Access:
    return Access(term.node, tuple(x.size for x in axes), tuple(map(Affine.of, axes)))
