"""What a pallas_call's grid allows: which axes run side by side, and which blocks are copied."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.experimental import pallas as pl
from jax.extend.core import Var, jaxprs_in_params

from ascend_xla_backend.jax_internals import open_jaxpr


def parallel_axes(params: Mapping[str, Any]) -> list[int]:
    """Those that the kernel declares parallel, those from vmap, and those that plainly are."""
    mapping = params["grid_mapping"]
    axes = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    semantics = getattr(params.get("compiler_params"), "dimension_semantics", None) or ()
    kinds = [str(getattr(kind, "value", kind)) for kind in semantics][-len(axes) :]
    declared = [axis for axis, kind in zip(axes, kinds, strict=False) if kind == "parallel"]
    inferred = [] if semantics else [axis for axis in axes if _steps_are_apart(params, axis)]
    return sorted([*mapping.vmapped_dims, *declared, *inferred])


def _steps_are_apart(params: Mapping[str, Any], axis: int) -> bool:
    """Whether steps along `axis` keep no state and write different blocks."""
    mapping = params["grid_mapping"]
    if mapping.scratch_avals or params["input_output_aliases"] or refs_to_copy(params, True):
        return False
    for spec in mapping.block_mappings[mapping.num_inputs :]:
        jaxpr, _ = open_jaxpr(spec.index_map_jaxpr)
        pairs = zip(jaxpr.outvars, spec.block_shape, strict=False)
        if not any(i is jaxpr.invars[axis] and not isinstance(d, pl.Element) for i, d in pairs):
            return False
    return True


def refs_to_copy(params: Mapping[str, Any], has_loops: bool) -> list[int]:
    """Inputs whose blocks cannot be read where they lie.

    Pallas gives a kernel a copy of each block. That shows if the kernel writes to it, or reads it
    after writing to an output that shares its array.
    """
    mapping, (jaxpr, _) = params["grid_mapping"], open_jaxpr(params["jaxpr"])
    refs = jaxpr.invars[mapping.num_index_operands :]
    uses = list(_uses(jaxpr, {ref: number for number, ref in enumerate(refs)}))
    copied = {number for kind, number in uses if kind == "write" and number < mapping.num_inputs}
    for operand, result in params["input_output_aliases"]:
        read, write = (
            ("read", operand - mapping.num_index_operands),
            ("write", mapping.num_inputs + result),
        )
        if read in uses and write in uses and (has_loops or read in uses[uses.index(write) :]):
            copied.add(read[1])
    return sorted(copied)


def _uses(jaxpr: Any, numbers: Mapping[Any, int]) -> Iterator[tuple[str, int]]:
    """Reads and writes of the numbered refs in program order, with loops run twice."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = [numbers.get(x) if isinstance(x, Var) else None for x in equation.invars]
        if name in ("get", "swap", "addupdate") and operands[0] is not None:
            yield "read" if name == "get" else "write", operands[0]
        elif any(number is not None for number in operands):
            calls = [(inner, operands[name == "cond" :]) for inner in jaxprs_in_params(params)]
            if name == "while":
                split = params["cond_nconsts"]
                calls = [
                    (params["cond_jaxpr"], operands[:split]),
                    (params["body_jaxpr"], operands[split:]),
                ]
            for inner, passed in calls * (2 if name in ("scan", "while") else 1):
                pairs = zip(inner.invars, passed, strict=False)
                yield from _uses(inner, {ref: n for ref, n in pairs if n is not None})
