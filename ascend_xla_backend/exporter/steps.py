"""An Executable's steps as a C++ function, which queues them through `Run` in run.h."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.exporter.arguments import C_TYPES, arguments_of
from ascend_xla_backend.exporter.interface import (
    ConstantPool,
    Grouping,
    arena_bytes,
    arrays_of,
    grouping_of,
)
from ascend_xla_backend.exporter.kernel import launcher
from ascend_xla_backend.program.dtypes import signless, size_of
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.program import BLOCK_BYTES
from ascend_xla_backend.program.steps import Branch, Buffer, Collective, Launch, Loop, Steps

_HCCL_TYPES = {
    "f32": "FP32", "f16": "FP16", "bf16": "BFP16", "i32": "INT32", "i16": "INT16", "i8": "INT8",
}  # fmt: skip
_INDENT = "  "


class StepWriter:
    """Writes the body of one function. It adds the constants that it meets to the pool."""

    def __init__(
        self, executable: Executable, pool: ConstantPool, groupings: Sequence[Grouping]
    ) -> None:
        self._executable = executable
        self._pool = pool
        self._groupings = groupings
        self._arrays = {buffer: number for number, buffer in enumerate(arrays_of(executable))}
        self._scratch = f"run.workspace + {arena_bytes(executable)}"
        self._scope = ""

    def lines(self) -> Iterator[str]:
        yield from self._block(self._executable.steps)
        for buffer, number in self._arrays.items():
            place = self._place(buffer)
            if place != f"run.array[{number}]" and buffer.size:  # a constant that is returned
                yield f"{_INDENT}run.copy({place}, run.array[{number}], {buffer.size});"

    def _block(self, steps: Steps) -> Iterator[str]:
        for step in steps:
            match step:
                case Launch():
                    lines = [*self._heading(step), self._launch(step)]
                case Collective():
                    lines = [*self._heading(step), *self._collective(step)]
                case Loop():
                    lines = list(self._loop(step))
                case Branch():
                    lines = list(self._branch(step))
            yield from (_INDENT + line for line in lines)

    def _heading(self, step: Launch | Collective) -> Iterator[str]:
        """A scope is the user's own text, so it is escaped as in a URL."""
        if step.scope and step.scope != self._scope:
            yield f"// {quote(step.scope, safe='/()')}"
        self._scope = step.scope

    def _launch(self, launch: Launch) -> str:
        program = launch.program
        *tensors, constants, _ = arguments_of(program)
        bindings = launch.bindings
        pointers = [self._place(bindings[tensor]) for tensor in tensors]
        pointers += [self._constant(constants.data), self._scratch]
        return f"run.launch({launcher(program)}, {{{', '.join(pointers)}}});"

    def _loop(self, loop: Loop) -> Iterator[str]:
        yield "while (true) {"
        yield from self._block(loop.head)
        yield f"{_INDENT}if (!{self._read(loop.condition)}) break;"
        yield from self._block(loop.body)
        yield "}"

    def _branch(self, branch: Branch) -> Iterator[str]:
        last = len(branch.cases) - 1
        yield f"switch (std::clamp<int>({self._read(branch.index)}, 0, {last})) {{"
        for number, case in enumerate(branch.cases):
            yield f"case {number}:"
            yield from self._block(case)
            yield f"{_INDENT}break;"
        yield "}"

    def _collective(self, step: Collective) -> Iterator[str]:
        operand = self._place(step.operand)
        result = self._place(step.result)
        size = min(step.operand.size, step.result.size)
        grouping = grouping_of(step, self._executable.ranks)
        if size == 0:
            return
        if step.kind == "permute":
            yield from self._permute(step, grouping)
            return
        if grouping is None:
            yield f"run.copy({operand}, {result}, {size});"
            return
        count = size // size_of(step.dtype)
        if step.kind == "all_to_all":
            count //= len(grouping[0])
        arguments = [self._groupings.index(grouping), operand, result, count, _hccl_type(step)]
        if step.kind in ("all_reduce", "reduce_scatter"):
            arguments.append(f"HCCL_REDUCE_{step.reduction.upper()}")
        yield f"run.{step.kind}({', '.join(map(str, arguments))});"

    def _permute(self, step: Collective, grouping: Grouping | None) -> Iterator[str]:
        operand = self._place(step.operand)
        result = self._place(step.result)
        size = step.operand.size
        world = self._groupings.index(grouping) if grouping else None
        elements = f"{size // size_of(step.dtype)}, {_hccl_type(step)}"
        for sender, to in _in_rounds(step.groups):
            if sender == to:
                yield f"if (run.rank == {sender}) run.copy({operand}, {result}, {size});"
                continue
            yield f"if (run.rank == {sender}) run.send({world}, {to}, {operand}, {elements});"
            yield f"if (run.rank == {to}) run.receive({world}, {sender}, {result}, {elements});"
        receivers = {receiver for _, receiver in step.groups}
        for rank in sorted(set(range(self._executable.ranks)) - receivers):
            yield f"if (run.rank == {rank}) run.clear({result}, {size});"

    def _read(self, buffer: Buffer) -> str:
        return f"run.read<{C_TYPES[signless(buffer.dtype)]}>({self._place(buffer)})"

    def _place(self, buffer: Buffer) -> str:
        match buffer.role:
            case "temporary":
                return f"run.workspace + {buffer.offset}"
            case "constant":
                return self._constant(buffer.data)
            case "rank":  # a table that has a block for each rank
                numbers = np.arange(self._executable.ranks, dtype=np.int32)
                table = numbers.repeat(BLOCK_BYTES // numbers.itemsize)
                return f"{self._constant(table)} + {BLOCK_BYTES} * run.rank"
        return f"run.array[{self._arrays[buffer]}]"

    def _constant(self, data: np.ndarray | None) -> str:
        assert data is not None
        return f"run.constants + {self._pool.offset(data.tobytes())}"


def _hccl_type(step: Collective) -> str:
    """HCCL reduces only signed integers, whose sum has the same bits as an unsigned one."""
    dtype = signless(step.dtype)
    if dtype != step.dtype and step.reduction != "sum":
        raise AscendError(
            f"HCCL cannot take the {step.reduction} of unsigned integers.",
            step.source,
            fix="Convert them to int32 or float32 first.",
        )
    return f"HCCL_DATA_TYPE_{_HCCL_TYPES[dtype]}"


def _in_rounds(pairs: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Orders a permutation's transfers in rounds, in each of which a rank has at most one.

    A send holds its stream until it is received. All ranks follow this one order, so none can
    deadlock, and a ring takes two or three rounds and not one for each rank.
    """
    rounds: list[list[tuple[int, ...]]] = [[] for _ in pairs]
    for pair in pairs:
        free = (x for x in rounds if all(set(pair).isdisjoint(other) for other in x))
        next(free).append(pair)
    return [pair for each in rounds for pair in each]
