"""Finds the pallas_calls in a function: by tracing it, or by running it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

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


_RECORDING: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def compile(
    function: Callable[..., Any], *arguments: Any, target: ChipLike | None = None, **keywords: Any
) -> list[Program]:
    """The Program of each `pl.pallas_call` in `function(*arguments, **keywords)`, in order.

    Nothing runs, so an argument may be a `jax.ShapeDtypeStruct`. `target` is as `emulate`'s chip.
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
) -> list[tuple[list[Any], Mapping[str, Any], Chip]]:
    """Each call's operand types, parameters and chip."""
    with emulate(target):
        jaxpr = jax.make_jaxpr(lambda *given: function(*given, **keywords))(*arguments)
    return [([x.aval for x in call.invars], call.params, chip_of(call)) for call in _find(jaxpr)]


def _find(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is jax_internals.pallas_call_p:
            yield equation
            continue
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [next(j for j, p in zip(inner, platforms, strict=True) if not p or "cpu" in p)]
        for nested in inner:
            yield from _find(nested)


def _note(arrays: Sequence[Any], params: Mapping[str, Any]) -> None:
    if (calls := _RECORDING.get()) is not None and (chip := current_chip()):
        program = compile_call([jax.typeof(x) for x in arrays], params, chip)
        calls.append(Call(program, tuple(np.array(jax.numpy.asarray(x)) for x in arrays)))


jax_internals.watch_eager_pallas_calls(_note)
