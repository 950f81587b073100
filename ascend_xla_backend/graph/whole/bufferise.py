"""Gives each value a buffer, which turns a function's kernels into an Executable's steps.

A kernel or a loop updates its operand in place if nothing reads the old value afterwards, and
otherwise updates a copy.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import count

from ascend_xla_backend.graph.whole.dataflow import (
    RANK,
    Dataflow,
    Exchange,
    Kernel,
    Op,
    Origin,
    Switch,
    Value,
    While,
    view_bases,
)
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.program.steps import (
    Branch,
    Buffer,
    BufferRole,
    Collective,
    Launch,
    Loop,
    Step,
    Steps,
    reads,
    walk,
    writes,
)
from ascend_xla_backend.program.storage import stored_type


class Bufferiser:
    """Lowers one function and the bodies in it.

    Args:
        program_of: Compiles a kernel.
        copier: Gives a Program that copies so many bytes.
    """

    def __init__(
        self, program_of: Callable[[Kernel], Program], copier: Callable[[int], Program]
    ) -> None:
        self.program_of = program_of
        self._copier = copier
        self._numbers = count()
        self._constants = {RANK: Buffer("rank", "rank", "i32", ())}

    def function(
        self, dataflow: Dataflow, donated: Set[int]
    ) -> tuple[tuple[Buffer, ...], tuple[Buffer, ...], Steps]:
        """Returns the buffers of the arguments and of the results, and the steps."""
        arguments = tuple(
            Buffer(f"a{number}", "donated" if number in donated else "argument", *stored_type(x))
            for number, x in enumerate(dataflow.arguments)
        )
        body = _Body(self, dataflow, arguments, {x for x in arguments if x.role == "donated"})
        spare = [x for x in arguments if x.role == "donated" and x not in body.results]
        homes: dict[Buffer, Buffer] = {}
        for number, (value, buffer) in enumerate(zip(dataflow.results, body.results, strict=True)):
            if buffer.role == "temporary" and buffer not in homes:
                fitting = (x for x in spare if x.size == buffer.size and body.can_share(buffer, x))
                if home := next(fitting, None):
                    spare.remove(home)
                homes[buffer] = home or Buffer(f"r{number}", "result", *stored_type(value))
        results = tuple(homes.get(x, x) for x in body.results)
        return arguments, results, renamed(body.steps, homes)

    def new(self, like: Value, role: BufferRole = "temporary") -> Buffer:
        return Buffer(f"{role[0]}{next(self._numbers)}", role, *stored_type(like))

    def constant(self, value: Value) -> Buffer:
        if value not in self._constants:
            assert value.constant is not None
            buffer = self.new(value, "constant")
            self._constants[value] = replace(buffer, data=value.constant.view(NUMPY[buffer.dtype]))
        return self._constants[value]

    def copy(self, source: Buffer, target: Buffer | None, origin: Origin) -> Launch:
        """Returns a launch that copies a buffer: to a new temporary, if no target is given."""
        target = target or Buffer(
            f"t{next(self._numbers)}", "temporary", source.dtype, source.shape
        )
        return Launch(self._copier(source.size), (source,), (target,), origin.scope, origin.source)


class _Body:
    """The steps of a function or a body. It may overwrite the `owned` among its arguments."""

    def __init__(
        self, outer: Bufferiser, dataflow: Dataflow, arguments: Sequence[Buffer], owned: Set[Buffer]
    ) -> None:
        self._outer = outer
        self._arguments = set(arguments)
        self._owned = set(owned)
        self._bases = view_bases(dataflow.ops)
        self._buffers = dict(zip(dataflow.arguments, arguments, strict=True))
        ops = [op for op in dataflow.ops if isinstance(op, Kernel | Exchange | While | Switch)]
        self._last_user: dict[Value, Op | None] = {
            self._base(value): op for op in ops for value in op.operands
        }
        self._last_user.update((self._base(value), None) for value in dataflow.results)
        self.steps: list[Step] = []
        for op in ops:
            results = self._lower(op)
            self._buffers.update(zip(op.results, results, strict=True))
            self._owned.update(results)
        self.results = list(map(self._buffer, dataflow.results))

        self._first_touch: dict[Buffer, int] = {}
        self._last_touch: dict[Buffer, int] = {}
        for position, step in enumerate(self.steps):
            for buffer in (x for inner in walk([step]) for x in reads(inner) + writes(inner)):
                self._first_touch.setdefault(buffer, position)
                self._last_touch[buffer] = position

    def can_share(self, made: Buffer, home: Buffer) -> bool:
        """Whether a buffer that this body makes can be made in `home` instead."""
        is_own = made.role == "temporary" and made not in self._arguments
        is_free = self._last_touch.get(home, -1) < self._first_touch.get(made, 0)
        return is_own and is_free and home not in self.results

    def delivering_to(self, homes: Sequence[Buffer], origin: Origin) -> Steps:
        """Returns the steps, changed so that they leave each result in its home."""
        moves: dict[Buffer, Buffer] = {}
        for result, home in zip(self.results, homes, strict=True):
            if result not in moves and self.can_share(result, home):
                moves[result] = home
        saves = []
        copies = []
        for result, home in zip(self.results, homes, strict=True):
            if moves.get(result, result) is home or not home.size:
                continue
            if result in homes:  # another copy may overwrite it first
                saves.append(self._outer.copy(result, None, origin))
                [result] = saves[-1].results
            copies.append(self._outer.copy(result, home, origin))
        return renamed([*self.steps, *saves, *copies], moves)

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def _buffer(self, value: Value) -> Buffer:
        base = self._base(value)
        return self._buffers[base] if base in self._buffers else self._outer.constant(base)

    def _may_overwrite(self, value: Value, op: Op) -> bool:
        buffer = self._buffer(value)
        is_only_use = list(map(self._buffer, op.operands)).count(buffer) == 1
        return buffer in self._owned and self._last_user[self._base(value)] is op and is_only_use

    def _writable(self, value: Value, op: Op) -> Buffer:
        """Returns a buffer that holds a value, and that an operation may overwrite."""
        if self._may_overwrite(value, op):
            return self._buffer(value)
        if not value.size:
            return self._outer.new(value)
        copy = self._outer.copy(self._buffer(value), None, op.origin)
        self.steps.append(copy)
        return copy.results[0]

    def _lower(self, op: Kernel | Exchange | While | Switch) -> Sequence[Buffer]:
        match op:
            case Kernel():
                return self._launch(op)
            case Exchange():
                result = self._outer.new(op.results[0])
                operand = self._buffer(op.operands[0])
                how = op.reduction, op.origin.scope, op.origin.source
                self.steps.append(
                    Collective(op.kind, result.dtype, op.groups, operand, result, *how)
                )
                return [result]
            case While():
                return self._loop(op)
            case Switch():
                return self._branch(op)

    def _launch(self, op: Kernel) -> Sequence[Buffer]:
        program = self._outer.program_of(op)
        operands = {
            tensor: self._writable(value, op) if tensor in program.results else self._buffer(value)
            for tensor, value in zip(program.operands, op.operands, strict=True)
        }
        results = tuple(
            operands.get(tensor) or self._outer.new(value)
            for tensor, value in zip(program.results, op.results, strict=True)
        )
        origin = op.origin
        launch = Launch(program, tuple(operands.values()), results, origin.scope, origin.source)
        self.steps.append(launch)
        return results

    def _loop(self, op: While) -> Sequence[Buffer]:
        carries = [self._writable(value, op) for value in op.updated]
        invariants = op.operands[: len(op.operands) - len(carries)]
        arguments = [*map(self._buffer, invariants), *carries]
        head = _Body(self._outer, op.condition, arguments, set())
        body = _Body(self._outer, op.body, arguments, set(carries))
        [condition] = head.results
        self.steps.append(
            Loop(tuple(head.steps), condition, body.delivering_to(carries, op.origin))
        )
        return carries

    def _branch(self, op: Switch) -> Sequence[Buffer]:
        index, *arguments = map(self._buffer, op.operands)
        owned = {self._buffer(x) for x in op.operands[1:] if self._may_overwrite(x, op)}
        cases = [_Body(self._outer, case, arguments, owned) for case in op.cases]
        homes: list[Buffer] = []
        for number, value in enumerate(op.results):
            kept = (case.results[number] for case in cases)  # what one case updates in place
            home = next((x for x in kept if x in owned and x not in homes), None)
            homes.append(home or self._outer.new(value))
        steps = tuple(case.delivering_to(homes, op.origin) for case in cases)
        self.steps.append(Branch(index, steps))
        return homes


def renamed(steps: Sequence[Step], buffers: Mapping[Buffer, Buffer]) -> Steps:
    """Returns the steps with some buffers replaced."""

    def new(buffer: Buffer) -> Buffer:
        return buffers.get(buffer, buffer)

    def changed(step: Step) -> Step:
        match step:
            case Launch():
                operands = tuple(map(new, step.operands))
                return replace(step, operands=operands, results=tuple(map(new, step.results)))
            case Collective():
                return replace(step, operand=new(step.operand), result=new(step.result))
            case Loop():
                head = renamed(step.head, buffers)
                return Loop(head, new(step.condition), renamed(step.body, buffers))
            case Branch():
                return Branch(new(step.index), tuple(renamed(x, buffers) for x in step.cases))

    return tuple(map(changed, steps))
