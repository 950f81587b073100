"""Finds the pallas_calls in a function: by tracing it, or by running it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from ascend_xla_backend import jax_internals
from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.hook import chip_of, current_chip, emulate
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors

MAX_LAUNCHES = 1_000_000
MAX_TURNS = 10_000  # of a loop whose turns differ, so that each has to be followed

_T = TypeVar("_T")


class UnknownLaunchesError(AscendError):
    """Only a run can tell which kernels a function launches, or how often."""


@dataclass(frozen=True)
class Call:
    """One launch of a Program, with the arrays that it was given."""

    program: Program
    operands: tuple[np.ndarray, ...]


# A call's operands, parameters and chip. An operand is a type or, if it is settled, an array.
TracedCall = tuple[list[Any], Mapping[str, Any], Chip]
# A pallas_call's equation, and its prefetched scalars. None stands for an unknown value.
_Found = tuple[Any, list[Any]]
_Followed = tuple[list[_Found], list[Any]]  # a jaxpr's calls, and its results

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
    """One for each pallas_call, however often it is launched."""
    return _each_call(_jaxpr_of(function, arguments, keywords, target))


def trace_launches(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    target: ChipLike | None,
) -> list[TracedCall]:
    """One for each launch, through loops and branches. A repeat is the same object: see `tally`."""
    jaxpr = _jaxpr_of(function, arguments, keywords, target)
    if not any(_is_control(x) and _has_call(x) for x in _equations(jaxpr)):
        return _each_call(jaxpr)  # which is faster, as it compiles all the scalars' code at once
    found = _follow(jaxpr, [], _CONTROL)[0]
    alike: dict[object, TracedCall] = {}
    traced = {}
    for item, _ in tally(found):
        equation, scalars = item
        key = id(equation), *(None if x is None else np.asarray(x).tobytes() for x in scalars)
        traced[id(item)] = alike.setdefault(key, _traced(equation, scalars))
    return [traced[id(item)] for item in found]


def tally(launches: Sequence[_T]) -> list[tuple[_T, int]]:
    """Each object once, in order, with how often it is there."""
    counts = Counter(map(id, launches))
    return [(x, counts[key]) for key, x in {id(x): x for x in launches}.items()]


def _jaxpr_of(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    target: ChipLike | None,
) -> Any:
    with emulate(target):
        return jax.make_jaxpr(lambda *given: function(*given, **keywords))(*arguments)


def _each_call(jaxpr: Any) -> list[TracedCall]:
    found: list[_Found] = []

    def scalars() -> list[Any]:
        found.extend(_follow(jaxpr, [], {})[0])
        return [values for _, values in found]

    # It runs once, and XLA folds a large scatter far more slowly than it runs one.
    unfolded = {"xla_disable_hlo_passes": "constant_folding"}
    values = jax.jit(scalars, compiler_options=unfolded)()
    return [_traced(equation, known) for (equation, _), known in zip(found, values, strict=True)]


def _traced(equation: Any, scalars: Sequence[Any]) -> TracedCall:
    pairs = zip_longest(equation.invars, scalars)
    operands = [x.aval if value is None else np.asarray(value) for x, value in pairs]
    return operands, equation.params, chip_of(equation)


def _follow(
    closed: Any, arguments: Sequence[Any], control: Mapping[str, Callable[..., _Followed]]
) -> _Followed:
    """Finds the pallas_calls, and evaluates whatever needs no unknown argument.

    A loop or a branch that has no rule in `control` gives each of its calls once.
    """
    jaxpr, constants = jax_internals.open_jaxpr(closed)
    known = dict(zip(jaxpr.invars, arguments, strict=False))
    known.update(zip(jaxpr.constvars, constants, strict=False))
    calls: list[_Found] = []

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_value_of(x) if isinstance(x, Literal) else known.get(x) for x in atoms]

    for equation in jaxpr.eqns:
        operands, params, name = read(equation.invars), equation.params, equation.primitive.name
        found, results = list[_Found](), list[Any]()
        if equation.primitive is jax_internals.pallas_call_p:
            mapping = params["grid_mapping"]
            scalars = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
            found = [(equation, operands[:scalars])]
        elif name == "jit":
            found, results = _follow(params["jaxpr"], operands, control)
        elif not _has_call(equation):
            if not equation.effects and all(x is not None for x in operands):
                result = equation.primitive.bind(*operands, **params)
                results = result if equation.primitive.multiple_results else [result]
        elif name in control and _is_control(equation):
            found, results = control[name](params, operands)
        else:
            found = [x for nested in _inside(equation) for x in _follow(nested, [], control)[0]]
        calls += found
        _require_few(len(calls))
        known.update(zip(equation.outvars, results, strict=False))
    return calls, read(jaxpr.outvars)


def _cond(params: Mapping[str, Any], operands: list[Any]) -> _Followed:
    branch = params["branches"][_settled(operands[0], "cond")]
    return _follow(branch, operands[1:], _CONTROL)


def _while(params: Mapping[str, Any], operands: list[Any]) -> _Followed:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    calls, carry = list[_Found](), operands[second:]
    for turn in count():
        found, [goes_on] = _follow(params["cond_jaxpr"], operands[:first] + carry, _CONTROL)
        calls += found
        if not _settled(goes_on, "while_loop"):
            break
        found, carry = _follow(params["body_jaxpr"], operands[first:second] + carry, _CONTROL)
        calls += found
        _require_few(len(calls), turn + 1)
    return calls, carry


def _scan(params: Mapping[str, Any], operands: list[Any]) -> _Followed:
    body, length = params["jaxpr"], params["length"]
    fixed, carried = jax_internals.scan_counts(params, len(operands))
    constants, carry = operands[:fixed], operands[fixed : fixed + carried]
    with suppress(UnknownLaunchesError):
        calls = _follow(body, constants, _CONTROL)[0]
        is_settled = all(x is not None for _, scalars in calls for x in scalars)
        if is_settled or all(x is None for x in operands[fixed:]):  # so every turn is alike
            _require_few(len(calls) * length)
            return calls * length, []
    _require_few(0, length)
    calls = []
    for turn in range(length)[:: -1 if params["reverse"] else 1]:
        slices = [None if x is None else x[turn] for x in operands[fixed + carried :]]
        found, results = _follow(body, constants + carry + slices, _CONTROL)
        calls += found
        carry = results[:carried]
        _require_few(len(calls))
    return calls, carry


_CONTROL = {"cond": _cond, "while": _while, "scan": _scan}


def _settled(condition: Any, name: str) -> int:
    if condition is None:
        raise UnknownLaunchesError(
            f"a `{name}` around a pallas_call depends on data, so its launches cannot be counted. "
            "Steer it by an integer argument, or give the function inside it."
        )
    return int(np.max(condition))  # under vmap, a loop goes on while any of its copies does


def _require_few(launches: int, turns: int = 0) -> None:
    if launches > MAX_LAUNCHES or turns > MAX_TURNS:
        raise AscendError(
            f"the limits are {MAX_LAUNCHES:,} launches, and {MAX_TURNS:,} turns of a loop whose "
            "turns may differ. Shorten the function's loops."
        )


def _is_control(equation: Any) -> bool:
    return equation.primitive.name in _CONTROL and not equation.params.get("branches_platforms")


def _inside(equation: Any) -> list[Any]:
    """The jaxprs that it may run on the host."""
    if equation.primitive is jax_internals.pallas_call_p:
        return []
    inner = list(jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        return [next(x for x, p in zip(inner, platforms, strict=True) if not p or "cpu" in p)]
    return inner


def _equations(closed: Any) -> Iterator[Any]:
    for equation in jax_internals.open_jaxpr(closed)[0].eqns:
        yield equation
        for nested in _inside(equation):
            yield from _equations(nested)


def _has_call(equation: Any) -> bool:
    inner = (x for nested in _inside(equation) for x in _equations(nested))
    return any(x.primitive is jax_internals.pallas_call_p for x in inner)


def _value_of(literal: Any) -> Any:
    return jnp.asarray(literal.val, literal.aval.dtype)


def _note(arrays: Sequence[Any], params: Mapping[str, Any]) -> None:
    if (calls := _RECORDING.get()) is not None and (chip := current_chip()):
        program = compile_call([jax.typeof(x) for x in arrays], params, chip)
        calls.append(Call(program, tuple(np.array(jnp.asarray(x)) for x in arrays)))


jax_internals.watch_eager_pallas_calls(_note)
