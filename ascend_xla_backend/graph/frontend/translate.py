"""A jaxpr as a graph: calls are inlined, and each primitive becomes a few kinds of node."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.frontend.decompose import (
    DECOMPOSITIONS,
    in_two_levels,
    multiply_and_sum,
)
from ascend_xla_backend.graph.frontend.scans import as_copies, as_loop
from ascend_xla_backend.graph.ir.builder import COPY, FLOAT32, NARROW, Elementwise, Maker, fresh
from ascend_xla_backend.graph.ir.nodes import Graph, Node
from ascend_xla_backend.jaxprs import Operation, interpret
from ascend_xla_backend.kernel.frontend.blocks import dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import has_rule

MAX_UNROLLED = 64  # turns of a scan that cannot be a loop in one kernel
MAX_CUMULATED = 2048  # elements along an axis in one go
ONE_CORE = 2**17  # elements: fewer take one core less time to reduce than a second launch would
FEW_RESULTS = 32
SMALL_MATRIX = 2**15  # elements: a vector core multiplies it sooner than the cube can be asked

_ELEMENTWISE = frozenset(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh digamma "
    "div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p "
    "log2 logistic lt max min mul ne neg not or pow rem round rsqrt select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor".split()
)
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name", "device_put")
_REDUCTIONS = {f"reduce_{x}": x for x in ("sum", "max", "min", "prod", "and", "or")}
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin")


def translate(closed: Any, wide: Collection[str] = (), unrolled: Collection[str] = ()) -> Graph:
    """`wide` are the paths of operations to do in float32, and `unrolled` those of scans."""
    jaxpr, _ = jax_internals.open_jaxpr(closed)
    translator = _Translator(len(jaxpr.invars), wide, unrolled)
    inputs = [_input(number, x.aval) for number, x in enumerate(jaxpr.invars)]
    results = interpret(closed, inputs, translator.apply, translator.constant, Operation())
    outputs = (
        Maker(x.operation).convert(x, jax_internals.type_of(atom).dtype)
        for x, atom in zip(results, jaxpr.outvars, strict=True)
    )
    captured, kept = tuple(translator.captured), frozenset(translator.kept)
    return Graph(tuple(outputs), captured, kept, translator.results)


def _input(number: int, aval: Any) -> Node:
    dtype_name(aval.dtype)
    return Maker(Operation()).node("input", [], fresh(aval.shape), aval.dtype, number)


class _Translator:
    def __init__(self, arguments: int, wide: Collection[str], unrolled: Collection[str]) -> None:
        self._arguments, self._wide, self._unrolled = arguments, wide, unrolled
        self._in_scan = False
        self._widened: set[Node] = set()
        self.captured: list[Any] = []
        self.kept: set[Node] = set()
        self.results: dict[str, list[Node]] = {}

    def constant(self, value: Any, aval: Any) -> Node:
        if not aval.shape and not isinstance(value, jax.core.Tracer):
            return Maker(Operation()).constant(value, aval.dtype)
        self.captured.append(value)
        return _input(self._arguments + len(self.captured) - 1, aval)

    def apply(self, operation: Operation, equation: Any, operands: list[Node]) -> list[Node]:
        # Once a value has been widened, so is all that follows from it.
        is_wide = any(f"{operation.path}.".startswith(f"{path}.") for path in self._wide)
        is_wide |= not self._widened.isdisjoint(operands)
        maker, types = Maker(operation), [x.aval for x in equation.outvars]
        try:
            if is_wide:
                operands = [maker.convert(x, _widened(x.dtype)) for x in operands]
                types = [jax.ShapeDtypeStruct(x.shape, _widened(x.dtype)) for x in types]
            for aval in types:
                dtype_name(aval.dtype)
            results = self._lower(maker, equation, operands, types)
        except AscendError as error:
            if error.source or error.message.startswith("`"):
                raise
            raise AscendError(f"`{operation.name}`: {error.message}", operation.source) from None
        self.results[operation.path] = results
        self._widened.update(results if is_wide else ())
        return results

    def _lower(self, maker: Maker, equation: Any, operands: list[Node], types: Any) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if types and all(0 in x.shape for x in types):
            return [maker.constant(0, x.dtype, x.shape) for x in types]
        if name not in ("concatenate", "pad") and not all(x.size for x in operands):
            raise AscendError("an empty operand is not supported here. Leave it out.")
        if name in _IDENTITIES:
            return operands
        if name == "scan":
            return self._scan(maker, params, operands, types)
        if name in DECOMPOSITIONS:
            if params.get("preferred_element_type"):
                params = {**params, "preferred_element_type": types[0].dtype}
            if name == "cond":  # its branches were traced for the original types
                pairs = zip(operands, equation.invars, strict=True)
                operands = [maker.convert(x, atom.aval.dtype) for x, atom in pairs]
            return self._inline(maker, partial(DECOMPOSITIONS[name], **params), operands)
        if name in _CUMULATIVE and operands[0].shape[params["axis"]] > MAX_CUMULATED:
            return self._inline(maker, partial(in_two_levels, name=name, **params), operands)
        if name == "top_k":
            [x], axis = operands, params.get("axis", -1)
            picks = (partial(_top, params["k"], number) for number in range(2))
            return [maker.along(f, x, axis, aval) for f, aval in zip(picks, types, strict=True)]
        if name in _ELEMENTWISE and has_rule(name):
            return [_elementwise(maker, equation, operands, types[0])]
        if name in _REDUCTIONS:
            return [self._reduce(maker, _REDUCTIONS[name], operands[0], params["axes"])]
        if name == "dot_general":
            return [self._dot(maker, params["dimension_numbers"], operands, types[0].dtype)]
        if types and (node := _rearrange(maker, equation, operands, types[0])):
            return [node]
        raise AscendError(
            "ascend.tile cannot take this primitive. Write it with others, or compute it outside "
            "the tiled function."
        )

    def _inline(self, maker: Maker, function: Callable[..., Any], operands: Any) -> list[Node]:
        def apply(operation: Operation, equation: Any, values: list[Node]) -> list[Node]:
            return self.apply(replace(maker.operation, path=operation.path), equation, values)

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        jaxpr = jax.make_jaxpr(function)(*types)
        return interpret(jaxpr, operands, apply, self.constant, maker.operation)

    def _reduce(self, maker: Maker, name: str, x: Node, axes: Sequence[int]) -> Node:
        """A long reduction to a few results takes two kernels, so that all cores take part."""
        dtype, axes = x.dtype, sorted(axes)
        results = x.size // prod(x.shape[axis] for axis in axes)
        if x.size > ONE_CORE and results < FEW_RESULTS and not x.scan:
            first = max(axes, key=lambda axis: min(x.shape[axis], FEW_RESULTS))
            size = x.shape[first]
            parts = max(n for n in range(1, 257) if size % n == 0)
            if x.size // results // size >= FEW_RESULTS:
                parts = size
            if parts > 1:
                x = maker.reshape(
                    x, (*x.shape[:first], parts, size // parts, *x.shape[first + 1 :])
                )
                x = maker.reduce(name, x, [axis + (axis >= first) for axis in axes])
                axes = [first - axes.index(first)]
                self.kept.add(x)
        y = maker.reduce(name, x, axes)
        return y if y.dtype == dtype else maker.map(COPY, [y], dtype)

    def _dot(self, maker: Maker, numbers: Any, operands: list[Node], dtype: Any) -> Node:
        (a, b), ((summed, _), (batch, _)) = operands, numbers
        depth, batches = (prod(a.shape[d] for d in each) for each in (summed, batch))
        is_vector = min(a.size, b.size) == depth * batches
        is_whole = jnp.issubdtype(a.dtype, jnp.integer) and not a.dtype == b.dtype == np.int8
        is_small = batches > 1 or max(a.size, b.size) <= max(SMALL_MATRIX, depth)
        if depth == 1 or is_whole or np.bool_ in (a.dtype, b.dtype) or (is_vector and is_small):
            function = partial(multiply_and_sum, dimension_numbers=numbers, dtype=dtype)
            return self._inline(maker, function, operands)[0]
        return maker.dot(a, b, numbers, dtype)

    def _scan(self, maker: Maker, params: Any, operands: list[Node], types: Any) -> list[Node]:
        operation, length = maker.operation, params["length"]
        fixed, carried = jax_internals.scan_counts(params, len(operands))
        initial, inputs = operands[fixed : fixed + carried], operands[fixed + carried :]

        def turn(states: list[Node], elements: list[Node]) -> list[Node]:
            arguments = [*operands[:fixed], *states, *elements]
            results = interpret(params["jaxpr"], arguments, self.apply, self.constant, operation)
            return [maker.convert(x, aval.dtype) for x, aval in zip(results, types, strict=True)]

        if length > 1 and not self._in_scan and operation.path not in self._unrolled:
            self._in_scan = True
            try:
                return as_loop(maker, turn, initial, inputs, length, params["reverse"])
            except AscendError:  # with its counter known, a turn may yet be one that can be taken
                if length > MAX_UNROLLED:
                    raise
            finally:
                self._in_scan = False
        if not 0 < length <= MAX_UNROLLED:
            raise AscendError(
                f"its {length} turns cannot be a loop in one kernel, and 1 to {MAX_UNROLLED} can "
                "be unrolled. Move inner scans and reshapes out of its body, or shorten it."
            )
        return as_copies(maker, turn, initial, inputs, length, params["reverse"])


def _widened(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in NARROW else dtype


def _top(k: int, result: int, x: Any, axis: int) -> Any:
    return jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), k)[result], -1, axis)


def _elementwise(maker: Maker, equation: Any, operands: list[Node], aval: Any) -> Node:
    name, function = equation.primitive.name, partial(equation.primitive.bind, **equation.params)
    constants = [x.attribute for x in operands if x.kind == "constant"]
    if len(constants) == len(operands):
        with jax.ensure_compile_time_eval():
            return maker.constant(function(*constants), aval.dtype, aval.shape)
    if name == "max" and constants == [-np.inf]:  # jnp.max's `initial`, which would hide a softmax
        [x] = (x for x in operands if x.kind != "constant")
        if x.shape == aval.shape:
            return x
    return maker.map(Elementwise(name, function), operands, aval.dtype)


def _rearrange(maker: Maker, equation: Any, operands: list[Node], aval: Any) -> Node | None:
    """The primitives that move or convert values, if this is one."""
    primitive, params, shape = equation.primitive, equation.params, aval.shape

    def transposed(x: Node, order: Sequence[int]) -> Node:
        return maker.arrange(x, [x.shape[d] for d in order], np.argsort(order).tolist())

    match primitive.name, operands:
        case "iota", _:
            return maker.node("iota", [], fresh(shape), aval.dtype, params["dimension"])
        case "convert_element_type", [x]:
            return maker.convert(x, aval.dtype)
        case "broadcast_in_dim", [x]:
            return maker.arrange(x, shape, params["broadcast_dimensions"])
        case "transpose", [x]:
            return transposed(x, params["permutation"])
        case "squeeze", [x]:
            return maker.reshape(x, shape)
        case "reshape", [x]:
            order = params.get("dimensions")
            return maker.reshape(transposed(x, order) if order else x, shape)
        case "slice", [x]:
            return maker.slice(x, shape, params["start_indices"], params["strides"])
        case "dynamic_slice", [x, *starts]:
            if any(start.kind != "constant" for start in starts):
                raise AscendError("its start must be a constant. To step along an axis, scan it.")
            known = np.clip([x.attribute for x in starts], 0, np.subtract(x.shape, shape))
            return maker.slice(x, shape, known.tolist(), None)
        case "concatenate", _:
            return maker.concatenate(operands, params["dimension"])
        case "rev", [x]:
            for axis in params["dimensions"]:
                x = maker.along(jnp.flip, x, axis, aval)
            return x
        case name, [x] if name in _CUMULATIVE:
            function = partial(getattr(lax, name), reverse=params["reverse"])
            return maker.along(function, x, params["axis"], aval)
    return None
