"""A pallas_call's grid and BlockSpecs, as loops and windows on global memory.

A block is seldom copied: its ref views the array where it lies. So an output that several grid
steps revisit simply accumulates in place.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_internals import BlockMapping, GridMapping
from ascend_xla_backend.jax_types import Params, Shaped
from ascend_xla_backend.kernel.frontend.arithmetic import separate_arithmetic
from ascend_xla_backend.kernel.frontend.block_specs import BlockCopy, locate_block
from ascend_xla_backend.kernel.frontend.blocks import Block, bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.grid import blocks_to_copy, parallel_axes, scalars_written
from ascend_xla_backend.kernel.frontend.interpreter import Context, GridAxis
from ascend_xla_backend.kernel.frontend.keys import without_keys
from ascend_xla_backend.kernel.frontend.ranges import RangeBuilder, declare_counter
from ascend_xla_backend.kernel.frontend.refs import Ref
from ascend_xla_backend.kernel.frontend.rules.memory import scratch_ref
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.kernels import KernelInterface, ParallelAxis, TileKernel
from ascend_xla_backend.program.control import For, Let
from ascend_xla_backend.program.memory import Role, Tensor
from ascend_xla_backend.program.scalars import AffineExpr, Index, variable
from ascend_xla_backend.program.storage import from_stored, stored_type, to_stored

DEFAULT_BUFFERS = 2  # as in Pallas's own pipeline
PIN_SCRATCH = {"ascend_scratch": "UB"}  # as a pallas_call's metadata


def translate(avals: Sequence[Shaped], params: Params, chip: Chip) -> TileKernel:
    """Builds a pallas_call's tile IR.

    `avals` are the call's operands: dynamic grid extents, prefetched scalars, and then inputs.
    """
    builder = RangeBuilder()
    builder.source = source = jax_internals.source_of_kernel(params["jaxpr"])
    try:
        return separate_arithmetic(_translate(builder, avals, params, chip))
    except AscendError as error:  # one about the call as a whole points at the kernel's definition
        raise AscendError(error.problem, error.source or source, fix=error.fix) from None


def _translate(builder: Builder, avals: Sequence[Shaped], params: Params, chip: Chip) -> TileKernel:
    if params.get("mesh") is not None:
        raise AscendError("kernels over a core mesh are not supported.", fix="Use a grid.")
    interpret = partial(_interpret, avals, params)
    avals, params = without_keys(avals, params)
    mapping = params["grid_mapping"]
    operands, results = _arrays(avals, params)
    dynamic = mapping.num_dynamic_grid_bounds
    first_input = len(avals) - mapping.num_inputs
    prefetched = operands[dynamic:first_input]

    bounds = (ref.load(builder).index(builder) for ref in operands[:dynamic])
    prologue, extents = builder.region_with(
        lambda: [n if isinstance(n, int) else next(bounds) for n in mapping.grid]
    )
    counters = [variable(f"grid{axis}") for axis in range(len(extents))]
    for counter, extent in zip(counters, extents, strict=True):
        declare_counter(builder, counter, extent)
    positions: list[Index] = [0 if n == 1 else i for i, n in zip(counters, extents, strict=True)]
    visible = (axis for axis in range(len(extents)) if axis not in mapping.vmapped_dims)
    context = Context(
        builder, chip, tuple(GridAxis(positions[axis], extents[axis]) for axis in visible)
    )
    parallel = [axis for axis in parallel_axes(params) if extents[axis] != 1]
    loops = [axis for axis, extent in enumerate(extents) if extent != 1 and axis not in parallel]
    arrays = list(zip(operands[first_input:] + results, mapping.block_mappings, strict=True))

    def job() -> None:
        scratch = [scratch_ref(builder, aval) for aval in mapping.scratch_avals]
        if PIN_SCRATCH.items() <= dict(params.get("metadata") or {}).items():
            scratch = [replace(x, tensor=replace(x.tensor, is_pinned=True)) for x in scratch]
        for number in scalars_written(params):
            original = prefetched[number]
            prefetched[number] = Ref.scratch(original.shape, original.dtype)
            prefetched[number].store(builder, original.load(builder))
        copies = {
            number: BlockCopy(builder, *arrays[number], copying)
            for number, copying in blocks_to_copy(params, loops).items()
        }

        def block(number: int, array: Ref, spec: BlockMapping) -> Ref:
            step_indices = [Block.of(position, "i32") for position in positions]
            mapped = context.evaluate(spec.index_map_jaxpr, *step_indices, *prefetched)
            indices = [x.index(builder) for x in mapped]
            if number in copies:
                return copies[number].move_to(indices)
            return locate_block(builder, array, spec, indices)

        def step() -> None:
            blocks = [block(number, *pair) for number, pair in enumerate(arrays)]
            context.evaluate(params["jaxpr"], *prefetched, *blocks, *scratch)

        _nest(builder, [(counters[axis], extents[axis]) for axis in loops], step)
        for copy in copies.values():
            copy.write_back()

    interface = KernelInterface(
        kernel_name(params),
        tuple(ref.tensor for ref in operands),
        tuple(ref.tensor for ref in results),
        interpret=interpret,
    )
    lets = tuple(statement for statement in prologue if isinstance(statement, Let))
    assert lets == prologue, "an extent is read by the scalar unit"
    return TileKernel(
        interface,
        lets,
        tuple(ParallelAxis(counters[axis], extents[axis]) for axis in parallel),
        builder.region(job),
        _buffers(mapping),
    )


def _interpret(
    avals: Sequence[Shaped], params: Params, operands: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Runs a call on Pallas's interpreter. The arrays are in the types that its Program has."""

    def run(stored: Sequence[Array]) -> list[Array]:
        arrays = list(map(from_stored, stored, avals))
        return list(map(to_stored, jax_internals.interpret_pallas_call(arrays, params)))

    return list(map(np.asarray, jax.jit(run)(operands)))


def _buffers(mapping: GridMapping) -> int:
    """The most buffers that any block asks for with `pl.Buffered`."""
    modes = filter(None, (spec.pipeline_mode for spec in mapping.block_mappings))
    return max((max(mode.buffer_count, 1) for mode in modes), default=DEFAULT_BUFFERS)


def kernel_name(params: Params) -> str:
    name = _identifier(params.get("name") or params["jaxpr"].debug_info.func_name)
    return name if name.isidentifier() else f"kernel_{name}"


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "kernel"


def _arrays(avals: Sequence[Shaped], params: Params) -> tuple[list[Ref], list[Ref]]:
    """Whole-array refs for the operands and the results. An aliased pair shares its tensor."""
    dynamic = params["grid_mapping"].num_dynamic_grid_bounds
    jaxpr, _ = jax_internals.open_jaxpr(params["jaxpr"])
    given = jaxpr.debug_info.arg_names or ()
    names = ["extent"] * dynamic + [_identifier(name).removesuffix("_ref") for name in given]
    taken: set[str] = set()

    def array(number: int, aval: Shaped) -> Ref:
        dtype = dtype_name(aval.dtype)
        name = names[number] if number < len(names) else ""
        if not name.isidentifier() or [*names, "constants", "workspace"].count(name) > 1:
            name = f"{name if name.isidentifier() else 'array'}_{number}"
        while name in taken:
            name += "_"
        taken.add(name)
        stored, shape = stored_type(aval)
        role: Role = "input" if number < len(avals) else "output"
        data = aval if isinstance(aval, np.ndarray) and dtype == "i32" else None
        ref = Ref.of(Tensor(name, role, stored, shape, data), dtype, aval.shape)
        return replace(ref, is_packed=bits_of(dtype) == 4)

    arrays = [array(number, aval) for number, aval in enumerate([*avals, *params["out_avals"]])]
    operands = arrays[: len(avals)]
    results = arrays[len(avals) :]
    for operand, result in params["input_output_aliases"]:
        operands[dynamic + operand] = results[result]
    return operands, results


def _nest(
    builder: Builder, loops: Sequence[tuple[AffineExpr, Index]], inner: Callable[[], None]
) -> None:
    """Emits `inner` inside a loop for each counter and extent, the first outermost."""
    if not loops:
        return inner()
    counter, extent = loops[0]
    body = builder.region(lambda: _nest(builder, loops[1:], inner))
    builder.append(For(counter, 0, extent, 1, body))
