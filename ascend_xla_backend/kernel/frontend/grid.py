"""What a pallas_call's grid allows: which axes run side by side, and which blocks are copied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.experimental import pallas as pl
from jax.extend.core import Var, jaxprs_in_params

from ascend_xla_backend.jax_internals import block_type, open_jaxpr

_ACCESSES = {
    **dict.fromkeys(("get", "masked_load"), ("read",)),
    **dict.fromkeys(("swap", "masked_swap"), ("write",)),
    "addupdate": ("read", "write"),
}


@dataclass(frozen=True)
class Copying:
    fetches: bool
    writes_back: bool


def parallel_axes(params: Mapping[str, Any]) -> list[int]:
    """Those that the kernel declares parallel, those from vmap, and those that plainly are."""
    mapping = params["grid_mapping"]
    axes = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    semantics = getattr(params.get("compiler_params"), "dimension_semantics", None) or ()
    if scalars_written(params):  # they carry state from each step to the next
        axes = []
    elif semantics:
        kinds = [str(getattr(kind, "value", kind)) for kind in semantics][-len(axes) :]
        axes = [axis for axis, kind in zip(axes, kinds, strict=False) if kind == "parallel"]
        # An output block that stays put may be serving as scratch, which on a TPU is private.
        axes = [a for a in axes if all(_moves(spec, a) for spec in _output_blocks(mapping))]
    else:
        axes = [axis for axis in axes if _steps_are_apart(params, axis)]
    return sorted([*mapping.vmapped_dims, *axes])


def scalars_written(params: Mapping[str, Any]) -> list[int]:
    """The prefetched scalars that the kernel uses as scratch."""
    count = params["grid_mapping"].num_index_operands
    return sorted({n + count for kind, n in _block_uses(params) if kind == "write" and n < 0})


def blocks_to_copy(params: Mapping[str, Any], loops: Sequence[int]) -> dict[int, Copying]:
    """Blocks that cannot be used where they lie. `loops` are the grid axes that run in order.

    Pallas gives a kernel a copy of each block. That shows if the kernel writes to an input, reads
    one after writing to an output that shares its array, or reads back an output's padding.
    """
    mapping, uses = params["grid_mapping"], _block_uses(params)
    inputs, specs = mapping.num_inputs, mapping.block_mappings
    aliases = {
        a - mapping.num_index_operands: inputs + b for a, b in params["input_output_aliases"]
    }
    copied = {}
    for number, spec in enumerate(specs):
        read, write = ("read", number), ("write", aliases.get(number))
        if _is_in_main_memory(spec):
            continue
        if number < inputs:
            is_stale = write in uses and read in uses[0 if loops else uses.index(write) :]
            if is_stale or ("write", number) in uses:
                copied[number] = Copying(fetches=True, writes_back=False)
        elif read in uses and _overhangs(spec):
            moves = [_moves(spec, axis) for axis in loops]
            comes_back = moves != sorted(moves, reverse=True)
            copied[number] = Copying(comes_back or number in aliases.values(), writes_back=True)
    return copied


def _output_blocks(mapping: Any) -> list[Any]:
    return [x for x in mapping.block_mappings[mapping.num_inputs :] if not _is_in_main_memory(x)]


def _is_in_main_memory(spec: Any) -> bool:
    """Such a ref is the array itself, and not a block of it."""
    return str(block_type(spec).memory_space).lower().rpartition(".")[2] in ("any", "hbm")


def _overhangs(spec: Any) -> bool:
    pairs = zip(spec.block_shape, spec.array_aval.shape, strict=True)
    return any(
        isinstance(x, pl.Element) or size % (getattr(x, "block_size", 1) or 1) for x, size in pairs
    )


def _moves(spec: Any, axis: int) -> bool:
    jaxpr, _ = open_jaxpr(spec.index_map_jaxpr)
    used = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return any(x is jaxpr.invars[axis] for x in used)


def _steps_are_apart(params: Mapping[str, Any], axis: int) -> bool:
    """Whether steps along `axis` keep no state and write different blocks."""
    mapping = params["grid_mapping"]
    written = {number for kind, number in _block_uses(params) if kind == "write"}
    if (
        mapping.scratch_avals
        or params["input_output_aliases"]
        or written & {*range(mapping.num_inputs)}
    ):
        return False
    for spec in mapping.block_mappings[mapping.num_inputs :]:
        jaxpr, _ = open_jaxpr(spec.index_map_jaxpr)
        pairs = zip(jaxpr.outvars, spec.block_shape, strict=False)
        if not any(i is jaxpr.invars[axis] and not isinstance(d, pl.Element) for i, d in pairs):
            return False
    return True


def _block_uses(params: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Refs are numbered from the first block, so prefetched scalars are negative."""
    jaxpr, first = open_jaxpr(params["jaxpr"])[0], -params["grid_mapping"].num_index_operands
    return list(_uses(jaxpr, {ref: number for number, ref in enumerate(jaxpr.invars, first)}))


def _uses(jaxpr: Any, numbers: Mapping[Any, int]) -> Iterator[tuple[str, int]]:
    """Reads and writes of the numbered refs in program order, with loops run twice."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = [numbers.get(x) if isinstance(x, Var) else None for x in equation.invars]
        refs = [(place, number) for place, number in enumerate(operands) if number is not None]
        if name in _ACCESSES:
            yield from ((kind, number) for _, number in refs for kind in _ACCESSES[name])
        elif name == "dma_start":  # the source comes first
            yield from (("write" if place else "read", number) for place, number in refs)
        elif refs:
            calls = [(inner, operands[name == "cond" :]) for inner in jaxprs_in_params(params)]
            if name == "while":
                split = params["cond_nconsts"]
                calls = [
                    (params["cond_jaxpr"], operands[:split]),
                    (params["body_jaxpr"], operands[split:]),
                ]
            for inner, passed in calls * (2 if name in ("scan", "while") else 1):
                names = inner.constvars if name == "run_scoped" else inner.invars
                pairs = zip(names, passed, strict=False)
                yield from _uses(inner, {ref: n for ref, n in pairs if n is not None})
