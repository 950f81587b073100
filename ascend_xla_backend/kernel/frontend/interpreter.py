"""Walks a jaxpr, handing each equation to its primitive's rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend.blocks import Block, constant_block, dtype_name
from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.program.dtypes import FLOATS
from ascend_xla_backend.program.scalars import Index

# rule(context, *operands, **params) returns a Block, or a list if the primitive has many results.
Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
_MOVES = frozenset(
    "get swap dma_start dma_wait bitcast_convert_type bitcast slice concatenate reshape squeeze "
    "transpose jit cond scan while run_scoped".split()
)


@dataclass(frozen=True)
class Context:
    builder: Builder
    grid: tuple[tuple[Index, Index], ...] = ()  # each axis's position and extent, as users see them
    equation: Any = None
    follows_source: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the equation's first result."""
        return tuple(self.equation.outvars[0].aval.shape)

    @property
    def dtype(self) -> str:
        return dtype_name(self.equation.outvars[0].aval.dtype)

    def evaluate(self, jaxpr: Any, *arguments: Any, constants: Sequence[Any] = ()) -> list[Any]:
        jaxpr, arrays = jax_internals.open_jaxpr(jaxpr)
        constants = constants or [
            constant_block(self.builder, array, name.aval.dtype)
            for name, array in zip(jaxpr.constvars, arrays, strict=True)
        ]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Any:
            aval = atom.aval
            if isinstance(atom, Literal):
                return constant_block(self.builder, atom.val, aval.dtype)
            return values[atom]

        outer = self.builder.source
        for equation in jaxpr.eqns:
            if self.follows_source:
                self.builder.source = jax_internals.source_of(equation) or outer
            results = self._apply(equation, read)
            values.update(zip(equation.outvars, results, strict=True))
        self.builder.source = outer
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., Any], *operands: Block) -> Any:
        """Lowers a JAX function of the equation's operands in the equation's place."""
        avals = (atom.aval for atom in self.equation.invars)
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        jaxpr = jax.make_jaxpr(function)(*shapes)
        results = replace(self, follows_source=False).evaluate(jaxpr, *operands)
        return results if self.equation.primitive.multiple_results else results[0]

    def _apply(self, equation: Any, read: Callable[[Any], Any]) -> Sequence[Any]:
        name = equation.primitive.name
        try:
            if name not in _RULES:
                raise AscendError(
                    "the Ascend backend has no rule for this primitive.",
                    fix="Write it with others, "
                    "compute it outside the kernel, or add a rule with `register_rule`.",
                )
            _refuse_uint16_arithmetic(equation)
            context = replace(self, equation=equation)
            params = {key: _plain(value) for key, value in equation.params.items()}
            results = (_empty_rule(equation) or _RULES[name])(
                context, *map(read, equation.invars), **params
            )
        except AscendError as error:
            if error.source or not self.follows_source:
                raise
            raise AscendError(
                f"`{name}`: {error.problem}", self.builder.source, fix=error.fix
            ) from None
        return results if equation.primitive.multiple_results else [results]


def _refuse_uint16_arithmetic(equation: Any) -> None:
    dtypes = (getattr(x.aval, "dtype", None) for x in (*equation.invars, *equation.outvars))
    if equation.primitive.name not in _MOVES and any(dtype == np.uint16 for dtype in dtypes):
        raise AscendError(
            "uint16 can only be moved, or bitcast to a 16-bit float.", fix="Use int32."
        )


def _empty_rule(equation: Any) -> Rule | None:
    """Tiles cannot be empty, so what makes or sums an empty array is settled here."""

    def is_empty(atom: Any) -> bool:
        return 0 in getattr(atom.aval, "shape", ())

    def zeros(context: Context, *_: Any, **__: Any) -> Block:
        return Block.of(0.0 if context.dtype in FLOATS else 0, context.dtype, context.shape)

    name = equation.primitive.name
    if equation.primitive.multiple_results or not any(
        map(is_empty, [*equation.invars, *equation.outvars])
    ):
        return None
    if is_empty(equation.outvars[0]) or name in ("reduce_sum", "reduce_or", "dot_general"):
        return zeros
    if name not in ("concatenate", "pad"):
        raise AscendError("an empty operand is not supported here.", fix="Leave it out.")
    return None


def _plain(param: Any) -> Any:
    """Some parameters come as NumPy integers, which the IR would not take for constants."""
    if type(param) in (tuple, list):
        return tuple(map(_plain, param))
    return int(param) if isinstance(param, np.integer) else param


def has_rule(primitive: str) -> bool:
    return primitive in _RULES


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def decomposition(*primitives: str) -> Callable[[Rule], Rule]:
    """Registers `function(*operands, **params)`, which computes a primitive from others in JAX."""

    def register(function: Rule) -> Rule:
        @rule(*primitives)
        def lower(context: Context, *operands: Block, **params: Any) -> Any:
            return context.call(partial(function, **params), *operands)

        return function

    return register


def register_rule(primitive: Primitive | str) -> Callable[[Rule], Rule]:
    """Teaches the backend a primitive, or replaces its rule.

    Decorate `function(*operands, **params)`, a JAX function that computes the primitive from
    those that the backend already has.
    """
    return decomposition(primitive if isinstance(primitive, str) else primitive.name)
