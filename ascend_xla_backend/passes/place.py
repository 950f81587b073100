"""Deals a kernel's parallel steps to core groups, and splits it into cube and vector streams.

A group's two vector cores each take a step of their own, and its cube serves both. The cube
signals both at once, so two steps can be paired only if they reach the same matmuls in the same
order. A vector core with no step must still answer the cube.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.ir.builder import Builder
from ascend_xla_backend.ir.control import (
    Body,
    Control,
    For,
    If,
    Let,
    map_regions,
    map_segments,
    regions,
    rename,
    variables_read,
    walk,
)
from ascend_xla_backend.ir.scalars import Index, Real, Sum, name_of, variable
from ascend_xla_backend.ir.tiles import Kernel, Op
from ascend_xla_backend.passes.cube import CubeEmitter
from ascend_xla_backend.passes.prune import prune
from ascend_xla_backend.program.program import GROUP, LANE, Instruction

# Cross-core flags count, and both cores take matmuls in order, so one id each way is enough.
OPERANDS_READY, RESULT_READY = 0, 1
JOB = variable("job")


def place(kernel: Kernel, chip: Chip) -> tuple[int, Body, Body]:
    """How many groups to launch, the cube's stream and the vector cores'.

    The vector stream keeps each `gemm`, for `synchronise` to turn into flags.
    """
    on_cube = _with_gemms_as(kernel.body, lambda op: [op])
    idle = _with_gemms_as(kernel.body, _answer)
    steering = {name for statement in walk(idle) for name in variables_read(statement)}
    follows_data = any(isinstance(item, Op) and item.name == "meet" for item in walk(on_cube))
    shared = [axis for axis in kernel.parallel if follows_data or name_of(axis[0]) in steering]
    paired = [axis for axis in kernel.parallel if axis not in shared]

    builder, sizes = Builder("p"), dict[str, Index]()

    def count_jobs() -> None:
        sizes["steps"] = reduce(builder.product, [1, *(extent for _, extent in paired)])
        sizes["pairs"] = builder.index("div", sizes["steps"] + 1, 2)
        sizes["jobs"] = reduce(builder.product, (extent for _, extent in shared), sizes["pairs"])

    prologue = kernel.prologue + builder.region(count_jobs)
    steps, pairs, jobs = sizes.values()
    groups = max(1, min(chip.groups, jobs)) if isinstance(jobs, int) else chip.groups
    positions: dict[str, Index] = {}

    def locate() -> None:
        *outer, pair = builder.unravel(JOB, [*(extent for _, extent in shared), pairs])
        inner = builder.unravel(2 * pair + LANE, [extent for _, extent in paired])
        positions.update(zip((name_of(i) for i, _ in shared + paired), outer + inner, strict=True))
        if isinstance(steps, int) and steps % 2 == 0:
            sizes["busy"] = sizes["both"] = 1
        else:
            sizes["busy"] = builder.index("lt", 2 * pair + LANE, steps)
            sizes["both"] = builder.index("lt", 2 * pair + 1, steps)

    lets = builder.region(locate)

    def stream(body: Body) -> Body:
        return prune((*prologue, For(JOB, GROUP, jobs, groups, body)))

    vector = (*lets, *rename(_either(sizes["busy"], kernel.body, idle), positions))
    work = prune((*lets, *rename(on_cube, positions)))
    first = rename(work, {name_of(LANE): 0})
    both = _zip_lanes(first, rename(work, _second_lane_names(work)))
    # `first` sets these variables again, to the same values.
    cube = _either(sizes["both"], _serve(both, chip), _serve(first, chip))
    cube = (*(() if sizes["both"] == 1 else rename(lets, {name_of(LANE): 0})), *cube)
    return groups, stream(cube), stream(vector)


def _with_gemms_as(body: Body, replacement: Callable[[Op], list[Any]]) -> Body:
    """Only the matmuls, replaced, and the scalar code that they depend on."""

    def keep(item: Any) -> list[Any]:
        return replacement(item) if isinstance(item, Op) else [item] * isinstance(item, Let)

    return prune(map_segments(body, lambda segment: tuple(x for i in segment for x in keep(i))))


def _answer(op: Op) -> list[Instruction]:
    return [
        Instruction("signal_core", ("MTE3", OPERANDS_READY), op.source),
        Instruction("wait_core", (RESULT_READY,), op.source),
    ]


def _either(condition: Index, body: Body, otherwise: Body) -> Body:
    if isinstance(condition, int):
        return body if condition else otherwise
    return (If(condition, body, otherwise),)


def _has_gemm(statement: Any) -> bool:
    return any(isinstance(item, Op) for item in walk((statement,)))


def _second_lane_names(body: Body) -> dict[str, Any]:
    names: dict[str, Any] = {name_of(LANE): 1}
    for item in walk(body):
        if isinstance(item, Let) or (isinstance(item, For) and not _has_gemm(item)):
            target: Sum | Real = item.target if isinstance(item, Let) else item.index
            name = name_of(target)
            names[name] = Real(f"{name}b") if isinstance(target, Real) else variable(f"{name}b")
    return names


def _zip_lanes(first: Body, second: Body) -> Body:
    """Both lanes' statements in step, under the first lane's control flow."""
    body: list[Any] = []
    for a, b in zip(first, second, strict=True):
        if isinstance(a, Control) and _has_gemm(a):
            others = iter(regions(b))
            body.append(map_regions(a, lambda region: _zip_lanes(region, next(others))))  # noqa: B023
        elif isinstance(a, Op):
            body.append(Op("gemms", (a, b), a.shape, a.dtype, source=a.source))
        else:
            body += [a, b]
    return tuple(body)


def _serve(body: Body, chip: Chip) -> Body:
    def serve_segment(segment: Body) -> Body:
        emitter, served = CubeEmitter(chip), []
        for item in segment:
            if not isinstance(item, Op):
                served.append(item)
                continue
            served.append(Instruction("wait_core", (OPERANDS_READY,), item.source))
            gemms = (op for op in item.tiles or [item] if op.name == "gemm")
            served += (x for gemm in gemms for x in emitter.gemm(gemm))
            served.append(Instruction("signal_core", ("FIX", RESULT_READY), item.source))
        return tuple(served)

    return map_segments(body, serve_segment)
