"""`ascend.tile`: a function of whole tensors, run by generated kernels."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ascend_xla_backend.chip import Chip, ChipLike
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.describe import describe_plan
from ascend_xla_backend.graph.plan import PlainSchedule, Plan, make_plan
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.target import target_chip
from ascend_xla_backend.tuning.space import Keywords, Schedule, plain_value


def tile(
    function: Function, *, target: ChipLike | None = None, wide: Collection[str] = ()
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


@dataclass(frozen=True)
class _Static:
    """A call's arguments apart from its arrays, as a key for jit."""

    tree: PyTreeDef
    # None stands for an array. A value is kept with its type, since 1 == 1.0 == True.
    leaves: tuple[tuple[Hashable, type] | None, ...]

    def call(self, function: Function, *arrays: Array) -> PyTree:
        """Calls a function with these arguments, and `arrays` put back among them."""
        remaining = iter(arrays)
        leaves = [leaf[0] if leaf else next(remaining) for leaf in self.leaves]
        arguments, named = jax.tree.unflatten(self.tree, leaves)
        return function(*arguments, **named)


def _separate(arguments: Sequence[PyTree], named: Keywords) -> tuple[list[Array], _Static]:
    leaves, tree = jax.tree.flatten((arguments, named))
    kinds = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
    arrays: list[PyTree] = [x for x in leaves if isinstance(x, kinds)]
    static = tuple(None if isinstance(x, kinds) else (x, type(x)) for x in leaves)
    return arrays, _Static(tree, static)


class Tiled:
    """A function that `tile` has compiled.

    Call it as the function. It takes one more keyword, `schedule`, whose values `space` offers.
    """

    def __init__(self, function: Function, target: ChipLike | None, wide: Collection[str]) -> None:
        update_wrapper(self, getattr(function, "func", function), updated=())
        del vars(self)["__wrapped__"]  # or its signature would be the function's, with no schedule
        self._function = function
        self._target = target
        self._wide = frozenset(wide)
        self._compiled = jax.jit(self._run, static_argnums=(1, 2, 3))

    def __call__(
        self, *arguments: PyTree, schedule: PlainSchedule | None = None, **named: PyTree
    ) -> PyTree:
        arrays, static = _separate(arguments, named)
        hashable = plain_value("schedule", schedule)
        return self._compiled(arrays, static, target_chip(self._target), hashable)

    def space(self, *arguments: PyTree, **named: PyTree) -> list[Schedule]:
        """Lists schedules for `ascend.tune`, the default first. Arguments may be only types."""
        choices = [kernel.choices for kernel in self._plan_for(arguments, named).kernels]
        ranks = range(max(map(len, choices), default=1))
        return [{"schedule": tuple(x[rank % len(x)] for x in choices)} for rank in ranks]

    def explain(
        self, *arguments: PyTree, schedule: PlainSchedule | None = None, **named: PyTree
    ) -> str:
        """Describes what each kernel fuses, and how its axes are tiled."""
        plan = self._plan_for(arguments, named)
        return describe_plan(plan, schedule or plan.default)

    def _plan_for(self, arguments: Sequence[PyTree], named: Keywords) -> Plan:
        plan, _ = self._plan(*_separate(arguments, named), target_chip(self._target))
        return plan

    def _plan(self, arrays: list[Array], static: _Static, chip: Chip) -> tuple[Plan, PyTreeDef]:
        """Returns the plan, and the structure of the function's results."""
        trace = jax.make_jaxpr(partial(static.call, self._function), return_shape=True)
        name = getattr(self, "__name__", "kernel")
        with jax.disable_jit(False):  # which would unroll the scans, as under `record`
            closed, shapes = trace(*arrays)
            return make_plan(closed, chip, name, self._wide), jax.tree.structure(shapes)

    def _run(
        self, arrays: list[Array], static: _Static, chip: Chip, schedule: PlainSchedule | None
    ) -> PyTree:
        plan, tree = self._plan(arrays, static, chip)
        return jax.tree.unflatten(tree, plan.run(arrays, schedule))
