"""The values of the integers that steer a step's kernels, on the rank that has the most work."""

from typing import Any

import jax
import numpy as np

from ling_jax.planner.graph import Call, Origin, Value
from ling_jax.planner.tracing import Batch, Trace
from sharding import Layout


class Indices:
    """That rank has a prompt's last piece, and is the first of its tp ranks."""

    def __init__(self, layout: Layout, traced: Trace, batch: Batch) -> None:
        self._layout = layout
        arrays = jax.tree.leaves(batch.step())
        self._known: dict[Value, Any] = dict(zip(traced.step_values, arrays, strict=True))

    def operands(self, call: Call) -> list[np.ndarray | None]:
        """None for those that are not int32, or that depend on activations."""
        pairs = zip(call.inputs, call.equation.invars, strict=True)
        return [self._as(value, x.aval) if x.aval.dtype == np.int32 else None for value, x in pairs]

    def _as(self, value: Value, aval: Any) -> np.ndarray | None:
        found = self._find(value)
        return None if found is None else np.asarray(found, aval.dtype).reshape(aval.shape)

    def _find(self, value: Value) -> Any:
        if value not in self._known:
            self._known[value] = self._compute(value.origin) if value.origin else value.constant
        return self._known[value]

    def _compute(self, origin: Origin) -> Any:
        if not (equation := origin.equation):
            turns = self._find(origin.inputs[0])
            return None if turns is None else turns[len(turns) // 2]
        if equation.primitive.name == "axis_index":
            axis = equation.params["axis_name"]
            axes = axis if isinstance(axis, tuple) else (axis,)
            return self._layout.size(set(axes) & set(self._layout.degree_axes("sp"))) - 1
        operands = [
            self._as(x, y.aval) for x, y in zip(origin.inputs, equation.invars, strict=True)
        ]
        if any(x is None for x in operands):
            return None
        result = equation.primitive.bind(*operands, **equation.params)
        return result[origin.number] if equation.primitive.multiple_results else result
