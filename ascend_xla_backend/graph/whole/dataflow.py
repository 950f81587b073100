"""A function as a flat list of operations on values, each of which is assigned once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from jax.extend.core import JaxprEqn

from ascend_xla_backend.errors import Source
from ascend_xla_backend.jax_internals import Traceback
from ascend_xla_backend.program.steps import CollectiveKind, Reduction


@dataclass(eq=False, slots=True)
class Value:
    """One rank's array: an argument, a constant, or a result of an operation."""

    shape: tuple[int, ...]
    dtype: np.dtype
    constant: np.ndarray | None = None  # in the type and shape in which it is stored

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operation was traced: its named scopes, joined by slashes, and its line."""

    scope: str = ""
    source: Source | None = None
    traceback: Traceback | None = field(default=None, compare=False)


@dataclass(eq=False, slots=True)
class Op:
    """An operation. Two that have the same `key` and operands have the same results."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    origin: Origin
    key: str

    @property
    def updated(self) -> tuple[Value, ...]:
        """The operands that it overwrites, unless a later reader forces a copy."""
        return ()

    @property
    def bodies(self) -> tuple["Dataflow", ...]:
        return ()


@dataclass(eq=False, slots=True)
class Plain(Op):
    """An ordinary primitive, for which the tiler must generate code."""

    equation: JaxprEqn

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def updated(self) -> tuple[Value, ...]:
        is_update = self.name.startswith("scatter") or self.name == "dynamic_update_slice"
        return self.operands[:1] if is_update else ()


@dataclass(eq=False, slots=True)
class View(Plain):
    """A primitive whose result is its operand's bytes, in another shape or type."""


@dataclass(eq=False, slots=True)
class Reinterpret(Op):
    """A view whose operand must be stored: a barrier to fusion, or a bitcast to another width."""


@dataclass(eq=False, slots=True)
class Kernel(Op):
    """A pallas_call."""

    equation: JaxprEqn

    @property
    def updated(self) -> tuple[Value, ...]:
        params = self.equation.params
        extents = params["grid_mapping"].num_dynamic_grid_bounds
        return tuple(self.operands[extents + n] for n, _ in params["input_output_aliases"])


@dataclass(eq=False, slots=True)
class Exchange(Op):
    """A collective on a flat array, as an Executable has them."""

    kind: CollectiveKind
    groups: tuple[tuple[int, ...], ...]
    reduction: Reduction


@dataclass(eq=False, slots=True)
class While(Op):
    """A loop. Both bodies take all its operands, of which the last are the carries."""

    condition: "Dataflow"
    body: "Dataflow"

    @property
    def updated(self) -> tuple[Value, ...]:
        return self.operands[len(self.operands) - len(self.results) :]

    @property
    def bodies(self) -> tuple["Dataflow", ...]:
        return self.condition, self.body


@dataclass(eq=False, slots=True)
class Switch(Op):
    """A branch. The first operand chooses the case, which takes the others."""

    cases: tuple["Dataflow", ...]

    @property
    def bodies(self) -> tuple["Dataflow", ...]:
        return self.cases


@dataclass(frozen=True, eq=False)
class Dataflow:
    """A function, or the body of a loop or a branch. It may also use constants and `RANK`."""

    arguments: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]


RANK = Value((), np.dtype(np.int32))  # the number of the rank that runs the function


def all_ops(dataflow: Dataflow) -> Iterator[Op]:
    """Yields the operations at any depth."""
    for op in dataflow.ops:
        yield op
        for body in op.bodies:
            yield from all_ops(body)


def view_bases(ops: Sequence[Op]) -> dict[Value, Value]:
    """Maps the result of each view to the value whose bytes it shares."""
    bases: dict[Value, Value] = {}
    for op in ops:
        if isinstance(op, View | Reinterpret):
            bases[op.results[0]] = bases.get(op.operands[0], op.operands[0])
    return bases
