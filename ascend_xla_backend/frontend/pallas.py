"""A pallas_call's grid and BlockSpecs, as loops and windows on global memory.

A block is not copied: its ref views the array where it lies. So an output that several grid steps
revisit simply accumulates in place.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.experimental import pallas as pl

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.frontend.blocks import Block, dtype_name
from ascend_xla_backend.frontend.grid import parallel_axes, refs_to_copy
from ascend_xla_backend.frontend.interpreter import Context
from ascend_xla_backend.frontend.refs import Ref, Span
from ascend_xla_backend.frontend.rules.memory import scratch_ref
from ascend_xla_backend.ir.builder import Builder
from ascend_xla_backend.ir.control import For, If
from ascend_xla_backend.ir.memory import Tensor
from ascend_xla_backend.ir.scalars import Index, Sum, variable
from ascend_xla_backend.ir.tiles import Kernel


def translate(avals: Sequence[Any], params: Mapping[str, Any]) -> Kernel:
    """`avals` are the call's operands: dynamic grid extents, prefetched scalars, then inputs."""
    if params.get("mesh") is not None:
        raise AscendError("kernels over a core mesh are not supported. Use a grid.")
    builder, mapping = Builder(), params["grid_mapping"]
    operands, results = _arrays(avals, params)
    dynamic, fixed = mapping.num_dynamic_grid_bounds, len(avals) - mapping.num_inputs
    prefetched = operands[dynamic:fixed]

    extents: list[Index] = []
    bounds = (ref.load(builder).index(builder) for ref in operands[:dynamic])
    prologue = builder.region(
        lambda: extents.extend(n if isinstance(n, int) else next(bounds) for n in mapping.grid)
    )
    counters = [variable(f"grid{axis}") for axis in range(len(extents))]
    positions: list[Index] = [0 if n == 1 else i for i, n in zip(counters, extents, strict=True)]
    visible = (axis for axis in range(len(extents)) if axis not in mapping.vmapped_dims)
    context = Context(builder, tuple((positions[axis], extents[axis]) for axis in visible))
    parallel = [axis for axis in parallel_axes(params) if extents[axis] != 1]
    loops = [(counters[a], n) for a, n in enumerate(extents) if n != 1 and a not in parallel]

    def job() -> None:
        scratch = [scratch_ref(aval) for aval in mapping.scratch_avals]
        held = {index: builder.integer_variable() for index in refs_to_copy(params, bool(loops))}
        for block_held in held.values():
            builder.assign(block_held, -1)

        def step() -> None:
            arguments = [*(Block.of(position, "i32") for position in positions), *prefetched]
            blocks = [
                _block(context, array, spec, context.evaluate(spec.index_map_jaxpr, *arguments))
                for array, spec in zip(
                    operands[fixed:] + results, mapping.block_mappings, strict=True
                )
            ]
            for index, block_held in held.items():
                blocks[index] = _private_copy(builder, blocks[index], block_held)
            context.evaluate(params["jaxpr"], *prefetched, *blocks, *scratch)

        _nest(builder, loops, step)

    return Kernel(
        kernel_name(params),
        tuple(ref.tensor for ref in operands),
        tuple(ref.tensor for ref in results),
        prologue,
        tuple((counters[axis], extents[axis]) for axis in parallel),
        builder.region(job),
    )


def kernel_name(params: Mapping[str, Any]) -> str:
    return _identifier(params.get("name") or params["jaxpr"].debug_info.func_name)


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "kernel"


def _arrays(avals: Sequence[Any], params: Mapping[str, Any]) -> tuple[list[Ref], list[Ref]]:
    """Whole-array refs for the operands and the results. An aliased pair shares its tensor."""
    dynamic = params["grid_mapping"].num_dynamic_grid_bounds
    given = jax_internals.open_jaxpr(params["jaxpr"])[0].debug_info.arg_names or ()
    names = ["extent"] * dynamic + [_identifier(name).removesuffix("_ref") for name in given]

    def array(number: int, aval: Any) -> Ref:
        name, dtype = names[number] if number < len(names) else "", dtype_name(aval.dtype)
        if not name.isidentifier() or names.count(name) > 1:
            name = f"{name if name.isidentifier() else 'array'}_{number}"
        stored = "i8" if dtype == "bool" else dtype
        role = "input" if number < len(avals) else "output"
        return Ref.of(Tensor(name, role, stored, tuple(aval.shape)), dtype)  # type: ignore[arg-type]

    arrays = [array(number, aval) for number, aval in enumerate([*avals, *params["out_avals"]])]
    operands, results = arrays[: len(avals)], arrays[len(avals) :]
    for operand, result in params["input_output_aliases"]:
        operands[dynamic + operand] = results[result]
    return operands, results


def _nest(builder: Builder, loops: Sequence[tuple[Sum, Index]], inner: Callable[[], None]) -> None:
    if not loops:
        return inner()
    body = builder.region(lambda: _nest(builder, loops[1:], inner))
    builder.append(For(loops[0][0], 0, loops[0][1], 1, body))


def _block(context: Context, array: Ref, spec: Any, indices: Sequence[Block]) -> Ref:
    builder = context.builder
    selection: list[Index | Span] = []
    axes = list(array.axes)
    if len(indices) != len(axes):
        raise AscendError("pl.BoundedSlice is not supported. Use blocks of a fixed size.")
    for number, (dimension, block) in enumerate(zip(spec.block_shape, indices, strict=True)):
        index, whole = block.index(builder), axes[number].size
        if isinstance(dimension, pl.Squeezed):
            selection.append(index)
            continue
        size, by_element = dimension.block_size, isinstance(dimension, pl.Element)
        if by_element and dimension.padding[0]:
            raise AscendError(
                "pl.Element with low padding is not supported. Pad the array instead."
            )
        selection.append(Span(index if by_element else index * size, size))
        if by_element or whole % size:
            axes[number] = replace(axes[number], room=whole)
    return replace(array, axes=tuple(axes)).select(builder, selection)


def _private_copy(builder: Builder, block: Ref, block_held: Sum) -> Ref:
    """A copy of an input block that, as in Pallas, is fetched again only when the block moves."""
    copy = Ref.scratch(block.shape, block.dtype)
    moved = builder.index("ne", builder.snapshot(block_held), block.offset)
    builder.append(If(moved, builder.region(lambda: copy.store(builder, block.load(builder)))))
    builder.assign(block_held, block.offset)
    return copy
