"""Computes, during one iteration of a loop nest, the scalars of a later one.

That is possible for a scalar that depends only on the loops' indices and on read-only arrays. The
code has no branch, since a core drains its pipes at one. A window that the later iteration would
not reach gets no valid rows instead, and so is never read.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from ascend_xla_backend.kernel.ir.builder import ScalarBuilder
from ascend_xla_backend.kernel.ir.machine import MachineOp
from ascend_xla_backend.program.control import Body, For, If, Let, regions, variables_read, walk
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import variable_set
from ascend_xla_backend.program.scalars import (
    Index,
    Scalar,
    as_index,
    name_of,
    names_in,
    substitute_scalar,
)


class Guard(NamedTuple):
    """A branch that encloses a statement, which runs if the condition's truth is `holds`."""

    condition: Index
    holds: bool


class _Definition(NamedTuple):
    let: Let
    guards: tuple[Guard, ...]


class Unpredictable(Exception):
    """A scalar depends on data, or on what earlier iterations did."""


class LoopNest:
    """Some loops, the outermost first. The inner ones have the same bounds every time."""

    def __init__(self, loops: Sequence[For[MachineOp]]) -> None:
        """Takes as many of the innermost of `loops` as it can."""
        first = len(loops) - 1
        while first and _has_fixed_bounds(loops[first:], loops[first - 1]):
            first -= 1
        self.loops = loops[first:]
        self.assignments = _assignments(self.loops[0])
        self.definitions: dict[str, _Definition] = {}
        self._define(self.loops[0].body, ())

    def _define(self, body: Body[MachineOp], guards: tuple[Guard, ...]) -> None:
        for statement in body:
            if isinstance(statement, Let) and self._is_pure(statement):
                self.definitions[name_of(statement.target)] = _Definition(statement, guards)
            elif isinstance(statement, If):
                for region, holds in zip(regions(statement), (True, False), strict=True):
                    self._define(region, (*guards, Guard(statement.condition, holds)))
            elif isinstance(statement, For):
                self._define(statement.body, guards)

    def _is_pure(self, let: Let) -> bool:
        windows = (x for x in let.operands if isinstance(x, Window))
        is_set_once = self.assignments[name_of(let.target)] == 1
        return is_set_once and all(x.tensor.read_only for x in windows)

    def moves(self, window: Window) -> bool:
        """Whether a window's place depends on the innermost loop's index."""
        pending = names_in(window.offset)
        seen = set(pending)
        while pending:
            if definition := self.definitions.get(pending.pop()):
                read = set(variables_read(definition.let)) - seen
                pending += read
                seen |= read
        return name_of(self.loops[-1].index) in seen

    def following(self, builder: ScalarBuilder[MachineOp], guards: Sequence[Guard]) -> "Iteration":
        """Returns the iteration in which code under `guards` is expected to run next.

        That is the innermost loop's next, if the code runs there, and else its first under the
        outer loops' next.
        """
        outermost, *inner = self.loops
        indices: dict[str, Scalar] = {name_of(x.index): x.index for x in self.loops}
        carry: Index = 1
        for loop in reversed(inner):
            name = name_of(loop.index)
            stepped = loop.index + carry * loop.step
            stays = builder.index("lt", stepped, loop.stop)
            if loop is inner[-1]:
                stays = Iteration(self, builder, indices | {name: stepped}, stays).reaches(guards)
            indices[name] = builder.index("select", stays, stepped, loop.start)
            carry = 1 - stays
        stepped = outermost.index + carry * outermost.step
        indices[name_of(outermost.index)] = stepped
        return Iteration(self, builder, indices, builder.index("lt", stepped, outermost.stop))


@dataclass(frozen=True)
class Iteration:
    """One iteration of a nest, whose scalars `builder` computes as they are asked for.

    Attributes:
        values: Of the variables so far, which at first are the loops' indices.
        exists: 1 if the loops get that far, and else 0.
    """

    nest: LoopNest
    builder: ScalarBuilder[MachineOp]
    values: dict[str, Scalar]
    exists: Index

    def reaches(self, guards: Sequence[Guard]) -> Index:
        """Returns 1 if it runs the code under `guards`, and else 0."""

        def both(earlier: Index, guard: Guard) -> Index:
            condition = as_index(self._scalar(guard.condition))
            outcomes = (earlier, 0) if guard.holds else (0, earlier)
            return self.builder.index("select", condition, *outcomes)

        return reduce(both, guards, self.exists)

    def window(self, window: Window, guards: Sequence[Guard]) -> Window:
        """Returns a window as this iteration has it, or an empty one if it is not reached."""
        parts = window.offset, *window.valid_extent, *window.margins
        self._compute(name for part in parts for name in names_in(part))
        later = window.substituted(self.values)
        rows, _ = later.valid_extent
        return replace(later, valid_rows=self.builder.product(self.reaches(guards), rows))

    def _scalar(self, scalar: Scalar) -> Scalar:
        self._compute(names_in(scalar))
        return substitute_scalar(scalar, self.values)

    def _compute(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.values or name not in self.nest.assignments:
                continue
            if name not in self.nest.definitions:
                raise Unpredictable
            let, guards = self.nest.definitions[name]
            operands = (
                self.window(x, guards) if isinstance(x, Window) else self._scalar(x)
                for x in let.operands
            )
            self.values[name] = self.builder.let(let.name, *operands)


def _assignments(loop: For[MachineOp]) -> Counter[str]:
    """Counts the statements that set each variable, in a loop."""
    return Counter(name for x in walk((loop,)) for name in names_in(variable_set(x)))


def _has_fixed_bounds(loops: Sequence[For[MachineOp]], outer: For[MachineOp]) -> bool:
    bounds = (name for loop in loops for x in (loop.start, loop.stop) for name in names_in(x))
    return _assignments(outer).keys().isdisjoint(bounds)
