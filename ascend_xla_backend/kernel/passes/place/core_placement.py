"""Deals a kernel's parallel steps to core groups, and splits it into cube and vector streams.

A group's two vector cores, its lanes, each take a step of their own, and its cube serves both. The
cube signals both at once, so two steps can be paired only if they reach the same matmuls in the
same order. A lane with no step must still take part in the handshakes. A kernel that needs only
one kind of core leaves the other alone.

Both streams keep each call to the cube. `lower_matmuls` turns the cube's into instructions, and
`synchronise` turns the vector cores' into flags.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.kernel.ir.builder import ScalarBuilder
from ascend_xla_backend.kernel.ir.dead_code import remove_dead_code
from ascend_xla_backend.kernel.ir.fences import is_fence, map_fenced_blocks
from ascend_xla_backend.kernel.ir.kernels import MachineKernel, ParallelAxis, PlacedKernel
from ascend_xla_backend.kernel.ir.machine import (
    JOB,
    CallKind,
    CubeCall,
    MachineOp,
    has_cube_call,
    has_instruction,
    rename,
)
from ascend_xla_backend.kernel.passes.place.handshakes import plan_handshakes
from ascend_xla_backend.kernel.passes.place.narrow_fields import fit_fields
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    Control,
    ControlFlow,
    For,
    If,
    Let,
    Statement,
    map_basic_blocks,
    map_regions,
    regions,
    variables_read,
    walk,
)
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import GROUP, LANE, Instruction, variable_set
from ascend_xla_backend.program.scalars import FloatVariable, Index, Scalar, name_of, variable

_Builder = ScalarBuilder[MachineOp]
_FIRST_LANE = {name_of(LANE): 0}


class _Streams(NamedTuple):
    groups: int
    cube: Body[MachineOp]
    vector: Body[MachineOp]


class _Counts(NamedTuple):
    """The sizes of a grid whose steps are taken in pairs. A job is one pair."""

    steps: Index  # along the paired axes
    pairs: Index
    jobs: Index


class _JobPosition(NamedTuple):
    """What a core group works out at the start of each job."""

    positions: dict[str, Index]  # of this lane's step, along each parallel axis
    has_step: Index  # whether this lane has one
    both_have_steps: Index


def place(kernel: MachineKernel, chip: Chip) -> PlacedKernel:
    kernel = replace(kernel, body=fit_fields(kernel.body))
    if not has_cube_call(kernel.body):
        groups, vector = _on_one_kind_of_core(kernel, chip, lanes=2)
        streams = _Streams(groups, (), vector)
    elif not has_instruction(kernel.body):
        groups, cube = _on_one_kind_of_core(kernel, chip, lanes=1)
        streams = _Streams(groups, rename(cube, _FIRST_LANE), ())
    else:
        body = map_fenced_blocks(kernel.body, _isolate_barrier)
        body = map_basic_blocks(body, partial(plan_handshakes, chip=chip))
        streams = _on_both_kinds_of_core(replace(kernel, body=body), chip)
    assert kernel.packed, "`pack` comes first"
    return PlacedKernel(kernel.interface, kernel.packed, *streams, _streamed(kernel))


def _streamed(kernel: MachineKernel) -> tuple[Tensor, ...]:
    """The read-only operands whose blocks, as factors of gemms, move along every parallel axis."""
    axes = {name_of(axis.variable) for axis in kernel.parallel if axis.extent != 1}
    moves_with = {axis: {axis} for axis in axes}
    is_streamed: dict[Tensor, bool] = {}

    def axes_of(statement: Statement[MachineOp]) -> set[str]:
        return set().union(*(moves_with.get(name, ()) for name in variables_read(statement)))

    for statement in walk(kernel.body):
        if target := variable_set(statement):
            moves_with[name_of(target)] = axes_of(statement)
        elif isinstance(statement, CubeCall):
            for factor in statement.operands[1:]:
                moves = axes_of(replace(statement, operands=(factor,))) == axes
                is_streamed[factor.tensor] = moves and is_streamed.get(factor.tensor, True)
    return tuple(x for x in kernel.interface.operands if x.read_only and is_streamed.get(x))


def _isolate_barrier(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
    """Gives a barrier a region of its own, since a core drains its pipes at a region's edges."""
    return (If(1, block),) if is_fence(block[0]) else block


def _group_count(jobs: Index, chip: Chip) -> int:
    return max(1, min(chip.groups, jobs)) if isinstance(jobs, int) else chip.groups


def _step_count(builder: _Builder, axes: Sequence[ParallelAxis]) -> Index:
    return reduce(builder.product, [1, *(axis.extent for axis in axes)])


def _positions(builder: _Builder, step: Index, axes: Sequence[ParallelAxis]) -> dict[str, Index]:
    digits = builder.unravel(step, [axis.extent for axis in axes])
    return {name_of(axis.variable): digit for axis, digit in zip(axes, digits, strict=True)}


def _on_one_kind_of_core(
    kernel: MachineKernel, chip: Chip, lanes: int
) -> tuple[int, Body[MachineOp]]:
    """The number of groups, and the stream for `lanes` independent cores of each."""
    builder = _Builder("p")
    counting, steps = builder.region_with(lambda: _step_count(builder, kernel.parallel))
    locating, positions = builder.region_with(lambda: _positions(builder, JOB, kernel.parallel))
    # A launch pays for each group, so both of a group's vector cores are used before the next's.
    groups = _group_count(ceil_div(steps, lanes) if isinstance(steps, int) else steps, chip)
    first = GROUP + LANE * (groups * (lanes - 1))
    loop = For(JOB, first, steps, lanes * groups, locating + rename(kernel.body, positions))
    return groups, remove_dead_code((*kernel.prologue, *counting, loop))


def _on_both_kinds_of_core(kernel: MachineKernel, chip: Chip) -> _Streams:
    calls = _only_calls(kernel.body, lambda call: call)
    idle = _only_calls(kernel.body, _without_work)
    paired = _paired_axes(kernel, idle, chip)
    shared = [axis for axis in kernel.parallel if axis not in paired]
    builder = _Builder("p")
    counting, counts = builder.region_with(lambda: _count(builder, shared, paired))
    locating, job = builder.region_with(lambda: _locate(builder, shared, paired, counts))
    groups = _group_count(counts.jobs, chip)

    def stream(body: Body[MachineOp]) -> Body[MachineOp]:
        loop = For(JOB, GROUP, counts.jobs, groups, body)
        return remove_dead_code((*kernel.prologue, *counting, loop))

    vector = locating + rename(_either(job.has_step, kernel.body, idle), job.positions)
    for_a_lane = remove_dead_code(locating + rename(calls, job.positions))
    first = rename(for_a_lane, _FIRST_LANE)
    second = rename(for_a_lane, _second_lane_names(for_a_lane))
    cube = _either(job.both_have_steps, _zip_lanes(first, second), first)
    if not isinstance(job.both_have_steps, int):  # `first` sets these again, to the same values
        cube = rename(locating, _FIRST_LANE) + cube
    return _Streams(groups, stream(cube), stream(vector))


def _paired_axes(kernel: MachineKernel, idle: Body[MachineOp], chip: Chip) -> list[ParallelAxis]:
    """The axes along which a group's two steps may differ: those that no handshake depends on."""
    has_barrier = any(map(is_fence, walk(idle)))  # then they depend on data
    extents = (x.extent if isinstance(x.extent, int) else chip.groups + 1 for x in kernel.parallel)
    if has_barrier or prod(extents) <= chip.groups:  # each step gets a cube to itself
        return []
    controlling = {name for statement in walk(idle) for name in variables_read(statement)}
    return [axis for axis in kernel.parallel if name_of(axis.variable) not in controlling]


def _count(builder: _Builder, shared: list[ParallelAxis], paired: list[ParallelAxis]) -> _Counts:
    steps = _step_count(builder, paired)
    pairs = builder.index("div", steps + 1, 2)
    return _Counts(steps, pairs, builder.product(_step_count(builder, shared), pairs))


def _locate(
    builder: _Builder, shared: list[ParallelAxis], paired: list[ParallelAxis], counts: _Counts
) -> _JobPosition:
    positions = _positions(builder, JOB, [*shared, ParallelAxis(JOB, counts.pairs)])
    pair = positions.pop(name_of(JOB))
    for axis in reversed(paired):
        # Steps that differ along one axis alone can share what the cube loads for the others.
        if isinstance(axis.extent, int) and axis.extent % 2 == 0:
            halved = ParallelAxis(axis.variable, axis.extent // 2)
            positions |= _positions(builder, pair, [halved if x == axis else x for x in paired])
            name = name_of(axis.variable)
            positions[name] = 2 * positions[name] + LANE
            return _JobPosition(positions, has_step=1, both_have_steps=1)
    positions |= _positions(builder, 2 * pair + LANE, paired)
    has_step = builder.index("lt", 2 * pair + LANE, counts.steps)
    both_have_steps = builder.index("lt", 2 * pair + 1, counts.steps)
    return _JobPosition(positions, has_step, both_have_steps)


def _only_calls(body: Body[MachineOp], change: Callable[[CubeCall], CubeCall]) -> Body[MachineOp]:
    """The calls to the cube, each changed, with the scalar code that they depend on."""

    def keep(block: BasicBlock[MachineOp]) -> Body[MachineOp]:
        kept = (x for x in block if not isinstance(x, Instruction))
        return tuple(change(x) if isinstance(x, CubeCall) else x for x in kept)

    return remove_dead_code(map_basic_blocks(body, keep))


def _without_work(call: CubeCall) -> CubeCall:
    if call.kind is not CallKind.GEMM:
        return call
    return replace(call, kind=CallKind.HANDSHAKE, operands=(), transposed=(), scale=None)


def _either(condition: Index, body: Body[MachineOp], otherwise: Body[MachineOp]) -> Body[MachineOp]:
    if isinstance(condition, int):
        return body if condition else otherwise
    return (If(condition, body, otherwise),)


def _second_lane_names(body: Body[MachineOp]) -> dict[str, Scalar]:
    """New names for the variables that may differ between the lanes."""
    names: dict[str, Scalar] = {name_of(LANE): 1}
    assignments = Counter(map(variable_set, walk(body)))

    def may_differ(statement: Statement[MachineOp]) -> bool:
        if not isinstance(statement, Let):
            return False
        is_mutable = assignments[statement.target] > 1
        return is_mutable or not names.keys().isdisjoint(variables_read(statement))

    def visit(region: Body[MachineOp], is_in_private: bool) -> None:
        for statement in region:
            # Each lane gets its own copy of control flow that holds no call.
            is_scalar_control = isinstance(statement, Control) and not has_cube_call((statement,))
            is_private = is_in_private or is_scalar_control
            target = variable_set(statement)
            if target and (is_private or may_differ(statement)):
                name = name_of(target)
                is_float = isinstance(target, FloatVariable)
                names[name] = FloatVariable(f"{name}b") if is_float else variable(f"{name}b")
            for inner in regions(statement):
                visit(inner, is_private)

    visit(body, False)
    return names


def _zip_lanes(first: Body[MachineOp], second: Body[MachineOp]) -> Body[MachineOp]:
    """Both lanes' statements in step, under the first lane's control flow."""
    body: list[Statement[MachineOp]] = []
    for a, b in zip(first, second, strict=True):
        if isinstance(a, Control) and has_cube_call((a,)):
            body.append(_zip_regions(a, regions(b)))
        elif isinstance(a, CubeCall) and isinstance(b, CubeCall):  # one handshake serves both
            body += [replace(a, signals=False), replace(b, waits=False)]
        else:
            body += [a] if a == b else [a, b]
    return tuple(body)


def _zip_regions(
    first: ControlFlow[MachineOp], second: list[Body[MachineOp]]
) -> ControlFlow[MachineOp]:
    others = iter(second)
    return map_regions(first, lambda region: _zip_lanes(region, next(others)))
