"""Copies a body under new names, and folds the scalar code that is constant in the copy.

Loop peeling and unrolling are both built on this.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ascend_xla_backend.kernel.ir.builder import Builder
from ascend_xla_backend.kernel.ir.operations import Kind, Op, Operand
from ascend_xla_backend.program.control import (
    BasicBlock,
    Body,
    Control,
    ControlFlow,
    For,
    If,
    Let,
    While,
    blocks_and_control,
    walk,
)
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    AffineExpr,
    FloatVariable,
    Index,
    Scalar,
    Variable,
    as_index,
    name_of,
    names_in,
    substitute,
    substitute_scalar,
)

_SCALAR_COMPARISONS = ("eq", "ne", "lt", "le")


class DivergentCopies(Exception):
    """Copies that were to run together do not take the same branches."""


@dataclass
class Renaming:
    """What one copy calls the original's variables, tiles and scratch arrays."""

    variables: dict[str, Scalar] = field(default_factory=dict)
    tiles: dict[Op, Op] = field(default_factory=dict)
    scratch: dict[Tensor, Tensor] = field(default_factory=dict)

    def operand(self, x: Operand) -> Operand:
        return self.tiles[x] if isinstance(x, Op) else self.scalar_operand(x)

    def scalar_operand(self, x: Scalar | Window) -> Scalar | Window:
        if not isinstance(x, Window):
            return substitute_scalar(x, self.variables)
        if x.tensor.role in ("workspace", "temporary"):
            if x.tensor not in self.scratch:
                self.scratch[x.tensor] = replace(x.tensor)
            x = replace(x, tensor=self.scratch[x.tensor])
        return x.substituted(self.variables)


def is_straight(body: Body[Op]) -> bool:
    """Whether a body is free of control flow."""
    return not any(isinstance(statement, Control) for statement in body)


class Cloner:
    """Copies `body` once for each of `copies`, and joins their basic blocks."""

    def __init__(self, body: Body[Op], copies: Sequence[Renaming] = ()) -> None:
        self.body = body
        self.copies = copies or [Renaming()]
        self.builder = Builder("v")
        assignments = Counter(name_of(x.target) for x in walk(body) if isinstance(x, Let))
        self._mutable = {name for name, number in assignments.items() if number > 1}
        self._ranges: dict[str, tuple[Index, Index]] = {}  # a loop index's first and last values

    def run(self) -> Body[Op]:
        return self._region(self.body)

    def loop(self, loop: For[Op], start: Index, stop: Index) -> None:
        """Appends a copy of a loop. Passes override this to reshape loops."""
        self.builder.append(self.rolled(loop, start, stop))

    def iteration(self, loop: For[Op], position: Index) -> None:
        """Appends a copy of the loop's body, with its index at `position`."""
        for copy in self.copies:
            copy.variables[name_of(loop.index)] = position
        self._copy(loop.body)

    def rolled(self, loop: For[Op], start: Index, stop: Index, factor: int = 1) -> For[Op]:
        """A loop that takes `factor` iterations at a time, while that many are left."""
        index = self.builder.integer_variable("i")
        self._ranges[name_of(index)] = start, stop - factor

        def iterations() -> None:
            for number in range(factor):
                self.iteration(loop, index + number)

        return For(index, start, stop - (factor - 1), factor, self.builder.region(iterations))

    def _region(self, body: Body[Op]) -> Body[Op]:
        return self.builder.region(lambda: self._copy(body))

    def _copy(self, body: Body[Op]) -> None:
        for run in blocks_and_control(body):
            if isinstance(run, tuple):
                for copy in self.copies:
                    self._copy_block(run, copy)
            else:
                self._copy_control(run)

    def _copy_block(self, block: BasicBlock[Op], copy: Renaming) -> None:
        for statement in block:
            self.builder.source = statement.source
            if isinstance(statement, Let):
                self._copy_let(statement, copy)
            else:
                self._copy_op(statement, copy)

    def _agreed(self, x: Index) -> Index:
        """The value of a bound or a condition, which must be the same in every copy."""
        first, *others = (substitute(x, copy.variables) for copy in self.copies)
        if any(other != first for other in others):
            raise DivergentCopies
        return first

    def _copy_control(self, statement: ControlFlow[Op]) -> None:
        if isinstance(statement, For):
            self.loop(statement, self._agreed(statement.start), self._agreed(statement.stop))
        elif isinstance(statement, While):
            head = self._region(statement.head)
            condition = self._agreed(statement.condition)
            self.builder.append(While(head, condition, self._region(statement.body)))
        else:
            self._copy_branch(statement)

    def _copy_branch(self, branch: If[Op]) -> None:
        condition = self._agreed(branch.condition)
        if isinstance(condition, int):
            self._copy(branch.body if condition else branch.otherwise)
        else:
            body = self._region(branch.body)
            self.builder.append(If(condition, body, self._region(branch.otherwise)))

    def _copy_op(self, op: Op, copy: Renaming) -> None:
        if op.kind is Kind.EXTRACT:
            self._declare(op.target, copy)
        copy.tiles[op] = self.builder.copy(op, [copy.operand(x) for x in op.operands])

    def _copy_let(self, let: Let, copy: Renaming) -> None:
        name = name_of(let.target)
        operands = tuple(map(copy.scalar_operand, let.operands))
        if self._mutable.isdisjoint([name, *names_in(let.operands[0])]):
            copy.variables[name] = self._folded(let.name, operands)
            return
        if name not in self._mutable or name not in copy.variables:
            self._declare(let.target, copy)
        target = copy.variables[name]
        assert isinstance(target, Variable)
        self.builder.append(replace(let, target=target, operands=operands))

    def _declare(self, target: Variable, copy: Renaming) -> None:
        copy.variables[name_of(target)] = self.builder.variable(isinstance(target, FloatVariable))

    def _folded(self, name: str, operands: Sequence[Scalar | Window]) -> Scalar:
        values = [x for x in operands if not isinstance(x, Window)]
        if name in ("select", "fselect") and isinstance(values[0], int):
            return values[1] if values[0] else values[2]
        if name in ("and", "mul") and 0 in values:
            return 0
        if name in _SCALAR_COMPARISONS:
            truth = self._compare_with_zero(name, as_index(values[0]) - as_index(values[1]))
            if truth is not None:
                return truth
        return self.builder.let(name, *operands)

    def _compare_with_zero(self, name: str, difference: Index) -> int | None:
        """A comparison's result, if the ranges of the loops around it leave only one."""
        low = high = difference
        terms = difference.terms if isinstance(difference, AffineExpr) else ()
        for index, factor in terms:
            if index in self._ranges:
                first, last = self._ranges[index]
                low = substitute(low, {index: first if factor > 0 else last})
                high = substitute(high, {index: last if factor > 0 else first})
        if not (isinstance(low, int) and isinstance(high, int) and max(-low, high) < 2**30):
            return None
        nearest_zero = min(max(0, low), high)
        results = {int(INTEGER_OPERATIONS[name](x, 0)) for x in (low, high, nearest_zero)}
        return results.pop() if len(results) == 1 else None
