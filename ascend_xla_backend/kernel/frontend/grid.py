"""What a pallas_call's grid allows: which axes run side by side, and which blocks are copied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from ascend_xla_backend.jax_internals import (
    BlockMapping,
    block_type,
    open_jaxpr,
    type_of,
)
from ascend_xla_backend.jax_types import Params
from ascend_xla_backend.kernel.frontend.blocks import dtype_name
from ascend_xla_backend.kernel.frontend.refs import ATOMIC_ADD_TYPES


class _Atomic(Enum):
    """How an atomic can run."""

    ADD = auto()  # the chip's own, which commutes with others like it
    IN_ORDER = auto()  # as a read and a write


class _Use(NamedTuple):
    """An access to a ref. Refs are numbered from the first block, so scalars are negative."""

    ref: int
    writes: bool
    atomic: _Atomic | None = None


_UNALIGNED = (pl.Element, pl.BoundedSlice)  # blocks that may start anywhere, and so overlap
# Whether each of a primitive's accesses to its ref writes.
_ACCESSES = {
    "get": (False,),
    "masked_load": (False,),
    "swap": (True,),
    "masked_swap": (True,),
    "addupdate": (False, True),
}


@dataclass(frozen=True)
class Copying:
    """The transfers that a copied block needs when it moves."""

    fetches: bool
    writes_back: bool


def parallel_axes(params: Params) -> list[int]:
    """The grid's parallel axes: those declared so, those from vmap, and those that plainly are."""
    mapping = params["grid_mapping"]
    axes = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    semantics = getattr(params.get("compiler_params"), "dimension_semantics", None) or ()
    if any(use.atomic is _Atomic.IN_ORDER for use in _block_uses(params)):
        axes = []
    elif semantics:
        kinds = [str(getattr(kind, "value", kind)) for kind in semantics][-len(axes) :]
        axes = [axis for axis, kind in zip(axes, kinds, strict=False) if kind == "parallel"]
        blocks = [spec for spec in _owned_outputs(params) if not _is_in_main_memory(spec)]
        # An output block that stays put may be serving as scratch, which on a TPU is private.
        axes = [a for a in axes if all(_moves(spec, a) for spec in blocks)]
    elif scalars_written(params):  # they carry state from each step to the next
        axes = []
    else:
        axes = [axis for axis in axes if _steps_are_independent(params, axis)]
    return sorted([*mapping.vmapped_dims, *axes])


def scalars_written(params: Params) -> list[int]:
    """The prefetched scalars that the kernel uses as scratch."""
    count = params["grid_mapping"].num_index_operands
    return sorted({use.ref + count for use in _block_uses(params) if use.writes and use.ref < 0})


def blocks_to_copy(params: Params, loops: Sequence[int]) -> dict[int, Copying]:
    """The blocks that cannot be used where they lie. `loops` are the grid axes that run in order.

    Pallas gives a kernel a copy of each block. That shows if the kernel writes to an input, reads
    one after writing to an output that shares its array, or reads back an output's padding.
    """
    mapping = params["grid_mapping"]
    uses = [_Use(use.ref, use.writes) for use in _block_uses(params)]
    aliases = _aliases(params)

    def is_read_after_its_alias_is_written(number: int) -> bool:
        if number not in aliases or _Use(aliases[number], writes=True) not in uses:
            return False
        # In a loop, every use also comes after the previous iteration's write.
        start = 0 if loops else uses.index(_Use(aliases[number], writes=True))
        return _Use(number, writes=False) in uses[start:]

    copied = {}
    for number, spec in enumerate(mapping.block_mappings):
        if _is_in_main_memory(spec):
            continue
        if number < mapping.num_inputs:
            if _Use(number, writes=True) in uses or is_read_after_its_alias_is_written(number):
                copied[number] = Copying(fetches=True, writes_back=False)
        elif _Use(number, writes=False) in uses and _overhangs(spec):
            moves = [_moves(spec, axis) for axis in loops]
            is_revisited = moves != sorted(moves, reverse=True)
            copied[number] = Copying(is_revisited or number in aliases.values(), writes_back=True)
    return copied


def _aliases(params: Params) -> dict[int, int]:
    """The number of each aliased input's block, and of its output's."""
    mapping = params["grid_mapping"]
    return {
        operand - mapping.num_index_operands: mapping.num_inputs + result
        for operand, result in params["input_output_aliases"]
    }


def _sums(params: Params) -> set[int]:
    """The outputs that the kernel only adds to atomically, in any order."""
    uses = _block_uses(params)
    aliases = _aliases(params)
    added = {use.ref for use in uses if use.atomic is _Atomic.ADD}
    others = {aliases.get(use.ref, use.ref) for use in uses if use.atomic is not _Atomic.ADD}
    return added - others


def _owned_outputs(params: Params) -> list[BlockMapping]:
    """The outputs whose blocks two steps must not have at the same time."""
    mapping = params["grid_mapping"]
    sums = _sums(params)
    numbered = list(enumerate(mapping.block_mappings))[mapping.num_inputs :]
    return [spec for number, spec in numbered if number not in sums]


def _is_in_main_memory(spec: BlockMapping) -> bool:
    """Whether the ref is the array itself, and not a block of it."""
    return str(block_type(spec).memory_space).lower().rpartition(".")[2] in ("any", "hbm")


def _overhangs(spec: BlockMapping) -> bool:
    """Whether some block may pass the edge of its array."""
    pairs = zip(spec.block_shape, spec.array_aval.shape, strict=True)
    return any(
        isinstance(x, _UNALIGNED) or size % (getattr(x, "block_size", 1) or 1) for x, size in pairs
    )


def _moves(spec: BlockMapping, axis: int) -> bool:
    """Whether a block's index map depends on a grid axis."""
    jaxpr, _ = open_jaxpr(spec.index_map_jaxpr)
    used = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return any(x is jaxpr.invars[axis] for x in used)


def _steps_are_independent(params: Params, axis: int) -> bool:
    """Whether steps along `axis` keep no state and write different blocks."""
    mapping = params["grid_mapping"]
    writes_an_input = any(x.writes and 0 <= x.ref < mapping.num_inputs for x in _block_uses(params))
    is_in_place = not _sums(params).issuperset(_aliases(params).values())
    if mapping.scratch_avals or is_in_place or writes_an_input:
        return False
    for spec in _owned_outputs(params):
        jaxpr, _ = open_jaxpr(spec.index_map_jaxpr)
        if len(jaxpr.outvars) != len(spec.block_shape):  # a slice has a start and a size
            return False
        pairs = zip(jaxpr.outvars, spec.block_shape, strict=True)
        if not any(i is jaxpr.invars[axis] and not isinstance(d, _UNALIGNED) for i, d in pairs):
            return False
    return True


def _block_uses(params: Params) -> list[_Use]:
    jaxpr, _ = open_jaxpr(params["jaxpr"])
    first = -params["grid_mapping"].num_index_operands
    return list(_uses(jaxpr, {ref: number for number, ref in enumerate(jaxpr.invars, first)}))


def _uses(jaxpr: Jaxpr, numbers: Mapping[Var, int]) -> Iterator[_Use]:
    """Yields the accesses to the numbered refs in program order, with loops run twice."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [numbers.get(x) if isinstance(x, Var) else None for x in equation.invars]
        refs = {place: number for place, number in enumerate(operands) if number is not None}
        if name in _ACCESSES:
            yield from (_Use(ref, writes) for ref in refs.values() for writes in _ACCESSES[name])
        elif name in ("atomic_rmw", "atomic_cas") and _is_plain_add(jaxpr, equation):
            yield from (_Use(ref, True, _Atomic.ADD) for ref in refs.values())
        elif name in ("atomic_rmw", "atomic_cas"):
            for ref in refs.values():
                yield from (_Use(ref, writes, _Atomic.IN_ORDER) for writes in (False, True))
        elif name == "dma_start":  # the source comes first
            yield from (_Use(ref, writes=place > 0) for place, ref in refs.items())
        elif refs:
            for _ in range(2 if name in ("scan", "while") else 1):
                yield from _nested_uses(equation, operands)


def _is_plain_add(jaxpr: Jaxpr, atomic: JaxprEqn) -> bool:
    """Whether an atomic is an add of which nothing uses the old value."""
    [old] = atomic.outvars
    used = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    is_add = getattr(atomic.params.get("atomic_type"), "value", None) == "add"
    is_atomic = dtype_name(type_of(old).dtype) in ATOMIC_ADD_TYPES
    return is_add and is_atomic and not any(x is old for x in used)


def _nested_uses(equation: JaxprEqn, operands: list[int | None]) -> Iterator[_Use]:
    """Yields the accesses in an equation's own jaxprs. `operands` has the number of each ref."""
    name = equation.primitive.name
    params = equation.params
    if name == "while":
        split = params["cond_nconsts"]
        calls = [(params["cond_jaxpr"], operands[:split]), (params["body_jaxpr"], operands[split:])]
    else:
        passed = operands[1:] if name == "cond" else operands
        calls = [(inner, passed) for inner in jaxprs_in_params(params)]
    for inner, passed in calls:
        variables = inner.constvars if name == "run_scoped" else inner.invars
        pairs = zip(variables, passed, strict=False)
        yield from _uses(inner, {ref: number for ref, number in pairs if number is not None})
