"""Evaluates the integer operands that control the addresses and branches of a step's kernels."""

from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from ascend_xla_backend.jax_internals import type_of
from ling_jax.planner.graph import Call, Origin, Value
from ling_jax.planner.tracing import Batch, Trace
from sharding import Layout


class Indices:
    """The values of a trace's indices, on the rank that has the most work.

    That rank has the last piece of a prompt, and is the first of its tp ranks.
    """

    def __init__(self, layout: Layout, traced: Trace, batch: Batch) -> None:
        self._layout = layout
        arrays = jax.tree.leaves(batch.step())
        self._known: dict[Value, Any] = dict(zip(traced.step_values, arrays, strict=True))

    def operands(self, call: Call) -> list[np.ndarray | None]:
        """Rescanned a call's int32 operands, and None for any other or any that is unknown."""
        pairs = zip(call.inputs, call.equation.invars, strict=True)
        return [
            self._as_array(value, type_of(variable))
            if type_of(variable).dtype == np.int32
            else None
            for value, variable in pairs
        ]

    def _as_array(self, value: Value, aval: ShapedArray) -> np.ndarray | None:
        found = self._find(value)
        return None if found is None else np.asarray(found, aval.dtype).reshape(aval.shape)

    def _find(self, value: Value) -> Any:
        """Rescanned the value of an index, or None if it depends on activations."""
        if value not in self._known:
            self._known[value] = self._compute(value.origin) if value.origin else value.constant
        return self._known[value]

    def _compute(self, origin: Origin) -> Any:
        if not (equation := origin.equation):
            scanned = self._find(origin.inputs[0])
            return None if scanned is None else scanned[len(scanned) // 2]
        if equation.primitive.name == "axis_index":
            axis = equation.params["axis_name"]
            axes = axis if isinstance(axis, tuple) else (axis,)
            return self._layout.size(set(axes) & set(self._layout.degree_axes("sp"))) - 1
        operands = [
            self._as_array(x, type_of(y))
            for x, y in zip(origin.inputs, equation.invars, strict=True)
        ]
        if any(x is None for x in operands):
            return None
        result = equation.primitive.bind(*operands, **equation.params)
        return result[origin.number] if equation.primitive.multiple_results else result
