"""Walks a jaxpr, handing each equation to its primitive's rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.jax_types import Function, JaxprLike
from ascend_xla_backend.kernel.frontend.arithmetic import count_arithmetic
from ascend_xla_backend.kernel.frontend.blocks import JAX_TYPES, Block, constant_block, dtype_name
from ascend_xla_backend.kernel.frontend.refs import Ref
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.pieces import largest_tile
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.scalars import Index

KernelValue = Block | Ref  # what a jaxpr's variable stands for
Results = KernelValue | Sequence[KernelValue]  # a sequence, if the primitive has several results
Rule = Callable[..., Results]  # rule(context, *operands, **params)
_Rule = TypeVar("_Rule", bound=Rule)
_Function = TypeVar("_Function", bound=Function)

_RULES: dict[str, Rule] = {}
_USER_RULES: dict[object, int] = {}
# The primitives that only move or make elements, and so are no part of a kernel's arithmetic.
_MOVES = frozenset(
    "bitcast bitcast_convert_type broadcast_in_dim concatenate copy dynamic_slice "
    "device_put dynamic_update_slice einshape_lo iota max_contiguous multiple_of name pad reshape "
    "rev roll slice split squeeze stack stop_gradient tile transpose unstack".split()
)


class GridAxis(NamedTuple):
    """An axis of the grid, as `pl.program_id` and `pl.num_programs` give it."""

    position: Index
    extent: Index


@dataclass(frozen=True)
class Context:
    """What a rule is given besides its operands: the builder, the grid and its own equation."""

    builder: Builder
    chip: Chip
    grid: tuple[GridAxis, ...] = ()
    current: JaxprEqn | None = None
    follows_source: bool = True  # false inside a decomposition, which keeps its caller's line

    @property
    def equation(self) -> JaxprEqn:
        assert self.current is not None, "only a rule has an equation"
        return self.current

    @property
    def largest_tile(self) -> int:
        """The most 32-bit elements in a tile that no pass can split, such as a gather's table."""
        return largest_tile(self.chip)

    @property
    def result_types(self) -> list[ShapedArray]:
        return [type_of(result) for result in self.equation.outvars]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the equation's first result."""
        return tuple(self.result_types[0].shape)

    @property
    def dtype(self) -> str:
        """The element type of the equation's first result."""
        return dtype_name(self.result_types[0].dtype)

    def evaluate(
        self, closed: JaxprLike, *arguments: KernelValue, constants: Sequence[KernelValue] = ()
    ) -> list[Block]:
        """Emits a jaxpr's equations, and returns its results."""
        jaxpr, arrays = jax_internals.open_jaxpr(closed)
        constants = constants or [
            constant_block(self.builder, array, type_of(name).dtype)
            for name, array in zip(jaxpr.constvars, arrays, strict=True)
        ]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Var | Literal) -> KernelValue:
            if isinstance(atom, Literal):
                return constant_block(self.builder, atom.val, type_of(atom).dtype)
            return values[atom]

        outer = self.builder.source
        for equation in jaxpr.eqns:
            if self.follows_source:
                self.builder.source = jax_internals.source_of(equation) or outer
            results = self._apply(equation, read)
            values.update(zip(equation.outvars, results, strict=True))
        self.builder.source = outer
        return [as_block(read(atom)) for atom in jaxpr.outvars]

    def call(self, function: Function, *operands: Block) -> Results:
        """Lowers a JAX function of the equation's operands in the equation's place."""
        results = self.trace(function, *operands)
        return results if self.equation.primitive.multiple_results else results[0]

    def trace(self, function: Function, *operands: Block) -> list[Block]:
        """Lowers a JAX function of any blocks, and returns its results."""
        shapes = [jax.ShapeDtypeStruct(x.shape, JAX_TYPES[x.dtype]) for x in operands]
        with jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
            jaxpr = jax.make_jaxpr(function)(*shapes)
        return replace(self, follows_source=False).evaluate(jaxpr, *operands)

    def _apply(
        self, equation: JaxprEqn, read: Callable[[Var | Literal], KernelValue]
    ) -> Sequence[KernelValue]:
        name = equation.primitive.name
        try:
            if name not in _RULES:
                raise AscendError(
                    "the Ascend backend has no rule for this primitive.",
                    fix="Write it with others, "
                    "compute it outside the kernel, or add a rule with `register_rule`.",
                )
            context = replace(self, current=equation)
            params = {key: _plain(value) for key, value in equation.params.items()}
            lower = _empty_rule(equation) or _RULES[name]
            operands = list(map(read, equation.invars))
            results = lower(context, *operands, **params)
            if self.follows_source and _is_arithmetic(equation, operands):
                count_arithmetic(self.builder, equation)
        except AscendError as error:
            if error.source or not self.follows_source:
                raise
            raise AscendError(
                f"`{name}`: {error.problem}", self.builder.source, fix=error.fix
            ) from None
        return results if isinstance(results, Sequence) else [results]


def as_block(value: KernelValue) -> Block:
    if isinstance(value, Ref):
        raise AscendError("a ref cannot be returned, carried or scanned.", fix="Close over it.")
    return value


def _is_arithmetic(equation: JaxprEqn, operands: Sequence[KernelValue]) -> bool:
    is_call = any(jaxprs_in_params(equation.params))
    is_on_arrays = all(isinstance(x, Block) for x in operands) and not equation.effects
    return is_on_arrays and not is_call and equation.primitive.name not in _MOVES


def _empty_rule(equation: JaxprEqn) -> Rule | None:
    """A rule for an equation that makes or sums an empty array, since no tile can be empty."""

    def is_empty(atom: Var | Literal) -> bool:
        return 0 in getattr(atom.aval, "shape", ())

    def zeros(context: Context, *_: KernelValue, **__: Any) -> Block:
        return Block.of(0.0 if context.dtype in FLOATS else 0, context.dtype, context.shape)

    name = equation.primitive.name
    has_empty = any(map(is_empty, [*equation.invars, *equation.outvars]))
    if equation.primitive.multiple_results or not has_empty:
        return None
    if is_empty(equation.outvars[0]) or name in ("reduce_sum", "reduce_or", "dot_general"):
        return zeros
    if name not in ("concatenate", "pad"):
        raise AscendError("an empty operand is not supported here.", fix="Leave it out.")
    return None


def _plain(param: Any) -> Any:
    """A parameter with its NumPy integers as Python's, which the IR takes for constants."""
    if type(param) in (tuple, list):
        return tuple(map(_plain, param))
    return int(param) if isinstance(param, np.integer) else param


def user_rules() -> list[tuple[str, int]]:
    """Returns each primitive whose rule is from `register_rule`, with that rule's number."""
    return [(name, _USER_RULES[x]) for name, x in _RULES.items() if x in _USER_RULES]


def has_rule(primitive: str) -> bool:
    return primitive in _RULES


def rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """Registers `function(context, *operands, **params)`, which emits a primitive's tile IR.

    It replaces any earlier rule for that primitive.
    """

    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def decomposition(*primitives: str) -> Callable[[_Function], _Function]:
    """Registers `function(*operands, **params)`, which computes a primitive from others in JAX."""

    def register(function: _Function) -> _Function:
        @rule(*primitives)
        def lower(context: Context, *operands: Block, **params: Any) -> Results:
            return context.call(partial(function, **params), *operands)

        return function

    return register


def register_rule(primitive: Primitive | str) -> Callable[[_Function], _Function]:
    """Teaches the backend a primitive, or replaces its rule.

    Decorate `function(*operands, **params)`, a JAX function that computes the primitive from
    those that the backend already has.
    """
    name = primitive if isinstance(primitive, str) else primitive.name

    def register(function: _Function) -> _Function:
        decomposition(name)(function)
        _USER_RULES[_RULES[name]] = len(_USER_RULES)
        return function

    return register
