"""Translates the primitives that are each one node of the graph."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from ascend_xla_backend.graph.frontend import indexed
from ascend_xla_backend.graph.frontend.decompose import (
    CUMULATIVE,
    known_starts,
)
from ascend_xla_backend.graph.ir.builder import NodeBuilder
from ascend_xla_backend.graph.ir.nodes import (
    ConstantNode,
    Elementwise,
    Node,
)
from ascend_xla_backend.graph.ir.reducers import REDUCERS
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import Shaped

REDUCTIONS = {f"reduce_{x}": x for x in ("sum", "max", "min", "prod", "and", "or")}


def elementwise(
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
    if name == "max" and constants == [-np.inf]:  # jnp.max's `initial`, which would hide a softmax
        [x] = (x for x in operands if not isinstance(x, ConstantNode))
        if x.shape == aval.shape:
            return x
    return builder.map(Elementwise(name, function), operands, aval.dtype)


def rearrange(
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
        case "empty" | "empty2", []:
            return builder.constant(0, aval.dtype, shape)
        case "platform_index", [] if None in params["platforms"]:  # JAX has no name for this chip
            return builder.constant(params["platforms"].index(None), aval.dtype)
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
        case "dynamic_slice", [x, *_] if (starts := known_starts(operands, shape)) is not None:
            return builder.slice(x, shape, starts, None)
        case indexed.pick_p.name, [x, *addresses]:
            return builder.gather(x, addresses, **params)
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
        case name, [x] if name in CUMULATIVE:
            function = partial(getattr(lax, name), reverse=params["reverse"])
            return builder.along(function, [x], params["axis"], aval)
    return None


def of_nothing(
    builder: NodeBuilder, name: str, operands: list[Node], types: list[Shaped]
) -> Node | None:
    """Returns the result of a primitive with an empty operand, if that needs no work."""
    if name in (*indexed.SCATTERS, "dynamic_update_slice"):
        return operands[0]
    if reducer := "sum" if name == "dot_general" else REDUCTIONS.get(name):
        [aval] = types
        return builder.constant(REDUCERS[reducer].identity(aval.dtype), aval.dtype, aval.shape)
    return None


def top_result(k: int, result: int, x: Array, axis: int) -> Array:
    return jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), k)[result], -1, axis)


def sort_result(keys: int, result: int, *arrays: Array, axis: int) -> Array:
    return lax.sort(arrays, axis, num_keys=keys)[result]


def threefry_result(result: int, *words: Array) -> Array:
    word: Array = threefry2x32_p.bind(*words)[result]
    return word


def _next_after(dtype: np.dtype, x: Array, y: Array) -> Array:
    """Steps to the next value of `dtype`, although the operands may have been widened."""
    return lax.nextafter(x.astype(dtype), y.astype(dtype)).astype(x.dtype)
