"""Finds the pallas_calls in a function: by tracing it, or by running it.

Tracing is a partial evaluation. Whatever does not depend on the function's arguments is computed,
so a call's prefetched scalars can become compile-time constants, and loops can be counted.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import ArrayLike

from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.hook import chip_of, emulate, refuse_mesh_kernel
from ascend_xla_backend.jax_internals import (
    expand_high_level_primitives,
    pallas_call_p,
    type_of,
    watch_eager_pallas_calls,
)
from ascend_xla_backend.jax_types import Function, JaxprLike, Params, PyTree, Shaped
from ascend_xla_backend.jaxprs import equations, evaluate, inputs_of, nested_jaxprs, split_scan
from ascend_xla_backend.kernel.compiler import compile_call
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.storage import to_stored
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors
from ascend_xla_backend.target import current_chip

MAX_LAUNCHES = 1_000_000
MAX_ITERATIONS = 10_000  # of a loop whose iterations differ, so that each has to be followed

_T = TypeVar("_T")
_Known = Array | None  # None stands for a value that depends on the function's arguments


class UnknownLaunchesError(AscendError):
    """Only a run can tell which kernels a function launches, or how often."""


@dataclass(frozen=True)
class Call:
    """One launch of a Program, with the arrays that it was given."""

    program: Program
    operands: tuple[np.ndarray, ...]


class TracedCall(NamedTuple):
    """A pallas_call that is ready to compile, as in `compile_call(*call)`."""

    operands: list[Shaped]  # each a type or, if it is a compile-time constant, an array
    params: Params
    chip: Chip


class _Site(NamedTuple):
    """A pallas_call's equation, and what is known of its prefetched scalars."""

    equation: JaxprEqn
    scalars: list[_Known]


_IS_TRACING: ContextVar[bool] = ContextVar("tracing_calls", default=False)
_RECORDING: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def compile(
    function: Function, *arguments: PyTree, target: ChipLike | None = None, **keywords: PyTree
) -> list[Program]:
    """Returns the Program of each `pl.pallas_call` in `function(*arguments, **keywords)`, in order.

    Nothing runs, so an argument may be a `jax.ShapeDtypeStruct`. `target` is as `emulate`'s chip.
    Prefetched scalars that do not depend on the arguments are kept in the Program, so `check` and
    `profile` need not be given them.
    """
    return [compile_call(*call) for call in trace_calls(function, arguments, keywords, target)]


def record(
    function: Function, *arguments: PyTree, target: ChipLike | None = None, **keywords: PyTree
) -> list[Call]:
    """Runs a function on the emulator, without jit, and returns each launch that it made.

    A launch's operands are what `check` wants as scalars, and `export` as inputs.
    """
    calls: list[Call] = []
    with recording(calls, target):
        jax.block_until_ready(function(*arguments, **keywords))
    return calls


@contextmanager
def recording(calls: list[Call], target: ChipLike | None) -> Iterator[None]:
    """Appends each launch to `calls` before it runs, so one that faults is there too."""
    watch_eager_pallas_calls(_record_launch)
    token = _RECORDING.set(calls)
    try:
        with emulate(target), jax.disable_jit(), faults_as_errors():
            yield
    finally:
        _RECORDING.reset(token)


def is_finding_calls() -> bool:
    """Whether `compile` or `record` is looking for the caller's pallas_calls."""
    return _IS_TRACING.get() or _RECORDING.get() is not None


def _record_launch(arrays: Sequence[Array], params: Params) -> None:
    calls = _RECORDING.get()
    chip = current_chip()
    if calls is not None and chip:
        program = compile_call([jax.typeof(x) for x in arrays], params, chip)
        calls.append(Call(program, tuple(np.array(to_stored(jnp.asarray(x))) for x in arrays)))


def trace_calls(
    function: Function,
    arguments: Sequence[PyTree],
    keywords: Mapping[str, PyTree],
    target: ChipLike | None,
) -> list[TracedCall]:
    """Returns each pallas_call of a function once, however often it is launched."""
    return _each_call(_trace(function, arguments, keywords, target))


def trace_launches(
    function: Function,
    arguments: Sequence[PyTree],
    keywords: Mapping[str, PyTree],
    target: ChipLike | None,
) -> list[TracedCall]:
    """Returns a call for each launch, following loops and branches.

    Launches that are alike are the same object, which `tally` counts.
    """
    jaxpr = _trace(function, arguments, keywords, target)
    if not any(_is_control_flow(x) and _has_call(x) for x, _ in equations(jaxpr, _host_jaxprs)):
        return _each_call(jaxpr)  # which is faster, as it compiles all the scalars' code at once
    finder = _CallFinder(follows_control_flow=True)
    finder.follow(jaxpr)
    alike: dict[Hashable, TracedCall] = {}
    by_site = {}
    for site, _ in tally(finder.sites):
        values = tuple(None if x is None else np.asarray(x).tobytes() for x in site.scalars)
        by_site[id(site)] = alike.setdefault((id(site.equation), values), _traced_call(site))
    return [by_site[id(site)] for site in finder.sites]


def tally(launches: Sequence[_T]) -> list[tuple[_T, int]]:
    """Returns each distinct object once, in order, with how often it occurs."""
    counts = Counter(map(id, launches))
    distinct = {id(launch): launch for launch in launches}
    return [(launch, counts[key]) for key, launch in distinct.items()]


def _trace(
    function: Function,
    arguments: Sequence[PyTree],
    keywords: Mapping[str, PyTree],
    target: ChipLike | None,
) -> ClosedJaxpr:
    token = _IS_TRACING.set(True)
    try:
        with emulate(target):
            jaxpr = jax.make_jaxpr(lambda *given: function(*given, **keywords))(*arguments)
            jaxpr = expand_high_level_primitives(jaxpr)
    finally:
        _IS_TRACING.reset(token)
    for equation, _ in equations(jaxpr, _host_jaxprs):
        if equation.primitive.name in ("mpmd_map", "core_map"):
            refuse_mesh_kernel(equation.params)
    return jaxpr


def _each_call(jaxpr: ClosedJaxpr) -> list[TracedCall]:
    finder = _CallFinder(follows_control_flow=False)

    def scalars() -> list[list[_Known]]:
        finder.follow(jaxpr)
        return [site.scalars for site in finder.sites]

    # It runs once, and XLA folds a large scatter far more slowly than it runs one.
    unfolded = {"xla_disable_hlo_passes": "constant_folding"}
    values = jax.jit(scalars, compiler_options=unfolded)()
    sites = zip(finder.sites, values, strict=True)
    return [_traced_call(_Site(site.equation, known)) for site, known in sites]


def _traced_call(site: _Site) -> TracedCall:
    pairs = zip_longest(site.equation.invars, site.scalars)
    operands: list[Shaped] = [
        type_of(atom) if value is None else np.asarray(value) for atom, value in pairs
    ]
    return TracedCall(operands, site.equation.params, chip_of(site.equation))


class _CallFinder:
    """Collects a jaxpr's pallas_calls in `sites`, evaluating whatever needs no unknown value.

    Unless it `follows_control_flow`, each call in a loop or a branch is collected once.
    """

    def __init__(self, follows_control_flow: bool) -> None:
        self._follows_control_flow = follows_control_flow
        self.sites: list[_Site] = []

    def follow(self, closed: JaxprLike, arguments: Sequence[_Known] = ()) -> list[_Known]:
        """Returns the jaxpr's results. Inputs beyond the given `arguments` are unknown."""
        inputs = _padded(arguments, len(inputs_of(closed)))
        return evaluate(closed, inputs, self._apply, _constant)

    def _apply(self, equation: JaxprEqn, operands: list[_Known]) -> list[_Known]:
        primitive = equation.primitive
        params = equation.params
        results: list[_Known] = []
        if primitive is pallas_call_p:
            mapping = params["grid_mapping"]
            scalars = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
            self.sites.append(_Site(equation, operands[:scalars]))
        elif primitive.name == "jit":
            results = self.follow(params["jaxpr"], operands)
        elif not _has_call(equation):
            if not equation.effects and all(x is not None for x in operands):
                result = primitive.bind(*operands, **params)
                results = result if primitive.multiple_results else [result]
        elif self._follows_control_flow and _is_control_flow(equation):
            rules = {"cond": self._cond, "while": self._while, "scan": self._scan}
            results = rules[primitive.name](params, operands)
        else:
            for nested in _host_jaxprs(equation):
                self.follow(nested)
        _require_few(launches=len(self.sites))
        return _padded(results, len(equation.outvars))

    def _cond(self, params: Params, operands: list[_Known]) -> list[_Known]:
        branch = params["branches"][_decide(operands[0], "cond")]
        return self.follow(branch, operands[1:])

    def _while(self, params: Params, operands: list[_Known]) -> list[_Known]:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        carries = operands[carry_start:]
        for iterations in count(1):
            [goes_on] = self.follow(params["cond_jaxpr"], operands[:body_start] + carries)
            if not _decide(goes_on, "while_loop"):
                break
            carries = self.follow(params["body_jaxpr"], operands[body_start:carry_start] + carries)
            _require_few(iterations=iterations)
        return carries

    def _scan(self, params: Params, operands: list[_Known]) -> list[_Known]:
        body = params["jaxpr"]
        length = params["length"]
        constants, carries, sequences = split_scan(params, operands)

        # If every iteration is alike, one stands for all.
        with suppress(UnknownLaunchesError):
            once = _CallFinder(follows_control_flow=True)
            once.follow(body, constants)
            are_invariant = all(x is not None for site in once.sites for x in site.scalars)
            if are_invariant or all(x is None for x in carries + sequences):
                _require_few(launches=len(once.sites) * length)
                self.sites += once.sites * length
                return []

        _require_few(iterations=length)
        for index in reversed(range(length)) if params["reverse"] else range(length):
            slices = [None if x is None else x[index] for x in sequences]
            carries = self.follow(body, constants + carries + slices)[: len(carries)]
        return carries


def _constant(value: ArrayLike, aval: Shaped) -> _Known:
    return value if isinstance(value, Array | jax.Ref) else jnp.asarray(value, aval.dtype)


def _padded(values: Sequence[_Known], length: int) -> list[_Known]:
    return [*values, *[None] * (length - len(values))]


def _decide(condition: _Known, name: str) -> int:
    """Returns a branch's index or a loop's condition, which must be a compile-time constant."""
    if condition is None:
        raise UnknownLaunchesError(
            f"a `{name}` around a pallas_call depends on data, so its launches cannot be counted.",
            fix="Control it by an integer argument, or give the function inside it.",
        )
    return int(np.max(condition))  # under vmap, a loop goes on while any of its copies does


def _require_few(*, launches: int = 0, iterations: int = 0) -> None:
    if launches > MAX_LAUNCHES or iterations > MAX_ITERATIONS:
        raise AscendError(
            f"the limits are {MAX_LAUNCHES:,} launches, and {MAX_ITERATIONS:,} turns of a loop "
            "whose iterations may differ.",
            fix="Shorten the function's loops.",
        )


def _is_control_flow(equation: JaxprEqn) -> bool:
    is_by_platform = equation.params.get("branches_platforms")
    return equation.primitive.name in ("cond", "while", "scan") and not is_by_platform


def _host_jaxprs(equation: JaxprEqn) -> list[JaxprLike]:
    """Returns the jaxprs that an equation may run on the host. A kernel's body is not one."""
    if equation.primitive is pallas_call_p:
        return []
    nested = nested_jaxprs(equation)
    if platforms := equation.params.get("branches_platforms"):
        branches = zip(nested, platforms, strict=True)
        return [next(branch for branch, names in branches if not names or "cpu" in names)]
    return nested


def _has_call(equation: JaxprEqn) -> bool:
    return any(
        inner.primitive is pallas_call_p
        for nested in _host_jaxprs(equation)
        for inner, _ in equations(nested, _host_jaxprs)
    )
