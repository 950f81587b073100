"""Rewrites a pallas_call so that each typed random key is its two uint32 words.

An array of keys gains a last axis of two. No rule then needs to know of key types.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.tree_util import PyTreeDef

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_internals import BlockMapping, open_jaxpr, type_of
from ascend_xla_backend.jax_types import JaxprLike, Params, Shaped
from ascend_xla_backend.jaxprs import equations

WORDS = 2
_THREEFRY = "key<fry>"
# The primitives that only move elements, and so can be applied to each word in turn.
MOVES = frozenset(
    "broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev "
    "scatter select_n slice split squeeze stack tile transpose unstack".split()
)
_INDEXED = ("get", "swap")  # the primitives that index a ref


def without_keys(avals: Sequence[Shaped], params: Params) -> tuple[Sequence[Shaped], Params]:
    """Returns a pallas_call's operand types and parameters, with words in the place of keys."""
    kernel, _ = open_jaxpr(params["jaxpr"])
    atoms = (x for equation, _ in equations(kernel) for x in (*equation.invars, *equation.outvars))
    if not any(is_key(x.aval) for x in (*kernel.invars, *atoms)):
        return avals, params
    jaxpr = _rewrite(params["jaxpr"])
    mapping = replace(
        params["grid_mapping"],
        block_mappings=tuple(map(_block_of_words, params["grid_mapping"].block_mappings)),
        scratch_avals=tuple(map(as_words, params["grid_mapping"].scratch_avals)),
    )
    results = tuple(map(as_words, params["out_avals"]))
    changed = {"jaxpr": jaxpr, "grid_mapping": mapping, "out_avals": results}
    return [as_words(aval) for aval in avals], {**params, **changed}


def is_key(aval: object) -> bool:
    dtype = getattr(aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def as_words(aval: Any) -> Any:
    """The type of an array or a ref, with words in the place of any keys."""
    if not is_key(aval):
        return aval
    if str(aval.dtype) != _THREEFRY:
        raise AscendError(
            f"random keys of type {aval.dtype} are not supported.",
            fix='Use JAX\'s default generator: `jax.random.key(seed, impl="threefry2x32")`.',
        )
    words = ShapedArray((*aval.shape, WORDS), np.dtype(np.uint32))
    return aval.update(inner_aval=words) if hasattr(aval, "inner_aval") else words


def value_as_words(value: Any) -> Any:
    if not is_key(value):
        return value
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(value))


def _block_of_words(spec: BlockMapping) -> BlockMapping:
    index_map = _rewrite(spec.index_map_jaxpr)
    if not is_key(spec.array_aval):
        return spec.replace(index_map_jaxpr=index_map)
    indices = open_jaxpr(index_map)[0].outvars
    zero = Literal(np.int32(0), ShapedArray((), np.dtype(np.int32)))
    # The fields that hold the types of the array and the block depend on the version of JAX.
    types = {name: as_words(aval) for name, aval in vars(spec).items() if is_key(aval)}
    return spec.replace(
        block_shape=(*spec.block_shape, pl.Blocked(WORDS)),
        index_map_jaxpr=_changed(index_map, outvars=[*indices, zero]),
        **types,
    )


def _changed(closed: Any, **fields: Any) -> JaxprLike:
    """A jaxpr with some fields replaced, whether or not a ClosedJaxpr wraps it."""
    jaxpr, constants = open_jaxpr(closed)
    changed = jaxpr.replace(**fields)
    if jaxpr is not closed:
        changed = closed.replace(jaxpr=changed)
    return changed.replace(consts=list(map(value_as_words, constants))) if constants else changed


def _rewrite(closed: JaxprLike) -> JaxprLike:
    jaxpr, _ = open_jaxpr(closed)
    renamed: dict[Var, Var] = {}

    def rename(atom: Var | Literal) -> Var | Literal:
        if isinstance(atom, Var):
            return rename_variable(atom)
        return Literal(value_as_words(atom.val), as_words(atom.aval)) if is_key(atom.aval) else atom

    def rename_variable(old: Var) -> Var:
        return renamed.setdefault(old, Var(as_words(old.aval))) if is_key(old.aval) else old

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        try:
            operands = [rename(x) for x in equation.invars]
            results = [rename_variable(x) for x in equation.outvars]
        except AscendError as error:
            source = jax_internals.source_of(equation)
            raise AscendError(error.problem, source, fix=error.fix) from None
        name = equation.primitive.name
        has_keys = any(is_key(x.aval) for x in equation.invars)
        if has_keys and name in MOVES:
            return word_by_word(equation).replace(invars=operands, outvars=results)
        params = {key: _rewrite_nested(value) for key, value in equation.params.items()}
        if has_keys and name in _INDEXED:
            params["tree"] = _index_whole_keys(equation)
        return equation.replace(invars=operands, outvars=results, params=params)

    return _changed(
        closed,
        eqns=[rewritten(equation) for equation in jaxpr.eqns],
        constvars=[rename(x) for x in jaxpr.constvars],
        invars=[rename(x) for x in jaxpr.invars],
        outvars=[rename(x) for x in jaxpr.outvars],
    )


def _rewrite_nested(param: object) -> object:
    if type(param) is tuple:
        return tuple(map(_rewrite_nested, param))
    return _rewrite(param) if isinstance(param, Jaxpr | ClosedJaxpr) else param


def word_by_word(equation: JaxprEqn) -> JaxprEqn:
    """A call that applies an equation to the keys' first words, then to their second words."""
    are_keys = [is_key(x.aval) for x in equation.invars]
    params = dict(equation.params)
    if "fill_value" in params:  # of a gather, for indices that are out of bounds
        params["fill_value"] = 0

    def on_word(number: int, operands: Sequence[Array]) -> list[Array]:
        pairs = zip(operands, are_keys, strict=True)
        return equation.primitive.bind(
            *(x[..., number] if key else x for x, key in pairs), **params
        )

    def on_keys(*operands: Array) -> list[Array]:
        words = [on_word(number, operands) for number in range(WORDS)]
        return jax.tree.map(lambda *parts: jnp.stack(parts, -1), *words)

    types = [as_words(type_of(x)) for x in equation.invars]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    with jax_internals.attributed_to(equation.source_info.traceback), jax.disable_jit(False):
        [call] = jax.make_jaxpr(jax.jit(on_keys))(*shapes).eqns
    return call


def _index_whole_keys(equation: JaxprEqn) -> PyTreeDef:
    """An equation's tree of indexers, in which each also takes the whole of the last axis."""

    def is_indexer(node: object) -> bool:
        return type(node).__name__ == "NDIndexer"

    def extended(node: Any) -> Any:
        if not is_indexer(node):
            return node
        return replace(
            node, indices=(*node.indices, pl.Slice(0, WORDS)), shape=(*node.shape, WORDS)
        )

    tree = equation.params["tree"]
    indexers = jax.tree.unflatten(tree, equation.invars[len(equation.invars) - tree.num_leaves :])
    return jax.tree.structure(jax.tree.map(extended, indexers, is_leaf=is_indexer))
