"""`ascend.jit`: a function that is compiled whole, and run as an Executable."""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ascend_xla_backend.calls import is_finding_calls
from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.whole.compiler import (
    Progress,
    RankFunction,
    compile_function,
    flatten,
)
from ascend_xla_backend.graph.whole.kernels import current_settings
from ascend_xla_backend.hook import emulate
from ascend_xla_backend.jax_internals import expand_high_level_primitives, is_tracing
from ascend_xla_backend.jax_types import Function, PyTree, Shaped
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.runtime.arrays import DeviceArray, Placement, placement_of
from ascend_xla_backend.runtime.protocol import Loaded, Runtime
from ascend_xla_backend.runtime.selection import check_device, find_runtime, find_target

_IS_COMPILING: ContextVar[bool] = ContextVar("ascend_is_compiling", default=False)


def jit(
    function: Function,
    *,
    target: ChipLike | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    keep_on_device: bool = False,
    progress: Progress | None = None,
    device: str | None = None,
) -> "Jitted":
    """Compiles a JAX function as `jax.jit` does, but so that Programs do all of its work.

    Args:
        target: As `emulate`'s chip. By default that of the context round each call, or the
            card's own.
        static_argnums, static_argnames, donate_argnums, donate_argnames: As for `jax.jit`.
        keep_on_device: Return `DeviceArray`s, which a later call takes without a copy.
        progress: Called during a compilation as `progress(activity, finished, total)`.
        device: As for `on_device`: "npu" runs it on an Ascend card.
    """
    if not callable(function):
        raise AscendError(f"ascend.jit takes a function, not {type(function).__name__}.")
    check_device(device)
    static = _named(function, static_argnums, static_argnames)
    donated = _named(function, donate_argnums, donate_argnames)
    return Jitted(function, target, static, donated, keep_on_device, progress, device)


def device_put(tree: PyTree, device: str | None = None) -> PyTree:
    """Puts arrays where Executables run, divided among the ranks as they are now among devices.

    `device` is as for `on_device`.
    """
    runtime = find_runtime(device)

    def put(x: ArrayLike) -> DeviceArray:
        own = x.copy() if isinstance(x, np.ndarray) else x
        return DeviceArray.put(own, placement_of(x)).held_by(runtime)

    return jax.tree.map(put, tree)


def _named(
    function: Function, numbers: int | Sequence[int], names: str | Sequence[str]
) -> set[int | str]:
    """Returns both the position and the keyword of each of some parameters, where it has both."""
    given: set[int | str] = {numbers} if isinstance(numbers, int) else {*numbers}
    given |= {names} if isinstance(names, str) else {*names}
    if not given:
        return given
    parameters = list(inspect.signature(function).parameters.values())
    positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    known: set[int | str] = {x.name for x in parameters}
    found = set(given)
    for number, name in enumerate(positional):
        spellings: set[int | str] = {number, name}
        known |= {number, number - len(positional)}
        found |= spellings if spellings & given else set()
    is_open = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters)
    if not is_open and (unknown := given - known):
        raise AscendError(
            f"The function has no parameter {unknown.pop()!r} to make static or donate."
        )
    return found


def _from_the_start(names: set[int | str], positional: int) -> set[int | str]:
    """Resolves negative positions, for a call with so many positional arguments."""
    return {x + positional if isinstance(x, int) and x < 0 else x for x in names}


class _Type(NamedTuple):
    """An argument's type. Each call hashes one for every weight, and a tuple is quick to hash."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: NamedSharding | None = None
    weak_type: bool = False

    def for_jax(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(**self._asdict())


@dataclass(frozen=True)
class Signature:
    """All that a call's trace depends on. An argument is named by its position or its keyword."""

    chip: Chip
    static: tuple[tuple[int | str, Hashable, type], ...]  # with its type, since 1 == 1.0 == True
    traced: tuple[int | str, ...]
    tree: PyTreeDef  # of a list of the traced arguments
    types: tuple[_Type, ...]
    settings: Hashable = field(default_factory=current_settings)

    @property
    def positional(self) -> int:
        """How many arguments are given by position."""
        names = (*self.traced, *(name for name, _, _ in self.static))
        return sum(isinstance(name, int) for name in names)

    def call(self, function: Function, *leaves: Array) -> PyTree:
        given = dict(zip(self.traced, jax.tree.unflatten(self.tree, leaves), strict=True))
        given |= {name: value for name, value, _ in self.static}
        positions = sorted(name for name in given if isinstance(name, int))
        keywords = {name: value for name, value in given.items() if isinstance(name, str)}
        return function(*(given[n] for n in positions), **keywords)

    def trace(self, function: Function) -> tuple[ClosedJaxpr, PyTree]:
        """Returns the function's jaxpr, and the types of its results."""
        token = _IS_COMPILING.set(True)
        try:
            # The metadata keeps JAX from reusing, outside, a trace in which a call was inlined.
            with emulate(self.chip), set_xla_metadata(ascend_whole="yes"), jax.disable_jit(False):
                trace = jax.make_jaxpr(partial(self.call, function), return_shape=True)
                closed, results = trace(*(x.for_jax() for x in self.types))
                return expand_high_level_primitives(closed), results
        finally:
            _IS_COMPILING.reset(token)


@dataclass(frozen=True)
class _Compiled:
    """An Executable, with what it takes to call it on whole arrays."""

    executable: Executable
    arguments: tuple[Placement, ...]
    results: tuple[Placement, ...]
    result_types: PyTree
    # The latest of each kind of runtime, with what it made of the Executable.
    _loaded: dict[type, tuple[Runtime, Loaded]] = field(default_factory=dict)

    def load(self, runtime: Runtime) -> Loaded:
        kind = type(runtime)
        if kind not in self._loaded or self._loaded[kind][0] != runtime:
            ranks = next(iter(self.arguments + self.results), Placement()).local_ranks
            self._loaded[kind] = runtime, runtime.load(self.executable, ranks)
        return self._loaded[kind][1]

    def run(self, loaded: Loaded, leaves: Sequence[ArrayLike]) -> list[DeviceArray]:
        arrays = list(map(DeviceArray.put, leaves, self.arguments))
        memories = [x.memory for x in arrays]
        pairs = zip(arrays, self.executable.arguments, strict=True)
        donated = [array for array, buffer in pairs if buffer.role == "donated"]
        uses = Counter(map(id, arrays))
        if any(uses[id(array)] > 1 for array in donated):
            raise AscendError("A donated array is passed twice.", fix="Pass a copy for the other.")
        for array in donated:
            array.donate()
        types = jax.tree.leaves(self.result_types)
        return list(map(DeviceArray, types, self.results, loaded.run(memories)))


class Jitted:
    """A function that `jit` compiles, once for each set of argument types."""

    def __init__(
        self,
        function: Function,
        target: ChipLike | None,
        static: set[int | str],
        donated: set[int | str],
        keep_on_device: bool,
        progress: Progress | None,
        device: str | None = None,
    ) -> None:
        update_wrapper(self, getattr(function, "func", function), updated=())
        self._function = function
        self._target = target
        self._static = static
        self._donated = donated
        self._keep_on_device = keep_on_device
        self._progress = progress
        self._device = device
        self._compiled: dict[Signature, _Compiled] = {}

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        if _IS_COMPILING.get():
            return self._function(*arguments, **keywords)
        if is_finding_calls():
            raise AscendError(
                "An ascend.jit function makes no pallas_call that can be traced or recorded.",
                fix="Its own `compile` gives an Executable, with the `programs`.",
            )
        signature, leaves = self._signature(arguments, keywords)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
            raise AscendError("A call needs arrays.", fix="Give a ShapeDtypeStruct to `compile`.")
        compiled = self._compile(signature)
        loaded = compiled.load(find_runtime(self._device))
        tree = jax.tree.structure(compiled.result_types)
        if is_tracing():  # XLA calls back, as it would to any other device

            def call_back(*arrays: Array) -> PyTree:
                return jax.tree.unflatten(tree, map(np.asarray, compiled.run(loaded, arrays)))

            types = jax.tree.map(lambda x: _type_of(x).for_jax(), compiled.result_types)
            return jax.pure_callback(call_back, types, *leaves, vmap_method="sequential")
        results = compiled.run(loaded, leaves)
        for leaf, buffer in zip(leaves, compiled.executable.arguments, strict=True):
            if buffer.role == "donated" and isinstance(leaf, Array):
                leaf.delete()
        return jax.tree.unflatten(
            tree, (x if self._keep_on_device else x.to_jax() for x in results)
        )

    def compile(self, *arguments: PyTree, **keywords: PyTree) -> Executable:
        """Returns the Executable for these arguments, which may be `jax.ShapeDtypeStruct`s.

        If the function is a shard_map, it is that of one rank.
        """
        signature, _ = self._signature(arguments, keywords)
        return self._compile(signature).executable

    def load(self, *arguments: PyTree, **keywords: PyTree) -> None:
        """Does all that a first call would before it runs. For a card, that builds a library."""
        signature, _ = self._signature(arguments, keywords)
        self._compile(signature).load(find_runtime(self._device))

    def rank_function(self, *arguments: PyTree, **keywords: PyTree) -> tuple[RankFunction, Chip]:
        """Returns what `compile` would compile, and for which chip."""
        signature, _ = self._signature(arguments, keywords)
        closed, _ = signature.trace(self._function)
        return flatten(closed), signature.chip

    def _signature(
        self, arguments: Sequence[PyTree], keywords: dict[str, PyTree]
    ) -> tuple[Signature, list[ArrayLike]]:
        given: dict[int | str, PyTree] = dict([*enumerate(arguments), *keywords.items()])
        fixed = _from_the_start(self._static, len(arguments))
        static = tuple((name, x, type(x)) for name, x in given.items() if name in fixed)
        if unhashable := [name for name, x, _ in static if not isinstance(x, Hashable)]:
            raise AscendError(f"The static argument {unhashable[0]!r} cannot be hashed.")
        traced = tuple(name for name in given if name not in fixed)
        leaves, tree = jax.tree.flatten([given[name] for name in traced])
        types = tuple(map(_type_of, leaves))
        chip = find_target(find_runtime(self._device), self._target)
        return Signature(chip, static, traced, tree, types), leaves

    def _compile(self, signature: Signature) -> _Compiled:
        if signature not in self._compiled:
            closed, result_types = signature.trace(self._function)
            function = flatten(closed)
            sizes = (x.num_leaves for x in signature.tree.children())
            owners = [
                name for name, n in zip(signature.traced, sizes, strict=True) for _ in range(n)
            ]
            given_up = _from_the_start(self._donated, signature.positional)
            donated = {number for number, name in enumerate(owners) if name in given_up}
            name = re.sub(r"\W+|^(?=\d)", "_", getattr(self, "__name__", ""), flags=re.ASCII)
            name = name.strip("_") if name.strip("_").isidentifier() else "function"
            with jax.disable_jit(False):
                executable = compile_function(
                    function, name, signature.chip, donated, self._progress
                )
            placements = function.arguments, function.results
            self._compiled[signature] = _Compiled(executable, *placements, result_types)
        return self._compiled[signature]


def _type_of(x: Shaped | complex) -> _Type:
    """Returns an argument's type as JAX would trace it, which shows only explicit sharding."""
    if isinstance(x, DeviceArray):
        return _Type(x.shape, x.dtype, x.placement.explicit_sharding)
    if isinstance(x, Array | jax.ShapeDtypeStruct) and not isinstance(x, jax.core.Tracer):
        is_weak = getattr(x, "weak_type", False)  # a random key has no such attribute
        return _Type(x.shape, x.dtype, placement_of(x).explicit_sharding, is_weak)
    if not isinstance(x, Array | np.ndarray | np.generic | int | float | complex):
        raise AscendError(
            f"An argument of type {type(x).__name__} is not an array.",
            fix="Name it in static_argnums or static_argnames.",
        )
    aval = jax.typeof(x)
    return _Type(aval.shape, aval.dtype, weak_type=aval.weak_type)
