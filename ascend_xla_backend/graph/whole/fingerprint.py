"""Digests of what is compiled. Things with equal digests compile to equal code."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Sharding

from ascend_xla_backend.graph.whole.dataflow import RANK, Dataflow, Op, Value
from ascend_xla_backend.jax_internals import open_jaxpr, source_of, source_of_kernel
from ascend_xla_backend.jax_types import JaxprLike
from ascend_xla_backend.jaxprs import callee_of


def digest(parts: Iterable[object]) -> str:
    """Hashes the text of some parts."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=16).hexdigest()


def equation_key(equation: JaxprEqn) -> str:
    """Identifies a primitive with its parameters. Printing them would leave out index maps."""
    callee = callee_of(equation)
    return f"{equation.primitive.name}:{digest([_describe(callee or dict(equation.params))])}"


def ops_key(inputs: Sequence[Value], ops: Sequence[Op], outputs: Sequence[Value]) -> str:
    """Identifies some operations by what they compute from `inputs`, and by their source lines."""
    fresh = count()
    numbers = dict(zip([RANK, *inputs], fresh, strict=False))

    def name(value: Value) -> object:
        return numbers[value] if value in numbers else constant_key(value)

    parts: list[object] = [(x.shape, x.dtype.name) for x in inputs]
    for op in ops:
        parts += op.key, op.origin.source, *map(name, op.operands)
        numbers.update(zip(op.results, fresh, strict=False))
    return digest([*parts, *map(name, outputs)])


def dataflow_key(dataflow: Dataflow) -> str:
    """Identifies a whole function, with its named scopes."""
    structure = ops_key(dataflow.arguments, dataflow.ops, dataflow.results)
    return digest([structure, *(op.origin.scope for op in dataflow.ops)])


def constant_key(value: Value) -> str:
    assert value.constant is not None
    return f"{value.dtype.name}{value.shape}{_hash_array(value.constant)}"


def _hash_array(array: np.ndarray) -> str:
    data = array.tobytes()
    return data.hex() if len(data) <= 16 else hashlib.blake2b(data, digest_size=16).hexdigest()


def _describe(thing: object) -> str:
    """Spells out a parameter. An unknown object gives its `repr`, which errs towards a new key."""
    match thing:
        case None | bool() | int() | float() | str() | np.dtype():
            return repr(thing)
        case tuple() | list():
            return f"({','.join(map(_describe, thing))})"
        case frozenset() | set():
            return f"{{{','.join(sorted(map(_describe, thing)))}}}"
        case Mapping():
            return _describe(set(map(_describe, thing.items())))
        case Jaxpr() | ClosedJaxpr():
            return _jaxpr_key(thing)
        case Sharding():  # one rank's code does not depend on the mesh
            return "None"
        case jax.core.ShapedArray():
            return f"{thing.dtype}{thing.shape}"
        case jax.Array() if jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
            return _describe(jax.random.key_data(thing))
    if hasattr(thing, "__array__") and not isinstance(thing, type):
        array = np.asarray(thing)
        return f"{array.dtype}{array.shape}{_hash_array(array)}"
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        fields = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        return type(thing).__name__ + _describe(fields)
    return repr(thing)


def _jaxpr_key(closed: JaxprLike) -> str:
    jaxpr, constants = open_jaxpr(closed)
    numbers: dict[Var, int] = {}
    fresh = count()

    def define(variables: Sequence[Var]) -> str:
        numbers.update(zip(variables, fresh, strict=False))
        return _describe([variable.aval for variable in variables])

    def use(atom: Var | Literal) -> object:
        return _describe([atom.aval, atom.val]) if isinstance(atom, Literal) else numbers[atom]

    # A Program takes its name, its operands' names and its lines from these.
    info = jaxpr.debug_info
    parts: list[object] = [info.func_name, info.arg_names, source_of_kernel(jaxpr)]
    parts += _describe(list(constants)), define([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        parts += equation_key(equation), source_of(equation), *map(use, equation.invars)
        parts.append(define(equation.outvars))
    return digest([*parts, *map(use, jaxpr.outvars)])
