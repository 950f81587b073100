"""Finds the pallas_calls in a function: by tracing it, or by running it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.compiler import compile_call
from ascend_xla_backend.emulator.launch import faults_as_errors
from ascend_xla_backend.hook import chip_of, current_chip, emulate
from ascend_xla_backend.program.program import Program


@dataclass(frozen=True)
class Call:
    """One launch of a Program, with the arrays that it was given."""

    program: Program
    operands: tuple[np.ndarray, ...]


# A call's operands, parameters and chip. An operand is a type or, if it is settled, an array.
TracedCall = tuple[list[Any], Mapping[str, Any], Chip]

_RECORDING: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def compile(
    function: Callable[..., Any], *arguments: Any, target: ChipLike | None = None, **keywords: Any
) -> list[Program]:
    """The Program of each `pl.pallas_call` in `function(*arguments, **keywords)`, in order.

    Nothing runs, so an argument may be a `jax.ShapeDtypeStruct`. `target` is as `emulate`'s chip.
    Prefetched scalars that do not depend on the arguments are kept in the Program, so `check` and
    `profile` need not be given them.
    """
    return [compile_call(*call) for call in trace_calls(function, arguments, keywords, target)]


def record(
    function: Callable[..., Any], *arguments: Any, target: ChipLike | None = None, **keywords: Any
) -> list[Call]:
    """Runs a function on the emulator, without jit, and gives each launch that it made.

    A launch's operands are what `check` wants as scalars, and `export` as inputs.
    """
    calls: list[Call] = []
    with recording(calls, target):
        jax.block_until_ready(function(*arguments, **keywords))
    return calls


@contextmanager
def recording(calls: list[Call], target: ChipLike | None) -> Iterator[None]:
    """Appends each launch before it runs, so one that faults is there too."""
    token = _RECORDING.set(calls)
    try:
        with emulate(target), jax.disable_jit(), faults_as_errors():
            yield
    finally:
        _RECORDING.reset(token)


def trace_calls(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    target: ChipLike | None,
) -> list[TracedCall]:
    with emulate(target):
        jaxpr = jax.make_jaxpr(lambda *given: function(*given, **keywords))(*arguments)
    calls: list[Any] = []
    values = jax.jit(lambda: _follow(jaxpr, [], calls)[0])()
    return [
        (
            [
                x.aval if value is None else np.asarray(value)
                for x, value in zip_longest(call.invars, known)
            ],
            call.params,
            chip_of(call),
        )
        for call, known in zip(calls, values, strict=True)
    ]


def _follow(closed: Any, arguments: Sequence[Any], calls: list[Any]) -> tuple[list[Any], list[Any]]:
    """Appends each pallas_call to `calls`, and evaluates whatever needs no unknown argument.

    Returns each call's prefetched scalars, then the jaxpr's results. None stands for unknown.
    """
    jaxpr, constants = jax_internals.open_jaxpr(closed)
    known = dict(zip(jaxpr.invars, arguments, strict=False))
    known.update(zip(jaxpr.constvars, constants, strict=False))
    scalars = []

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_value_of(x) if isinstance(x, Literal) else known.get(x) for x in atoms]

    for equation in jaxpr.eqns:
        operands, params, results = read(equation.invars), equation.params, list[Any]()
        inner = list(jaxprs_in_params(params))
        if equation.primitive is jax_internals.pallas_call_p:
            mapping = params["grid_mapping"]
            calls.append(equation)
            scalars.append(operands[: mapping.num_dynamic_grid_bounds + mapping.num_index_operands])
        elif equation.primitive.name == "jit":
            found, results = _follow(params["jaxpr"], operands, calls)
            scalars += found
        elif any(map(_has_call, inner)):
            if platforms := params.get("branches_platforms"):
                inner = [
                    next(j for j, p in zip(inner, platforms, strict=True) if not p or "cpu" in p)
                ]
            scalars += (x for nested in inner for x in _follow(nested, [], calls)[0])
        elif not equation.effects and all(x is not None for x in operands):
            result = equation.primitive.bind(*operands, **params)
            results = result if equation.primitive.multiple_results else [result]
        known.update(zip(equation.outvars, results, strict=False))
    return scalars, read(jaxpr.outvars)


def _has_call(closed: Any) -> bool:
    return any(
        x.primitive is jax_internals.pallas_call_p
        or any(map(_has_call, jaxprs_in_params(x.params)))
        for x in jax_internals.open_jaxpr(closed)[0].eqns
    )


def _value_of(literal: Any) -> Any:
    return jnp.asarray(literal.val, literal.aval.dtype)


def _note(arrays: Sequence[Any], params: Mapping[str, Any]) -> None:
    if (calls := _RECORDING.get()) is not None and (chip := current_chip()):
        program = compile_call([jax.typeof(x) for x in arrays], params, chip)
        calls.append(Call(program, tuple(np.array(jnp.asarray(x)) for x in arrays)))


jax_internals.watch_eager_pallas_calls(_note)
