"""Translates a jaxpr into a graph. Calls are inlined, and each primitive becomes a few nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.frontend import indexed
from ascend_xla_backend.graph.frontend.decompose import (
    DECOMPOSITIONS,
    change_width,
    in_two_levels,
    multiply_and_sum,
)
from ascend_xla_backend.graph.frontend.scans import as_loop, unrolled
from ascend_xla_backend.graph.ir.builder import COPY, FLOAT32, NARROW, NodeBuilder, new_dimensions
from ascend_xla_backend.graph.ir.nodes import (
    ConstantNode,
    DotNumbers,
    Elementwise,
    Graph,
    InputNode,
    Node,
    ScatterNode,
    without_views,
)
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import Function, JaxprLike, Params, Shaped
from ascend_xla_backend.jaxprs import Operation, interpret, split_scan
from ascend_xla_backend.kernel.frontend.blocks import bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import has_rule

MAX_UNROLLED = 64  # iterations of a scan that cannot be a loop in one kernel
MAX_CUMULATED = 2048  # elements along an axis in one go
ONE_CORE = 2**17  # elements: fewer take one core less time to reduce than a second launch would
FEW_RESULTS = 32
SMALL_MATRIX = 2**15  # elements: a vector core multiplies it sooner than the cube can be asked

_ELEMENTWISE = frozenset(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz cos cosh "
    "digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma "
    "log log1p log2 logistic lt max min mul ne neg nextafter not or population_count pow "
    "reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinh sqrt square sub tan tanh xor".split()
)
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name", "device_put")
_REDUCTIONS = {f"reduce_{x}": x for x in ("sum", "max", "min", "prod", "and", "or")}
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin")


def translate(
    closed: JaxprLike, wide: Collection[str] = (), to_unroll: Collection[str] = ()
) -> Graph:
    """Returns a jaxpr's graph.

    `wide` has the paths of operations to compute in float32, and `to_unroll` those of scans.
    """
    jaxpr, _ = jax_internals.open_jaxpr(closed)
    translator = _Translator(len(jaxpr.invars), wide, to_unroll)
    inputs = [_input(number, type_of(x)) for number, x in enumerate(jaxpr.invars)]
    results = interpret(closed, inputs, translator.apply, translator.constant, Operation())
    outputs = (
        NodeBuilder(x.operation).convert(x, type_of(atom).dtype)
        for x, atom in zip(results, jaxpr.outvars, strict=True)
    )
    captured = tuple(translator.captured)
    kept = frozenset(translator.kept)
    return Graph(tuple(outputs), captured, kept, translator.results)


def _input(number: int, aval: Shaped) -> Node:
    dtype_name(aval.dtype)
    fields = NodeBuilder(Operation()).fields([], new_dimensions(aval.shape), aval.dtype)
    return InputNode(*fields, number)


class _LocatedError(AscendError):
    """An error that already names its operation, so the operations round it must not."""


class _Translator:
    def __init__(self, arguments: int, wide: Collection[str], to_unroll: Collection[str]) -> None:
        self._arguments = arguments
        self._wide = wide
        self._to_unroll = to_unroll
        self._in_scan = False
        self._widened: set[Node] = set()
        self.captured: list[ArrayLike] = []
        self.kept: set[Node] = set()
        self.results: dict[str, list[Node]] = {}

    def constant(self, value: ArrayLike, aval: Shaped) -> Node:
        if not aval.shape and not isinstance(value, jax.core.Tracer):
            return NodeBuilder(Operation()).constant(value, aval.dtype)
        self.captured.append(value)
        return _input(self._arguments + len(self.captured) - 1, aval)

    def apply(self, operation: Operation, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        # Once a value has been widened, so is all that follows from it.
        is_wide = any(f"{operation.path}.".startswith(f"{path}.") for path in self._wide)
        is_wide |= not self._widened.isdisjoint(operands)
        builder = NodeBuilder(operation)
        types: list[Shaped] = [type_of(x) for x in equation.outvars]
        try:
            if is_wide:
                operands = [builder.convert(x, _widened(x.dtype)) for x in operands]
                types = [jax.ShapeDtypeStruct(x.shape, _widened(x.dtype)) for x in types]
            for aval in types:
                dtype_name(aval.dtype)
            results = self._lower(builder, equation, operands, types)
        except AscendError as error:
            if error.source or isinstance(error, _LocatedError):
                raise
            problem = f"`{operation.name}`: {error.problem}"
            raise _LocatedError(problem, operation.source, fix=error.fix) from None
        self.results[operation.path] = results
        self._widened.update(results if is_wide else ())
        return results

    def _lower(
        self, builder: NodeBuilder, equation: JaxprEqn, operands: list[Node], types: list[Shaped]
    ) -> list[Node]:
        name = equation.primitive.name
        params = equation.params
        if types and all(0 in x.shape for x in types):
            return [builder.constant(0, x.dtype, x.shape) for x in types]
        if name not in ("concatenate", "pad") and not all(x.size for x in operands):
            if result := _of_nothing(builder, name, operands, types):
                return [result]
            if name not in (*_IDENTITIES, "scan", "cond"):
                raise AscendError("an empty operand is not supported here.", fix="Leave it out.")
        if name in _IDENTITIES:
            return operands
        if name == "scan":
            return self._scan(builder, params, operands, types)
        if name in DECOMPOSITIONS:
            if params.get("preferred_element_type"):
                params = {**params, "preferred_element_type": types[0].dtype}
            if name == "cond":  # its branches were traced for the original types
                atoms = zip(operands, equation.invars, strict=True)
                operands = [builder.convert(x, type_of(atom).dtype) for x, atom in atoms]
            return self._inline(builder, partial(DECOMPOSITIONS[name], **params), operands)
        if function := _indexing(equation, operands, types):
            return self._inline(builder, function, operands)
        if name == "bitcast_convert_type":
            return [self._bitcast(builder, equation, operands[0], types[0])]
        if name == "sort":
            sorts = (partial(_sorted, params["num_keys"], n) for n in range(len(types)))
            pairs = zip(sorts, types, strict=True)
            return [builder.along(f, operands, params["dimension"], aval) for f, aval in pairs]
        if name in _CUMULATIVE and operands[0].shape[params["axis"]] > MAX_CUMULATED:
            return self._inline(builder, partial(in_two_levels, name=name, **params), operands)
        if name == "top_k":
            [x] = operands
            axis = params.get("axis", -1)
            picks = (partial(_top, params["k"], number) for number in range(2))
            return [builder.along(f, [x], axis, aval) for f, aval in zip(picks, types, strict=True)]
        if name in _ELEMENTWISE and has_rule(name):
            return [_elementwise(builder, equation, operands, types[0])]
        if name in _REDUCTIONS:
            return [self._reduce(builder, _REDUCTIONS[name], operands[0], params["axes"])]
        if name == "dot_general":
            return [self._dot(builder, params["dimension_numbers"], operands, types[0].dtype)]
        if types and (node := _rearrange(builder, equation, operands, types[0])):
            return [node]
        raise AscendError(
            "ascend.tile cannot take this primitive.",
            fix="Write it with others, or compute it outside the tiled function.",
        )

    def _inline(self, builder: NodeBuilder, function: Function, operands: list[Node]) -> list[Node]:
        """Translates a decomposition, naming its equations for the operation they stand for."""

        def apply(operation: Operation, equation: JaxprEqn, values: list[Node]) -> list[Node]:
            return self.apply(replace(builder.operation, path=operation.path), equation, values)

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        jaxpr = jax.make_jaxpr(function)(*types)
        return interpret(jaxpr, operands, apply, self.constant, builder.operation)

    def _bitcast(self, builder: NodeBuilder, equation: JaxprEqn, x: Node, aval: Shaped) -> Node:
        """Translates a bitcast, between the types that it was traced for."""
        x = builder.convert(x, type_of(equation.invars[0]).dtype)
        dtype = type_of(equation.outvars[0]).dtype
        if bits_of(dtype_name(x.dtype)) == bits_of(dtype_name(dtype)):
            return builder.convert(builder.bitcast(x, dtype), aval.dtype)
        [y] = self._inline(builder, partial(change_width, dtype=dtype), [x])
        return builder.convert(y, aval.dtype)

    def _reduce(self, builder: NodeBuilder, name: str, x: Node, axes: Sequence[int]) -> Node:
        """Translates a reduction. A long one to a few results is split, to use every core."""
        dtype = x.dtype
        axes = sorted(axes)
        results = x.size // prod(x.shape[axis] for axis in axes)
        if x.size > ONE_CORE and results < FEW_RESULTS and not x.scan:
            first = max(axes, key=lambda axis: min(x.shape[axis], FEW_RESULTS))
            size = x.shape[first]
            parts = max(n for n in range(1, 257) if size % n == 0)
            if x.size // results // size >= FEW_RESULTS:
                parts = size
            if parts > 1:
                x = builder.reshape(
                    x, (*x.shape[:first], parts, size // parts, *x.shape[first + 1 :])
                )
                x = builder.reduce(name, x, [axis + (axis >= first) for axis in axes])
                axes = [first - axes.index(first)]
                self.kept.add(x)
        y = builder.reduce(name, x, axes)
        return y if y.dtype == dtype else builder.map(COPY, [y], dtype)

    def _dot(
        self, builder: NodeBuilder, numbers: DotNumbers, operands: list[Node], dtype: np.dtype
    ) -> Node:
        """Translates a dot_general, for the vector cores if the cube is unable or slower."""
        a, b = operands
        (summed, _), (batch, _) = numbers
        depth = prod(a.shape[d] for d in summed)
        batches = prod(a.shape[d] for d in batch)
        is_vector = min(a.size, b.size) == depth * batches
        is_whole = jnp.issubdtype(a.dtype, jnp.integer) and not a.dtype == b.dtype == np.int8
        is_small = batches > 1 or max(a.size, b.size) <= max(SMALL_MATRIX, depth)
        if depth == 1 or is_whole or np.bool_ in (a.dtype, b.dtype) or (is_vector and is_small):
            function = partial(multiply_and_sum, dimension_numbers=numbers, dtype=dtype)
            return self._inline(builder, function, operands)[0]
        return builder.dot(a, b, numbers, dtype)

    def _scan(
        self, builder: NodeBuilder, params: Params, operands: list[Node], types: list[Shaped]
    ) -> list[Node]:
        operation = builder.operation
        length = params["length"]
        constants, initial, sequences = split_scan(params, operands)

        def body(carries: list[Node], elements: list[Node]) -> list[Node]:
            arguments = [*constants, *carries, *elements]
            results = interpret(params["jaxpr"], arguments, self.apply, self.constant, operation)
            return [builder.convert(x, aval.dtype) for x, aval in zip(results, types, strict=True)]

        if length > 1 and not self._in_scan and operation.path not in self._to_unroll:
            self._in_scan = True
            try:
                return as_loop(builder, body, initial, sequences, length, params["reverse"])
            except AscendError:  # unrolling makes the counter a constant, which may be enough
                if length > MAX_UNROLLED:
                    raise
            finally:
                self._in_scan = False
        if not 0 < length <= MAX_UNROLLED:
            raise AscendError(
                f"its {length} turns cannot be a loop in one kernel, and 1 to {MAX_UNROLLED} can "
                "be unrolled.",
                fix="Move inner scans and reshapes out of its body, or shorten it.",
            )
        return unrolled(builder, body, initial, sequences, length, params["reverse"])


def _widened(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in NARROW else dtype


def _of_nothing(
    builder: NodeBuilder, name: str, operands: list[Node], types: list[Shaped]
) -> Node | None:
    """Returns the result of a primitive with an empty operand, if that needs no work."""
    if name in (*indexed.SCATTERS, "dynamic_update_slice"):
        return operands[0]
    if reducer := "sum" if name == "dot_general" else _REDUCTIONS.get(name):
        [aval] = types
        return builder.constant(REDUCERS[reducer].identity(aval.dtype), aval.dtype, aval.shape)
    return None


def _top(k: int, result: int, x: Array, axis: int) -> Array:
    return jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), k)[result], -1, axis)


def _sorted(keys: int, result: int, *arrays: Array, axis: int) -> Array:
    return lax.sort(arrays, axis, num_keys=keys)[result]


def _indexing(equation: JaxprEqn, operands: list[Node], types: list[Shaped]) -> Function | None:
    """Returns the decomposition of a primitive that indexes by data, or None for any other."""
    name = equation.primitive.name
    params = equation.params
    if name == "gather":
        return partial(indexed.gather, shape=types[0].shape, params=params)
    if name == "dynamic_slice" and _known_starts(operands, types[0].shape) is None:
        return partial(indexed.dynamic_slice, shape=types[0].shape)
    if name not in (*indexed.SCATTERS, "dynamic_update_slice"):
        return None
    in_place = isinstance(without_views(operands[0]), InputNode | ScatterNode)
    if name == "dynamic_update_slice":
        return partial(indexed.dynamic_update_slice, in_place=in_place)
    if name == "scatter" and params["update_jaxpr"] is not None:
        raise AscendError("`.at[].apply` is not supported.", fix="Gather, apply and set.")
    return partial(indexed.scatter, name=name, in_place=in_place, params=params)


def _known_starts(operands: list[Node], shape: Sequence[int]) -> list[int] | None:
    """Returns a dynamic slice's starts, if they are constants."""
    x, *starts = operands
    known = []
    for start, spare in zip(starts, np.subtract(x.shape, shape), strict=True):
        if spare and not isinstance(start, ConstantNode):
            return None
        known.append(int(np.clip(start.value, 0, spare)) if isinstance(start, ConstantNode) else 0)
    return known


def _next_after(dtype: np.dtype, x: Array, y: Array) -> Array:
    """Steps to the next value of `dtype`, although the operands may have been widened."""
    return lax.nextafter(x.astype(dtype), y.astype(dtype)).astype(x.dtype)


def _elementwise(
    builder: NodeBuilder, equation: JaxprEqn, operands: list[Node], aval: Shaped
) -> Node:
    name = equation.primitive.name
    function = partial(equation.primitive.bind, **equation.params)
    if name == "nextafter":
        function = partial(_next_after, type_of(equation.outvars[0]).dtype)
    constants = [x.value for x in operands if isinstance(x, ConstantNode)]
    if len(constants) == len(operands):
        with jax.ensure_compile_time_eval():
            return builder.constant(function(*constants), aval.dtype, aval.shape)
    if name == "add" and constants == [0] and jnp.issubdtype(aval.dtype, jnp.integer):
        [x] = (x for x in operands if not isinstance(x, ConstantNode))
        if x.shape == aval.shape:
            return x
    if name == "max" and constants == [-np.inf]:  # jnp.max's `initial`, which would hide a softmax
        [x] = (x for x in operands if not isinstance(x, ConstantNode))
        if x.shape == aval.shape:
            return x
    return builder.map(Elementwise(name, function), operands, aval.dtype)


def _rearrange(
    builder: NodeBuilder, equation: JaxprEqn, operands: list[Node], aval: Shaped
) -> Node | None:
    """Translates a primitive that moves or converts values. Returns None for any other."""
    params = equation.params
    shape = aval.shape

    def transposed(x: Node, order: Sequence[int]) -> Node:
        return builder.arrange(x, [x.shape[d] for d in order], np.argsort(order).tolist())

    match equation.primitive.name, operands:
        case "iota", _:
            return builder.iota(shape, aval.dtype, params["dimension"])
        case "convert_element_type", [x]:
            return builder.convert(x, aval.dtype)
        case "broadcast_in_dim", [x]:
            return builder.arrange(x, shape, params["broadcast_dimensions"])
        case "transpose", [x]:
            return transposed(x, params["permutation"])
        case "squeeze", [x]:
            return builder.reshape(x, shape)
        case "reshape", [x]:
            order = params.get("dimensions")
            return builder.reshape(transposed(x, order) if order else x, shape)
        case "slice", [x]:
            return builder.slice(x, shape, params["start_indices"], params["strides"])
        case "dynamic_slice", [x, *_]:
            return builder.slice(x, shape, _known_starts(operands, shape) or [], None)
        case indexed.pick_p.name, [x, *starts]:
            return builder.gather(x, starts, **params)
        case indexed.look_up_p.name, [table, position]:
            return builder.look_up(table, position, **params)
        case indexed.put_p.name, _:
            return builder.scatter(operands, **params)
        case "concatenate", _:
            return builder.concatenate(operands, params["dimension"])
        case "rev", [x]:
            for axis in params["dimensions"]:
                x = builder.along(partial(jnp.flip), [x], axis, aval)
            return x
        case name, [x] if name in _CUMULATIVE:
            function = partial(getattr(lax, name), reverse=params["reverse"])
            return builder.along(function, [x], params["axis"], aval)
    return None
