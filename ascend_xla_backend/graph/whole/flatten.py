"""Flattens a jaxpr into one rank's operations.

Calls are inlined, dead code is dropped, and common subexpressions are merged. So the index
arithmetic that every layer of a model repeats is done once.
"""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.whole import spmd
from ascend_xla_backend.graph.whole.dataflow import (
    RANK,
    Dataflow,
    Exchange,
    Kernel,
    Op,
    Origin,
    Plain,
    Reinterpret,
    Switch,
    Value,
    View,
    While,
)
from ascend_xla_backend.graph.whole.fingerprint import (
    constant_key,
    dataflow_key,
    digest,
    equation_key,
)
from ascend_xla_backend.graph.whole.layers import part_layers
from ascend_xla_backend.hook import refuse_mesh_kernel
from ascend_xla_backend.jax_internals import source_of, type_of
from ascend_xla_backend.jax_types import Function, JaxprLike, Params, Shaped
from ascend_xla_backend.jaxprs import (
    callee_of,
    equations,
    evaluate,
    nested_jaxprs,
    scan_as_while,
    while_any,
)
from ascend_xla_backend.program.storage import is_recoded, to_stored
from ascend_xla_backend.runtime.arrays import Placement

# They only annotate a value, for JAX's transformations or for XLA.
_IDENTITIES = frozenset(
    "copy device_put name pcast pvary reshard sharding_constraint stop_gradient".split()
)
_NEVER_TILED = frozenset(["pallas_call", "shard_map", *spmd.PRIMITIVES])

Locate = Callable[[Origin, "Facts"], Origin]  # from a caller's origin to that of an equation


class Facts(NamedTuple):
    """What is worked out once for an equation, however many layers share it."""

    equation: JaxprEqn  # held, so that its `id` stays its own
    origin: Origin  # relative to its caller
    key: str
    is_view: bool


class Part(NamedTuple):
    """One rank's part of an array, and how the ranks divide it."""

    value: Value
    placement: Placement


@dataclass
class Shared:
    """What all the bodies of one function have in common.

    Attributes:
        divisible: The function's arguments of which each rank may be given just its part.
        parts: The part that a rank holds of such an argument, or of a result of a shard_map.
    """

    mesh: Mesh | AbstractMesh | None = None
    divisible: Set[Value] = frozenset()
    parts: dict[Value, Part] = field(default_factory=dict)
    facts: dict[int, Facts] = field(default_factory=dict)
    constants: dict[str, Value] = field(default_factory=dict)
    rewrites: dict[Hashable, JaxprLike] = field(default_factory=dict)


def new_value(like: Shaped) -> Value:
    return Value(tuple(like.shape), like.dtype)


def shape_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def inside(caller: Origin, facts: Facts) -> Origin:
    """Returns an equation's origin. One in JAX's own code takes its caller's line."""
    own = facts.origin
    scope = f"{caller.scope}/{own.scope}".strip("/") if own.scope else caller.scope
    line = own if own.source else caller
    return Origin(scope, line.source, line.traceback)


def _as_caller(caller: Origin, _: Facts) -> Origin:
    return caller


class Flattener:
    """Collects the operations of one function, or of one body."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.ops: list[Op] = []
        self._known: dict[Hashable, tuple[Value, ...]] = {}

    def finish(self, arguments: Sequence[Value], results: Sequence[Value]) -> Dataflow:
        """Returns the operations that the results need, and those that have effects."""
        needed = set(results)
        live = []
        for op in reversed(self.ops):
            if _has_effects(op) or not needed.isdisjoint(op.results):
                needed.update(op.operands)
                live.append(op)
        return part_layers(Dataflow(tuple(arguments), tuple(reversed(live)), tuple(results)))

    def inline(
        self, closed: JaxprLike, arguments: Sequence[Value], caller: Origin, locate: Locate = inside
    ) -> list[Value]:
        """Appends a jaxpr's operations, and returns its results."""

        def apply(equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
            facts = self._facts(equation)
            origin = locate(caller, facts)
            try:
                return self._apply(facts, operands, origin, locate)
            except AscendError as error:
                source = error.source or origin.source
                raise AscendError(error.problem, source, fix=error.fix) from None

        return evaluate(closed, arguments, apply, self.constant)

    def call(
        self, key: Hashable, function: Function, operands: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """Appends the operations of a JAX function, which `key` identifies."""
        types = tuple(map(shape_of, operands))
        if (key, types) not in self.shared.rewrites:
            self.shared.rewrites[key, types] = jax.make_jaxpr(function)(*types)
        return self.inline(self.shared.rewrites[key, types], operands, origin, _as_caller)

    def constant(self, array: ArrayLike, aval: ShapedArray) -> Value:
        if isinstance(array, jax.core.Tracer | jax.Ref):
            raise AscendError(
                "The function closes over a traced value or a Ref.", fix="Pass an array to it."
            )
        if is_recoded(aval):
            with jax.ensure_compile_time_eval():
                stored = np.asarray(to_stored(jax.numpy.asarray(array)))
        else:
            stored = np.array(array, aval.dtype, order="C")  # a copy, which its owner cannot change
        value = Value(aval.shape, aval.dtype, stored)
        return self.shared.constants.setdefault(constant_key(value), value)

    def add(self, op: Op) -> tuple[Value, ...]:
        """Appends an operation, unless an equal one has been, and returns the results."""
        key = op.key, op.operands
        if key not in self._known or _has_effects(op) or _is_fill(op):
            self._known[key] = op.results
            self.ops.append(op)
        return self._known[key]

    def _facts(self, equation: JaxprEqn) -> Facts:
        if id(equation) not in self.shared.facts:
            info = equation.source_info
            origin = Origin(str(info.name_stack), source_of(equation), info.traceback)
            is_inlined = callee_of(equation) or equation.primitive.name in ("shard_map", "cond")
            key = "" if is_inlined else equation_key(equation)
            self.shared.facts[id(equation)] = Facts(equation, origin, key, _is_view(equation))
        return self.shared.facts[id(equation)]

    def _apply(
        self, facts: Facts, operands: list[Value], origin: Origin, locate: Locate
    ) -> Sequence[Value]:
        equation = facts.equation
        name = equation.primitive.name
        params = equation.params
        if callee := callee_of(equation):
            return self.inline(callee, operands, origin, locate)
        if name in _IDENTITIES:
            return operands
        if name == "optimization_barrier":
            views = (Reinterpret((x,), (new_value(x),), origin, name) for x in operands)
            return [self.add(view)[0] for view in views]
        if name in ("mpmd_map", "core_map"):
            refuse_mesh_kernel(params)
        if name == "shard_map":
            return self._shard_map(params, operands, origin)
        if name in spmd.PRIMITIVES:
            return self._across_ranks(facts, operands, origin)
        if name == "scan" and _holds_untileable(equation):
            return self._rewritten(partial(scan_as_while, params), operands, origin, locate)

        results = tuple(new_value(type_of(x)) for x in equation.outvars)
        fields = tuple(operands), results, origin, facts.key
        if name == "cond":
            return self._cond(params, operands, results, origin, locate)
        if name == "while":
            return self._while(params, operands, results, origin, locate)
        if name == "pallas_call":
            return self.add(Kernel(*fields, equation))
        if name in ("random_wrap", "random_unwrap"):  # a key is stored as its words
            return self.add(Reinterpret(*fields))
        if facts.is_view and shape_of(operands[0]) == shape_of(results[0]):
            return operands[:1]
        if facts.is_view and operands[0].size != results[0].size:
            return self.add(Reinterpret(*fields))
        return self.add((View if facts.is_view else Plain)(*fields, equation))

    def _rewritten(
        self, rewrite: Function, operands: list[Value], origin: Origin, locate: Locate
    ) -> list[Value]:
        """Inlines another form of a loop, whose body may hold collectives."""
        axes = list(self.shared.mesh.shape.items()) if self.shared.mesh else None
        closed = jax.make_jaxpr(rewrite, axis_env=axes)(list(map(shape_of, operands)))
        return self.inline(closed, operands, origin, locate)

    def _body(
        self,
        closed: JaxprLike,
        operands: Sequence[Value],
        used: Sequence[int],
        origin: Origin,
        locate: Locate,
    ) -> Dataflow:
        """Flattens a body that is given all of `operands`, and passes the `used` to its jaxpr."""
        arguments = [new_value(x) for x in operands]
        inner = Flattener(self.shared)
        return inner.finish(
            arguments, inner.inline(closed, [arguments[n] for n in used], origin, locate)
        )

    def _cond(
        self,
        params: Params,
        operands: list[Value],
        results: tuple[Value, ...],
        origin: Origin,
        locate: Locate,
    ) -> Sequence[Value]:
        index, *given = operands
        branches = params["branches"]
        if platforms := params.get("branches_platforms"):
            pairs = list(zip(branches, platforms, strict=True))
            generic = [x for x, names in pairs if not names] or branches
            return self.inline(generic[-1], given, origin, locate)
        if index.constant is not None:
            return self.inline(branches[int(index.constant)], given, origin, locate)
        used = range(len(given))
        cases = tuple(self._body(x, given, used, origin, locate) for x in branches)
        key = digest(["cond", *map(dataflow_key, cases)])
        return self.add(Switch(tuple(operands), results, origin, key, cases))

    def _while(
        self,
        params: Params,
        operands: list[Value],
        results: tuple[Value, ...],
        origin: Origin,
        locate: Locate,
    ) -> Sequence[Value]:
        if params["cond_jaxpr"].out_avals[0].shape:  # as `vmap` leaves it
            return self._rewritten(partial(while_any, params), operands, origin, locate)
        numbers = list(range(len(operands)))
        own = params["cond_nconsts"]
        carries = numbers[own + params["body_nconsts"] :]
        condition = self._body(
            params["cond_jaxpr"], operands, numbers[:own] + carries, origin, locate
        )
        body = self._body(params["body_jaxpr"], operands, numbers[own:], origin, locate)
        key = digest(["while", dataflow_key(condition), dataflow_key(body)])
        return self.add(While(tuple(operands), results, origin, key, condition, body))

    def _shard_map(self, params: Params, operands: list[Value], origin: Origin) -> list[Value]:
        """Inlines a shard_map among operations that every rank does on the whole arrays."""
        mesh = self.shared.mesh
        assert mesh
        parts = []
        for x, spec in zip(operands, params["in_specs"], strict=True):
            placement = Placement.of(mesh, spec)
            if x in self.shared.divisible and placement.axes:
                part = Value(placement.part_shape(x.shape), x.dtype)
                self.shared.parts.setdefault(x, Part(part, placement))
            if (held := self.shared.parts.get(x)) and held.placement == placement:
                parts.append(held.value)
            elif placement.axes:
                parts += self.call(placement, partial(spmd.own_part, placement), [RANK, x], origin)
            else:
                parts.append(x)
        wholes = []
        results = self.inline(params["jaxpr"], parts, origin)
        for part, spec in zip(results, params["out_specs"], strict=True):
            placement = Placement.of(mesh, spec)
            whole = part
            for axis, names in enumerate(placement.axes):
                if names:  # these are dead code if the function just returns the result
                    gathering = spmd.gathering(mesh, names, axis, whole.shape)
                    whole = self._exchange(gathering, whole, origin)
            if placement.axes:
                self.shared.parts[whole] = Part(part, placement)
            wholes.append(whole)
        return wholes

    def _across_ranks(self, facts: Facts, operands: list[Value], origin: Origin) -> list[Value]:
        equation = facts.equation
        mesh = self.shared.mesh
        if mesh is None:
            raise AscendError(f"`{equation.primitive.name}` is outside any shard_map.")
        if equation.primitive.name == "axis_index":
            index = partial(spmd.axis_index, mesh, equation.params["axis_name"])
            return self.call(facts.key, index, [RANK], origin)
        return [
            self._exchange(spmd.recipe(equation, mesh, x.shape, type_of(y).shape), x, origin)
            for x, y in zip(operands, equation.outvars, strict=True)
        ]

    def _exchange(self, recipe: spmd.Recipe, x: Value, origin: Origin) -> Value:
        [sent] = self.call((recipe, "before"), recipe.before, [x], origin)
        received = Value(recipe.received_shape(sent.shape), sent.dtype)
        key = digest([recipe.kind, recipe.groups, recipe.reduction])
        fields = (sent,), (received,), origin, key
        is_alone = recipe.kind != "permute" and len(recipe.groups[0]) == 1
        if not is_alone and sent.size:
            [sent] = self.add(Exchange(*fields, recipe.kind, recipe.groups, recipe.reduction))
        [result] = self.call((recipe, "after"), recipe.after, [sent], origin)
        return result


def _has_effects(op: Op) -> bool:
    """Whether it does more than give results, as printing does."""
    if isinstance(op, Plain | Kernel):
        return bool(op.equation.effects)
    return any(_has_effects(inner) for body in op.bodies for inner in body.ops)


def _is_fill(op: Op) -> bool:
    """Whether it is a kernel with no operands. Its result is cheaper to make again than to keep."""
    return isinstance(op, Kernel) and not op.operands


def _holds_untileable(equation: JaxprEqn) -> bool:
    inner = (x for body in nested_jaxprs(equation) for x, _ in equations(body))
    return any(x.primitive.name in _NEVER_TILED for x in inner)


def _is_view(equation: JaxprEqn) -> bool:
    """Whether an equation leaves every byte where it is."""
    if len(equation.invars) != 1 or len(equation.outvars) != 1:
        return False
    name = equation.primitive.name
    before = type_of(equation.invars[0])
    after = type_of(equation.outvars[0])
    if name in ("random_wrap", "random_unwrap"):  # a key is stored as its words
        return True
    if name == "bitcast_convert_type":
        return is_recoded(before) == is_recoded(after)
    if name == "convert_element_type":
        return before.dtype == after.dtype
    if name in ("transpose", "reshape"):
        order = equation.params.get("permutation") or equation.params.get("dimensions") or ()
        moved = [axis for axis in order if before.shape[axis] != 1]
        return moved == sorted(moved)
    places = zip(equation.params.get("broadcast_dimensions", ()), before.shape, strict=False)
    placed = [place for place, size in places if size != 1]
    is_copy = name in ("broadcast_in_dim", "concatenate", "slice", "squeeze")
    return is_copy and before.size == after.size and placed == sorted(placed)
