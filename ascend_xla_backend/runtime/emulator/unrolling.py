"""Lists the steps that one call of an Executable runs, with the values that control each launch.

The timing model and the checker have no tensor data, but they need the lengths, page tables and
routing that earlier launches compute. `partial_values.py` finds those from the known arguments.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.memo import once_per_program
from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.scalar_operands import controlling_operands
from ascend_xla_backend.program.steps import Branch, Buffer, Collective, Launch, Loop, Steps, reads
from ascend_xla_backend.program.storage import stored_type, to_stored
from ascend_xla_backend.runtime.emulator.partial_values import (
    Content,
    PartialEvaluator,
    Value,
    View,
    given,
    missing_argument,
    own_rank,
)

MAX_ITERATIONS = 100_000  # of all loops together

_controlling_operands = once_per_program(controlling_operands)


@dataclass(frozen=True, eq=False)
class Run:
    """One run of a launch or a collective.

    Attributes:
        controls: The content of each operand that controls addresses or branches.
    """

    step: Launch | Collective
    controls: dict[Tensor, Content] = field(default_factory=dict)

    @property
    def is_drawn(self) -> bool:
        """Whether a controlling value follows from data that is drawn at random."""
        return any(isinstance(x, Value) and x.node.is_drawn for x in self.controls.values())

    def scalars(self, rank: int) -> dict[Tensor, np.ndarray]:
        """Computes those controlling operands that can be known, as they are on one rank."""
        return {
            tensor: content.bytes_in(View(rank)).view(NUMPY[tensor.dtype]).reshape(tensor.shape)
            for tensor, content in self.controls.items()
            if isinstance(content, Value)
        }


@dataclass(frozen=True, eq=False)
class Iterations:
    """What a loop runs in each iteration: its body, and then its head."""

    each: list[list["Run | Iterations"]]


Unrolled = list[Run | Iterations]


@dataclass(frozen=True)
class UnrolledCall:
    """All that one call runs.

    Attributes:
        guessed: The loops and branches whose conditions could not be known. Such a loop runs once,
            and such a branch takes its last case.
        drawn: Those whose conditions follow from data that was drawn at random.
    """

    items: Unrolled
    guessed: set[Loop | Branch]
    drawn: set[Loop | Branch]


def unroll(executable: Executable, arguments: PyTree = None, rank: int = 0) -> UnrolledCall:
    """Follows the loops and branches that one rank takes.

    Args:
        arguments: One rank's arrays, as a flat list or as the function takes them. Every rank is
            taken to have the same. None or a `ShapeDtypeStruct` stands for one that is not known.
    """
    if not 0 <= rank < executable.ranks:
        raise AscendError(f"{executable.name} has ranks 0 to {executable.ranks - 1}, not {rank}.")
    unroller = _Unroller(executable, arguments, rank)
    return UnrolledCall(unroller.unroll(executable.steps), unroller.guessed, unroller.drawn)


def runs_in(items: Sequence[Run | Iterations]) -> Iterator[Run]:
    """Yields every run in order, through every iteration."""
    for item in items:
        if isinstance(item, Run):
            yield item
        else:
            for iteration in item.each:
                yield from runs_in(iteration)


class _Unroller:
    def __init__(self, executable: Executable, arguments: PyTree, rank: int) -> None:
        self._name = executable.name
        self._rank = rank
        self._evaluator = PartialEvaluator()
        self._iterations = 0
        self._contents = _initial_contents(executable, arguments)
        self.guessed: set[Loop | Branch] = set()
        self.drawn: set[Loop | Branch] = set()

    def unroll(self, steps: Steps) -> Unrolled:
        items: Unrolled = []
        for step in steps:
            match step:
                case Launch():
                    items.append(self._launch(step))
                case Collective():
                    sent = self._content(step.operand)
                    self._contents[step.result] = self._evaluator.collective(step, sent)
                    items.append(Run(step))
                case Loop():
                    self._share_counters(step)
                    items += self.unroll(step.head)
                    items.append(self._loop(step))
                case Branch():
                    last = len(step.cases) - 1
                    index = self._integer(step, step.index)
                    case = last if index is None else min(max(index, 0), last)
                    items += self.unroll(step.cases[case])
        return items

    def _launch(self, step: Launch) -> Run:
        program = step.program
        inputs = [self._content(buffer) for buffer in step.operands]
        self._contents.update(zip(step.results, self._evaluator.launch(step, inputs), strict=True))
        operands = dict(zip(program.operands, inputs, strict=True))
        return Run(step, {x: operands[x] for x in _controlling_operands(program)})

    def _share_counters(self, loop: Loop) -> None:
        """Equal loops that start from equal counts stay equal, whichever launches wrote those."""
        for buffer in (x for step in loop.head + loop.body for x in reads(step)):
            if buffer.dtype == "i32" and not buffer.shape:
                self._contents[buffer] = self._evaluator.shared(self._content(buffer))

    def _loop(self, loop: Loop) -> Iterations:
        each: list[Unrolled] = []
        previous = None
        while (holds := self._integer(loop, loop.condition)) != 0:
            # A condition that only drawn data could change would hold for ever.
            condition = self._content(loop.condition)
            if each and (holds is None or (condition == previous and loop in self.drawn)):
                self.guessed.add(loop)
                break
            previous = condition
            self._iterations += 1
            if self._iterations > MAX_ITERATIONS:
                problem = f"the loops of {self._name} take over {MAX_ITERATIONS:,} iterations."
                raise AscendError(problem, fix="Check that they end, or use fewer.")
            each.append(self.unroll(loop.body + loop.head))
        return Iterations(each)

    def _integer(self, step: Loop | Branch, buffer: Buffer) -> int | None:
        content = self._content(buffer)
        if not isinstance(content, Value):
            self.guessed.add(step)
            return None
        if content.node.is_drawn:
            self.drawn.add(step)
        return int(content.bytes_in(View(self._rank)).view(NUMPY[buffer.dtype])[0])

    def _content(self, buffer: Buffer) -> Content:
        """A buffer that nothing has written is scratch, whose values do not matter."""
        return self._contents.get(buffer, "data")


def _initial_contents(executable: Executable, arguments: PyTree) -> dict[Buffer, Content]:
    contents: dict[Buffer, Content] = {}
    constants: dict[bytes, Value] = {}  # equal ones are one value, so that equal layers stay equal
    for buffer in executable.buffers:
        if buffer.role == "rank":
            contents[buffer] = own_rank()
        elif buffer.data is not None:
            value = given(partial(np.asarray, buffer.data))
            contents[buffer] = constants.setdefault(buffer.data.tobytes(), value)
    leaves = argument_leaves(executable, arguments)
    for buffer, array in zip(executable.arguments, leaves, strict=True):
        is_missing = array is None or isinstance(array, jax.ShapeDtypeStruct)
        contents[buffer] = missing_argument(buffer) if is_missing else _argument(buffer, array)
    return contents


def argument_leaves(executable: Executable, arguments: PyTree) -> list[PyTree]:
    """Returns an entry for each argument. A None that the function itself takes has none."""
    count = len(executable.arguments)
    if arguments is None:
        return [None] * count
    leaves = jax.tree.leaves(arguments)
    if len(leaves) != count:
        leaves = jax.tree.leaves(arguments, is_leaf=lambda x: x is None)
    if len(leaves) != count:
        problem = f"{executable.name} takes {count} arrays, not {len(leaves)}."
        raise AscendError(problem, fix="Give None for each that is not known.")
    return leaves


def _argument(buffer: Buffer, array: PyTree) -> Value:
    if not hasattr(array, "dtype"):
        array = np.asarray(array)
    like = jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype, True))
    dtype, shape = stored_type(like)
    if (dtype, shape) != (buffer.dtype, buffer.shape):
        raise AscendError(
            f"`{buffer.name}` is {buffer.dtype}{list(buffer.shape)}, not {dtype}{list(shape)}.",
            fix="Give one rank's part of each array, or None.",
        )
    if isinstance(array, jax.Array):
        return given(lambda: np.asarray(to_stored(array)))
    return given(lambda: np.asarray(to_stored(np.asarray(array, like.dtype))))  # type: ignore[arg-type]
