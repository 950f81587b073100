"""Translates a jaxpr into a graph. Calls are inlined, and each primitive becomes a few nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.frontend import indexed, primitives, ragged
from ascend_xla_backend.graph.frontend.control import as_control
from ascend_xla_backend.graph.frontend.decompose import (
    change_width,
    decomposition_of,
    multiply_and_sum,
    run_every_branch,
)
from ascend_xla_backend.graph.frontend.ranges import Ranges
from ascend_xla_backend.graph.frontend.scans import as_loop, unrolled
from ascend_xla_backend.graph.ir.builder import COPY, FLOAT32, NARROW, NodeBuilder, new_dimensions
from ascend_xla_backend.graph.ir.nodes import (
    ConstantNode,
    DotNumbers,
    Elementwise,
    Graph,
    InputNode,
    Node,
    PrefixNode,
    without_views,
)
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import Function, JaxprLike, Shaped
from ascend_xla_backend.jaxprs import (
    Operation,
    callee_of,
    equations,
    interpret,
    scan_as_while,
    split_scan,
    while_any,
)
from ascend_xla_backend.kernel.frontend import keys
from ascend_xla_backend.kernel.frontend.blocks import bits_of, dtype_name
from ascend_xla_backend.kernel.frontend.interpreter import has_rule

MAX_UNROLLED = 64  # iterations of a scan inside one that is a loop in one kernel
FEW_ITERATIONS = 4  # of any other that cannot be such a loop. More become a `while_loop`
MAX_WASTED = 2**14  # elements of a value in a branch that a scan runs whether it is taken or not
ONE_CORE = 2**17  # elements: fewer take one core less time to reduce than a second launch would
FEW_RESULTS = 32
SMALL_MATRIX = 2**15  # elements: a vector core multiplies it sooner than the cube can be asked

_ELEMENTWISE = frozenset(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz cos cosh "
    "digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma "
    "log log1p log2 logistic lt max min mul ne neg nextafter not or population_count pow "
    "reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinh sqrt square sub tan tanh xor eq_to le_to lt_to".split()
)
_IDENTITIES = frozenset(
    "copy device_put name optimization_barrier pvary random_clone random_unwrap random_wrap "
    "reshard sharding_constraint stop_gradient".split()
)


@dataclass(frozen=True)
class Options:
    """How to translate a jaxpr. Operations are named by their paths."""

    wide: Collection[str] = ()  # to compute in float32
    unfused: frozenset[str] = frozenset()  # scans that cannot be a loop in one kernel
    as_released: bool = False  # whether to give the kernels that the first release gave
    caller: Operation = field(default_factory=Operation)  # of which the jaxpr is a body


def translate(closed: JaxprLike, options: Options) -> Graph:
    """Returns a jaxpr's graph. A random key is its two words, along one more axis."""
    jaxpr, _ = jax_internals.open_jaxpr(closed)
    translator = _Translator(len(jaxpr.invars), options)
    inputs = [_input(number, type_of(x)) for number, x in enumerate(jaxpr.invars)]
    results = interpret(closed, inputs, translator.apply, translator.constant, options.caller)
    outputs = (
        NodeBuilder(x.operation).convert(x, keys.as_words(type_of(atom)).dtype)
        for x, atom in zip(results, jaxpr.outvars, strict=True)
    )
    captured = tuple(translator.captured)
    kept = frozenset(translator.kept)
    return Graph(tuple(outputs), captured, kept, translator.results)


def _input(number: int, aval: Shaped) -> Node:
    aval = keys.as_words(aval)
    dtype_name(aval.dtype)
    fields = NodeBuilder(Operation()).fields([], new_dimensions(aval.shape), aval.dtype)
    return InputNode(*fields, number)


class _LocatedError(AscendError):
    """An error that already names its operation, so the operations round it must not."""


class _Translator:
    def __init__(self, arguments: int, options: Options) -> None:
        self._arguments = arguments
        self._options = options
        self._in_scan = False
        self._ranges = Ranges()
        self._widened: set[Node] = set()
        self.captured: list[ArrayLike] = []
        self.kept: set[Node] = set()
        self.results: dict[str, list[Node]] = {}

    def constant(self, value: ArrayLike, aval: Shaped) -> Node:
        if not (aval.shape or keys.is_key(aval) or isinstance(value, jax.core.Tracer)):
            return NodeBuilder(Operation()).constant(value, aval.dtype)
        self.captured.append(value)
        return _input(self._arguments + len(self.captured) - 1, aval)

    def apply(self, operation: Operation, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        # Once a value has been widened, so is all that follows from it.
        is_wide = any(f"{operation.path}.".startswith(f"{path}.") for path in self._options.wide)
        is_wide |= not self._widened.isdisjoint(operands)
        builder = NodeBuilder(operation)
        try:
            types: list[Shaped] = [keys.as_words(type_of(x)) for x in equation.outvars]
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
        if not self._options.as_released:
            results = [self._ranges.simplified(builder, x) for x in results]
            _declare_ranges(self._ranges, equation, operands, results)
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
        if name in indexed.SCATTERS and operands[2].size and not operands[1].size:
            scatter = partial(indexed.scatter_at_origin, name=name, params=equation.params)
            return self._inline(builder, scatter, [operands[0], operands[2]])
        if name not in ("concatenate", "pad") and not all(x.size for x in operands):
            if result := primitives.of_nothing(builder, name, operands, types):
                return [result]
            if name not in (*_IDENTITIES, "scan", "cond", "while"):
                raise AscendError("an empty operand is not supported here.", fix="Leave it out.")
        if name in _IDENTITIES:
            return operands
        if name == "scan":
            return self._scan(builder, equation, operands, types)
        if name == "cond":
            return self._cond(builder, equation, operands)
        if name == "while":
            return self._while(builder, equation, operands)
        if name in keys.MOVES and any(keys.is_key(x.aval) for x in equation.invars):
            callee = callee_of(keys.word_by_word(equation))
            assert callee
            return interpret(callee, operands, self.apply, self.constant, builder.operation)
        if function := decomposition_of(
            equation, operands, types, self._ranges, self._options.as_released
        ):
            return self._inline(builder, function, operands)
        if name == "threefry2x32":
            words = (
                Elementwise(name, partial(primitives.threefry_result, number))
                for number in range(2)
            )
            return [builder.map(word, operands, types[0].dtype) for word in words]
        if name == ragged.prefix_p.name:
            [x, _] = operands
            prefix = PrefixNode(*builder.fields(operands, x.dimensions, x.dtype))
            self.kept.update(() if prefix.scan else [prefix])
            return [x if prefix.scan else prefix]
        if name == "bitcast_convert_type":
            return [self._bitcast(builder, equation, operands[0], types[0])]
        if name == "sort":
            sort = partial(primitives.sort_result, params["num_keys"])
            axis = params["dimension"]
            return [builder.along(partial(sort, n), operands, axis, x) for n, x in enumerate(types)]
        if name == indexed.stored_p.name:
            self.kept.update(x for x in map(without_views, operands) if x.operands and not x.scan)
            return operands
        if name == "top_k":
            [x] = operands
            axis = params.get("axis", -1)
            picks = (partial(primitives.top_result, params["k"], number) for number in range(2))
            return [builder.along(f, [x], axis, aval) for f, aval in zip(picks, types, strict=True)]
        if name in _ELEMENTWISE and has_rule(name):
            return [primitives.elementwise(builder, equation, operands, types[0])]
        if name in primitives.REDUCTIONS:
            return [self._reduce(builder, primitives.REDUCTIONS[name], operands[0], params["axes"])]
        if name == "dot_general":
            return [self._dot(builder, params["dimension_numbers"], operands, types[0].dtype)]
        if types and (node := primitives.rearrange(builder, equation, operands, types[0])):
            return [node]
        raise AscendError(
            "ascend.tile cannot take this primitive.",
            fix="Write it with others, or compute it outside the compiled function.",
        )

    def _inline(
        self,
        builder: NodeBuilder,
        function: Function,
        operands: list[Node],
        traced_for: JaxprEqn | None = None,
    ) -> list[Node]:
        """Translates a decomposition, naming its equations for the operation they stand for.

        One that calls an equation's own jaxprs takes the types that those were `traced_for`.
        """

        def apply(operation: Operation, equation: JaxprEqn, values: list[Node]) -> list[Node]:
            return self.apply(replace(builder.operation, path=operation.path), equation, values)

        avals: Sequence[Shaped] = operands
        if traced_for:
            avals = [type_of(x) for x in traced_for.invars]
            operands = _as_traced(builder, traced_for, operands)
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals))
        return interpret(jaxpr, operands, apply, self.constant, builder.operation)

    def _bitcast(self, builder: NodeBuilder, equation: JaxprEqn, x: Node, aval: Shaped) -> Node:
        """Translates a bitcast, between the types that it was traced for."""
        [x] = _as_traced(builder, equation, [x])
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

    def _cond(self, builder: NodeBuilder, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        """Translates a `cond` into a branch, or into a select if running every case costs less."""
        branches = equation.params["branches"]
        which, *given = operands
        if isinstance(which, ConstantNode) and not self._options.as_released:
            branch = branches[np.clip(which.value, 0, len(branches) - 1)]
            return interpret(branch, given, self.apply, self.constant, builder.operation)
        inner = [x for branch in branches for x, _ in equations(branch)]
        largest = max((type_of(x).size for each in inner for x in each.outvars), default=0)
        may_not_end = any(x.primitive.name == "while" for x in inner)
        is_cheap = largest <= (MAX_WASTED if self._in_scan else 1) and not may_not_end
        if is_cheap or self._options.as_released:
            return self._inline(
                builder, partial(run_every_branch, branches=branches), operands, equation
            )
        return self._control(builder, equation, operands)

    def _while(self, builder: NodeBuilder, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        params = equation.params
        if params["cond_jaxpr"].out_avals[0].shape:  # as `vmap` leaves it
            return self._inline(builder, lambda *x: while_any(params, x), operands, equation)
        return self._control(builder, equation, operands)

    def _control(
        self, builder: NodeBuilder, equation: JaxprEqn, operands: list[Node]
    ) -> list[Node]:
        if self._in_scan:
            raise AscendError("it cannot be inside a kernel.")
        types = [keys.as_words(type_of(x)) for x in equation.outvars]
        return as_control(builder, equation.params, _as_traced(builder, equation, operands), types)

    def _scan(
        self, builder: NodeBuilder, equation: JaxprEqn, operands: list[Node], types: list[Shaped]
    ) -> list[Node]:
        """Translates a scan into a loop in one kernel, or else unrolls it or loops over kernels."""
        operation = builder.operation
        params = equation.params
        length = params["length"]
        constants, initial, sequences = split_scan(params, operands)

        def body(carries: list[Node], elements: list[Node]) -> list[Node]:
            arguments = [*constants, *carries, *elements]
            results = interpret(params["jaxpr"], arguments, self.apply, self.constant, operation)
            return [builder.convert(x, aval.dtype) for x, aval in zip(results, types, strict=True)]

        if length > 1 and not self._in_scan and operation.path not in self._options.unfused:
            self._in_scan = True
            try:
                return as_loop(builder, body, initial, sequences, length, params["reverse"])
            except AscendError:  # the ways below raise it again, unless they have a remedy
                pass
            finally:
                self._in_scan = False
        most = MAX_UNROLLED if self._in_scan or self._options.as_released else FEW_ITERATIONS
        if 0 < length <= most:
            return unrolled(builder, body, initial, sequences, length, params["reverse"])
        return self._inline(builder, lambda *x: scan_as_while(params, x), operands, equation)


def _declare_ranges(
    ranges: Ranges, equation: JaxprEqn, operands: list[Node], results: list[Node]
) -> None:
    """Bounds the results of a search or a sort."""
    params = equation.params
    if equation.primitive.name == "sort":
        for x, result in zip(operands, results, strict=True):
            ranges.declare_reordering(result, x)
    if equation.primitive.name in ("argmax", "argmin", "top_k"):
        [axis] = params.get("axes") or [params.get("axis", -1)]
        ranges.declare_positions(results[-1], operands[0].shape[axis])


def _as_traced(builder: NodeBuilder, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
    """Returns an equation's operands in their own types, if they have been widened."""
    pairs = zip(operands, equation.invars, strict=True)
    return [builder.convert(x, keys.as_words(type_of(atom)).dtype) for x, atom in pairs]


def _widened(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in NARROW else dtype
