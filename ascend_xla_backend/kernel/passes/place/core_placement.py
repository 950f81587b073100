"""Deals a kernel's parallel steps to core groups, and splits it into cube and vector streams.

A group's two vector cores each take a step of their own, and its cube serves both. The cube
signals both at once, so two steps can be paired only if they reach the same matmuls in the same
order. A vector core with no step must still answer the cube. A kernel that needs only one kind of
core leaves the other alone.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.tiles import Kernel, Op
from ascend_xla_backend.kernel.ir.variables import Body, rename
from ascend_xla_backend.kernel.passes.canonicalise.dead_code import prune
from ascend_xla_backend.kernel.passes.place.gemm_lowering import CubeEmitter
from ascend_xla_backend.kernel.passes.place.handshakes import (
    OPERANDS_READY,
    RESULT_READY,
    by_exchange,
    plan_exchanges,
)
from ascend_xla_backend.program.control import (
    Control,
    For,
    If,
    Let,
    map_basic_blocks,
    map_regions,
    regions,
    variables_read,
    walk,
)
from ascend_xla_backend.program.program import GROUP, LANE, Instruction, variable_set
from ascend_xla_backend.program.scalars import AffineExpr, FloatVariable, Index, name_of, variable

JOB = variable("job")
Axes = list[tuple[AffineExpr, Index]]


def place(kernel: Kernel, chip: Chip) -> tuple[int, Body, Body]:
    """How many groups to launch, the cube's stream and the vector cores'.

    The vector stream keeps each `gemm`, for `synchronise` to turn into flags.
    """
    if not any(isinstance(item, Op) for item in walk(kernel.body)):
        groups, vector = _alone(kernel, chip, lanes=2)
        return groups, (), vector
    if not any(isinstance(item, Instruction) for item in walk(kernel.body)):
        groups, cube = _alone(kernel, chip, lanes=1)
        return groups, _serve(rename(cube, {name_of(LANE): 0}), chip, signals=False), ()
    body = map_basic_blocks(kernel.body, partial(plan_exchanges, chip=chip))
    return _together(replace(kernel, body=body), chip)


def _groups(jobs: Index, chip: Chip) -> int:
    return max(1, min(chip.groups, jobs)) if isinstance(jobs, int) else chip.groups


def _count(builder: Builder, axes: Axes) -> Index:
    return reduce(builder.product, [1, *(extent for _, extent in axes)])


def _positions(builder: Builder, index: Index, axes: Axes) -> dict[str, Index]:
    digits = builder.unravel(index, [extent for _, extent in axes])
    return {name_of(axis): digit for (axis, _), digit in zip(axes, digits, strict=True)}


def _alone(kernel: Kernel, chip: Chip, lanes: int) -> tuple[int, Body]:
    """For `lanes` cores of each group, which have no need to keep in step."""
    builder, axes = Builder("p"), list(kernel.parallel)
    counting, steps = builder.region_with(lambda: _count(builder, axes))
    groups = _groups(steps, chip)
    lets, positions = builder.region_with(lambda: _positions(builder, JOB, axes))
    first = GROUP + LANE * (groups * (lanes - 1))
    loop = For(JOB, first, steps, lanes * groups, lets + rename(kernel.body, positions))
    return groups, prune((*kernel.prologue, *counting, loop))


def _together(kernel: Kernel, chip: Chip) -> tuple[int, Body, Body]:
    on_cube = _with_gemms_as(kernel.body, lambda op: op)
    idle = _with_gemms_as(kernel.body, lambda op: replace(op, operands=()))
    shared, paired = _split_axes(kernel, idle, chip)
    builder = Builder("p")

    def count() -> tuple[Index, Index, Index]:
        steps = _count(builder, paired)
        pairs = builder.index("div", steps + 1, 2)
        return steps, pairs, builder.product(_count(builder, shared), pairs)

    def locate() -> tuple[dict[str, Index], Index, Index]:
        positions = _positions(builder, JOB, [*shared, (JOB, pairs)])
        pair = positions.pop(name_of(JOB))
        for number, (index, extent) in reversed(list(enumerate(paired))):
            # Steps that differ along one axis alone can share what the cube loads for the others.
            if isinstance(extent, int) and extent % 2 == 0:
                halved = [*paired[:number], (index, extent // 2), *paired[number + 1 :]]
                positions |= _positions(builder, pair, halved)
                positions[name_of(index)] = 2 * positions[name_of(index)] + LANE
                return positions, 1, 1
        positions |= _positions(builder, 2 * pair + LANE, paired)
        return positions, *(builder.index("lt", 2 * pair + x, steps) for x in (LANE, 1))  # type: ignore[return-value]

    counting, (steps, pairs, jobs) = builder.region_with(count)
    lets, (positions, is_busy, are_both_busy) = builder.region_with(locate)
    groups = _groups(jobs, chip)

    def stream(body: Body) -> Body:
        return prune((*kernel.prologue, *counting, For(JOB, GROUP, jobs, groups, body)))

    vector = (*lets, *rename(_either(is_busy, kernel.body, idle), positions))
    work = prune((*lets, *rename(on_cube, positions)))
    first = rename(work, {name_of(LANE): 0})
    both = _zip_lanes(first, rename(work, _second_lane_names(work)))
    cube = _serve(_either(are_both_busy, both, first), chip)
    if not isinstance(are_both_busy, int):  # `first` sets these again, to the same values
        cube = rename(lets, {name_of(LANE): 0}) + cube
    return groups, stream(cube), stream(vector)


def _split_axes(kernel: Kernel, idle: Body, chip: Chip) -> tuple[Axes, Axes]:
    """The axes on which a group's two steps must agree, and those on which they may differ."""
    steering = {name for statement in walk(idle) for name in variables_read(statement)}
    follows_data = any(isinstance(item, Op) and item.name == "meet" for item in walk(idle))
    extents = [
        extent if isinstance(extent, int) else chip.groups + 1 for _, extent in kernel.parallel
    ]
    can_pair = not follows_data and prod(extents) > chip.groups  # else each step gets a cube
    paired = [x for x in kernel.parallel if can_pair and name_of(x[0]) not in steering]
    return [axis for axis in kernel.parallel if axis not in paired], paired


def _with_gemms_as(body: Body, replacement: Callable[[Op], Op]) -> Body:
    """Only the gemms, replaced, and the scalar code that they depend on."""

    def keep(segment: Body) -> Body:
        kept = (x for x in segment if isinstance(x, Op | Let))
        return tuple(replacement(x) if isinstance(x, Op) else x for x in kept)

    return prune(map_basic_blocks(body, keep))


def _either(condition: Index, body: Body, otherwise: Body) -> Body:
    if isinstance(condition, int):
        return body if condition else otherwise
    return (If(condition, body, otherwise),)


def _has_gemm(statement: Any) -> bool:
    return any(isinstance(item, Op) for item in walk((statement,)))


def _second_lane_names(body: Body) -> dict[str, Any]:
    """New names for the variables that may differ between the lanes."""
    names: dict[str, Any] = {name_of(LANE): 1}
    assignments = Counter(variable_set(item) for item in walk(body))

    def visit(region: Body, is_private: bool) -> None:
        for item in region:
            private = is_private or (isinstance(item, Control) and not _has_gemm(item))
            target = variable_set(item)
            if target and (private or isinstance(item, Let)):
                varies = assignments[target] > 1 or not names.keys().isdisjoint(
                    variables_read(item)
                )
                if private or varies:
                    name = name_of(target)
                    names[name] = (
                        FloatVariable if isinstance(target, FloatVariable) else variable
                    )(f"{name}b")
            for inner in regions(item):
                visit(inner, private)

    visit(body, False)
    return names


def _zip_lanes(first: Body, second: Body) -> Body:
    """Both lanes' statements in step, under the first lane's control flow."""
    body: list[Any] = []
    for a, b in zip(first, second, strict=True):
        if isinstance(a, Control) and _has_gemm(a):
            others = iter(regions(b))
            body.append(map_regions(a, lambda region: _zip_lanes(region, next(others))))  # noqa: B023
        elif isinstance(a, Op):  # one exchange serves both
            body.append(replace(a, attribute=a.attribute._replace(answers=False)))
            body.append(replace(b, attribute=b.attribute._replace(opens=False)))
        else:
            body += [a] if a == b else [a, b]
    return tuple(body)


def _serve(body: Body, chip: Chip, signals: bool = True) -> Body:
    builder = Builder("c")

    def exchange(emitter: CubeEmitter, ops: list[Op]) -> None:
        if signals:
            emitter.prefetch(op for op in ops if op.name == "gemm")
            builder.append(Instruction("wait_core", (OPERANDS_READY,), ops[0].source))
            emitter.forget_writable()
        for op in ops:
            if op.name == "gemm":
                emitter.gemm(op)
            if signals and op.attribute.answers:
                builder.append(Instruction("signal_core", ("FIX", RESULT_READY), op.source))

    def serve(segment: Body) -> None:
        emitter = CubeEmitter(chip, builder)
        for item in by_exchange(segment):
            exchange(emitter, item) if isinstance(item, list) else builder.append(item)

    return map_basic_blocks(body, lambda segment: builder.region(lambda: serve(segment)))
