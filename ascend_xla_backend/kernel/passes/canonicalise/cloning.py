"""Copies a body under new names, folding the scalar code that the copy's position settles."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.tiles import COMPARISONS, Op
from ascend_xla_backend.kernel.ir.variables import Body, substituted
from ascend_xla_backend.program.control import Control, For, If, Let, While, walk
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    AffineExpr,
    FloatVariable,
    Index,
    name_of,
    names_in,
    substitute,
)


class Diverges(Exception):
    """Steps that were to run together do not take the same branches."""


@dataclass
class Step:
    """What one copy calls the original's variables, tiles and scratch arrays."""

    values: dict[str, Any] = field(default_factory=dict)
    tiles: dict[Op, Op] = field(default_factory=dict)
    scratch: dict[Tensor, Tensor] = field(default_factory=dict)

    def operand(self, x: Any) -> Any:
        if isinstance(x, Op):
            return self.tiles[x]
        if isinstance(x, Window) and x.tensor.role in ("workspace", "temporary"):
            x = replace(x, tensor=self.scratch.setdefault(x.tensor, replace(x.tensor)))
        return substituted(x, self.values)


def is_straight(body: Body) -> bool:
    return not any(isinstance(item, Control) for item in body)


class Cloner:
    """Copies `body` once for each of `steps`, with their basic_blocks side by side."""

    def __init__(self, body: Body, steps: Sequence[Step] = ()) -> None:
        self.body, self.steps = body, steps or [Step()]
        self.builder = Builder("v")
        targets = Counter(name_of(x.target) for x in walk(body) if isinstance(x, Let))
        self._cells = {name for name, count in targets.items() if count > 1}
        self._ranges: dict[str, tuple[Index, Index]] = {}  # a loop index's first and last values

    def run(self) -> Body:
        return self._region(self.body)

    def loop(self, loop: For, start: Index, stop: Index) -> None:
        """Passes override this to reshape loops."""
        self.builder.append(self.rolled(loop, start, stop))

    def turn(self, loop: For, position: Index) -> None:
        for step in self.steps:
            step.values[name_of(loop.index)] = position
        self._copy(loop.body)

    def rolled(self, loop: For, start: Index, stop: Index, together: int = 1) -> For:
        """A loop that takes `together` turns at a time, while that many are left."""
        index = self.builder.integer_variable("i")
        self._ranges[name_of(index)] = start, stop - together

        def turns() -> None:
            for number in range(together):
                self.turn(loop, index + number)

        return For(index, start, stop - (together - 1), together, self.builder.region(turns))

    def _region(self, body: Body) -> Body:
        return self.builder.region(lambda: self._copy(body))

    def _copy(self, body: Body) -> None:
        for is_control, run in groupby(body, lambda item: isinstance(item, Control)):
            items = list(run)
            for item in items if is_control else ():
                self._control(item)
            for step in () if is_control else self.steps:
                for item in items:
                    self.builder.source = item.source
                    (self._let if isinstance(item, Let) else self._op)(item, step)

    def _agreed(self, x: Index) -> Index:
        first, *others = (substitute(x, step.values) for step in self.steps)
        if any(other != first for other in others):
            raise Diverges
        return first

    def _control(self, item: Control) -> None:
        if isinstance(item, For):
            self.loop(item, self._agreed(item.start), self._agreed(item.stop))
        elif isinstance(item, While):
            head = self._region(item.head)
            self.builder.append(While(head, self._agreed(item.condition), self._region(item.body)))
        elif isinstance(condition := self._agreed(item.condition), int):
            self._copy(item.body if condition else item.otherwise)
        else:
            self.builder.append(If(condition, *map(self._region, (item.body, item.otherwise))))

    def _op(self, op: Op, step: Step) -> None:
        if op.name == "extract":
            self._declare(op.operands[0], step)
        step.tiles[op] = self.builder.copy(op, list(map(step.operand, op.operands)))

    def _let(self, let: Let, step: Step) -> None:
        name, operands = name_of(let.target), tuple(map(step.operand, let.operands))
        if self._cells.isdisjoint([name, *names_in(let.operands[0])]):
            step.values[name] = self._folded(let.name, *operands)
            return
        if name not in self._cells or name not in step.values:
            self._declare(let.target, step)
        self.builder.append(replace(let, target=step.values[name], operands=operands))

    def _declare(self, target: AffineExpr | FloatVariable, step: Step) -> None:
        step.values[name_of(target)] = self.builder.variable(isinstance(target, FloatVariable))

    def _folded(self, name: str, *operands: Any) -> Any:
        if name in ("select", "fselect") and isinstance(operands[0], int):
            return operands[1 if operands[0] else 2]
        if name in ("and", "mul") and 0 in operands:
            return 0
        if name in COMPARISONS and (truth := self._compare(name, *operands)) is not None:
            return truth
        return self.builder.let(name, *operands)

    def _compare(self, name: str, a: Index, b: Index) -> int | None:
        """Its result, if the ranges of the loops around it leave only one."""
        low = high = a - b
        for index, factor in low.terms if isinstance(low, AffineExpr) else ():
            if index in self._ranges:
                least, most = self._ranges[index][:: 1 if factor > 0 else -1]
                low, high = substitute(low, {index: least}), substitute(high, {index: most})
        if not (isinstance(low, int) and isinstance(high, int) and max(-low, high) < 2**30):
            return None
        gaps = low, high, min(max(0, low), high)
        results = {int(INTEGER_OPERATIONS[name](gap, 0)) for gap in gaps}
        return results.pop() if len(results) == 1 else None
