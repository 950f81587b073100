"""`ascend.tile`: a function of whole tensors, run by generated kernels."""

from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from typing import Any

import jax
import numpy as np

from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.describe import describe_plan
from ascend_xla_backend.graph.plan import PlainSchedule, Plan, make_plan
from ascend_xla_backend.target import target_chip
from ascend_xla_backend.tuning.space import Schedule, plain


def tile(
    function: Callable[..., Any], *, target: ChipLike | None = None, wide: Collection[str] = ()
) -> "Tiled":
    """Turns a `jax.numpy` function into one whose arithmetic is all in generated Pallas kernels.

    Args:
        function: Takes and returns pytrees. Arguments that are not arrays are static.
        target: As `emulate`'s chip. By default that of the `emulate` or `compile` round each call.
        wide: Operations to do in float32 with all that follows from them, by `build`'s paths.
    """
    if not callable(function):
        raise AscendError(f"ascend.tile takes a function, not {type(function).__name__}.")
    return Tiled(function, target, wide)


class Tiled:
    """Call it as the function. It takes one more keyword, `schedule`, which `space` offers."""

    def __init__(
        self, function: Callable[..., Any], target: ChipLike | None, wide: Collection[str]
    ) -> None:
        update_wrapper(self, getattr(function, "func", function), updated=())
        del self.__wrapped__  # type: ignore[attr-defined]
        self._function, self._target, self._wide = function, target, frozenset(wide)
        self._compiled = jax.jit(self._run, static_argnums=(1, 2, 3))

    def __call__(self, *arguments: Any, schedule: PlainSchedule | None = None, **named: Any) -> Any:
        arrays, rest = _separated((arguments, named))
        schedule = plain({"schedule": schedule})["schedule"]
        return self._compiled(arrays, rest, target_chip(self._target), schedule)

    def space(self, *arguments: Any, **named: Any) -> list[Schedule]:
        """Schedules for `ascend.tune`, the default first. Arguments may be ShapeDtypeStructs."""
        choices = [kernel.choices for kernel in self._plan_for(arguments, named).kernels]
        turns = range(max(map(len, choices), default=1))
        return [{"schedule": tuple(x[n % len(x)] for x in choices)} for n in turns]

    def explain(self, *arguments: Any, schedule: PlainSchedule | None = None, **named: Any) -> str:
        """What each kernel fuses, and how its axes are cut."""
        plan = self._plan_for(arguments, named)
        return describe_plan(plan, schedule or plan.default)

    def _plan_for(self, arguments: Any, named: Any) -> Plan:
        return self._plan(*_separated((arguments, named)), target_chip(self._target))[0]

    def _plan(self, arrays: list[Any], rest: Any, chip: Chip) -> tuple[Plan, Any]:
        trace = jax.make_jaxpr(partial(_rejoined, self._function, rest), return_shape=True)
        name = getattr(self, "__name__", "kernel")
        with jax.disable_jit(False):  # which would unroll the scans, as under `record`
            closed, shapes = trace(*arrays)
            return make_plan(closed, chip, name, self._wide), jax.tree.structure(shapes)

    def _run(self, arrays: list[Any], rest: Any, chip: Chip, schedule: Any) -> Any:
        plan, tree = self._plan(arrays, rest, chip)
        return jax.tree.unflatten(tree, plan.run(arrays, schedule))


def _separated(arguments: Any) -> tuple[list[Any], Any]:
    """The arrays, and all else as a key for jit. It has the types, since 1 == 1.0 == True."""
    leaves, tree = jax.tree.flatten(arguments)
    kinds = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
    fixed = tuple(None if isinstance(x, kinds) else (x, type(x)) for x in leaves)
    return [x for x in leaves if isinstance(x, kinds)], (tree, fixed)


def _rejoined(function: Callable[..., Any], rest: Any, *arrays: Any) -> Any:
    (tree, fixed), remaining = rest, iter(arrays)
    arguments, named = jax.tree.unflatten(tree, [x[0] if x else next(remaining) for x in fixed])
    return function(*arguments, **named)
