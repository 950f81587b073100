"""The contents of an Executable's buffers, as far as they follow from some of its arguments.

A value is computed only when it is asked for, by running on the emulator just the launches that
lead to it. Equal launches on equal values are one node, so equal layers are computed once.

Floating-point numbers that depend on a missing argument are *data*. They are never computed. Where
integers follow from data, as a router's choices do from its logits, the data is drawn at random.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.memo import once_per_program
from ascend_xla_backend.program.steps import Buffer, Collective, Launch
from ascend_xla_backend.runtime.emulator.collectives import exchange
from ascend_xla_backend.runtime.emulator.direct import LoadedProgram

MAX_BYTES = 2**29  # that are drawn for one launch
MAX_SENT_BYTES = 2**30  # by all the ranks of one collective
_MAX_SENDERS_AT_ONCE = 8
_MAX_KEPT_BYTES = 2**20  # of a step on the way to a value. Larger outputs are computed again
_LONGEST_DRAW = 2**22 - 3  # elements, after which it repeats. It is prime, so no two rows are alike

Missing = Literal["data", "unknown"]  # an unknown integer is not drawn, since most would be invalid

_loaded = once_per_program(LoadedProgram)


class View(NamedTuple):
    """The rank on which a value is wanted, and the seed of any draws."""

    rank: int
    seed: int = 0


@dataclass(eq=False)
class Node:
    """A step that has inputs which can be computed. `compute` maps their bytes to its outputs.

    Attributes:
        needs: Lists the inputs, each with the view in which it is wanted.
        by_rank, by_seed: Whether the outputs depend on those parts of a view.
        is_drawn: Whether they depend on any draw.
    """

    compute: Callable[[View, list[np.ndarray]], list[np.ndarray]]
    needs: Callable[[View], list[tuple["Value", View]]] = lambda view: []
    by_rank: bool = False
    by_seed: bool = False
    is_drawn: bool = False
    outputs: dict[View, list[np.ndarray]] = field(default_factory=dict)

    def narrowed(self, view: View) -> View:
        """Returns one view for all of those that give the same outputs."""
        return View(view.rank if self.by_rank else 0, view.seed if self.by_seed else 0)


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    number: int = 0

    def bytes_in(self, view: View) -> np.ndarray:
        """Computes the value. A chain of launches may be too long for recursion."""
        stack = [(self.node, self.node.narrowed(view))]
        computed = []
        while stack:
            node, wanted = stack[-1]
            if wanted in node.outputs:
                stack.pop()
                continue
            inputs = [(x, x.node.narrowed(seen)) for x, seen in node.needs(wanted)]
            if pending := [(x.node, seen) for x, seen in inputs if seen not in x.node.outputs]:
                stack += pending
            else:
                arrays = [x.node.outputs[seen][x.number] for x, seen in inputs]
                node.outputs[wanted] = node.compute(wanted, arrays)
                computed.append((node, wanted))
        for node, wanted in computed[:-1]:
            if sum(x.nbytes for x in node.outputs[wanted]) > _MAX_KEPT_BYTES:
                del node.outputs[wanted]
        return self.node.outputs[self.node.narrowed(view)][self.number]


Content = Value | Missing


def given(read: Callable[[], np.ndarray]) -> Value:
    """Returns the value of an argument or a constant. It is read only if it is needed."""
    return Value(Node(lambda view, _: [_as_bytes(read())]))


def own_rank() -> Value:
    """Returns the value of the buffer that holds a rank's number."""
    return Value(Node(lambda view, _: [_as_bytes(np.array(view.rank, np.int32))], by_rank=True))


def missing_argument(buffer: Buffer) -> Missing:
    """Narrow integers are data, such as quantised weights. Wide ones may be lengths or indices."""
    return "unknown" if buffer.dtype == "i32" else "data"


class PartialEvaluator:
    """Says what a step writes, from what it reads."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}
        self._by_bytes: dict[bytes, Value] = {}

    def launch(self, step: Launch, inputs: Sequence[Content]) -> list[Content]:
        """Returns the content of each of a launch's results."""
        drawn = [x for x, content in zip(step.operands, inputs, strict=True) if content == "data"]
        is_unknown = "unknown" in inputs or sum(x.size for x in drawn) > MAX_BYTES
        key = id(step.program), *inputs
        if not is_unknown and key not in self._nodes:
            self._nodes[key] = self._launch_node(step, inputs)

        def content(number: int, dtype: str) -> Content:
            if dtype in FLOATS and (drawn or is_unknown):
                return "data"
            return "unknown" if is_unknown else Value(self._nodes[key], number)

        return [content(number, x.dtype) for number, x in enumerate(step.program.results)]

    def collective(self, step: Collective, sent: Content) -> Content:
        """Returns the content of a collective's result."""
        if not isinstance(sent, Value):
            return sent
        if step.operand.size * len(step.groups[0]) > MAX_SENT_BYTES:
            return "data" if step.dtype in FLOATS else "unknown"
        key = step.kind, step.dtype, step.groups, step.reduction, sent
        if key not in self._nodes:
            self._nodes[key] = _collective_node(step, sent)
        return Value(self._nodes[key])

    def shared(self, content: Content) -> Content:
        """Computes a value, and returns one for all that have its bytes in every view."""
        if not isinstance(content, Value) or content.node.by_rank or content.node.is_drawn:
            return content
        return self._by_bytes.setdefault(content.bytes_in(View(0)).tobytes(), content)

    def _launch_node(self, step: Launch, inputs: Sequence[Content]) -> Node:
        program = step.program
        values = [x for x in inputs if isinstance(x, Value)]

        def compute(view: View, known: list[np.ndarray]) -> list[np.ndarray]:
            remaining = iter(known)
            arrays = {}
            for number, tensor in enumerate(program.operands):
                if inputs[number] == "data":
                    arrays[tensor] = _draw(step.operands[number], (view.seed, number))
                else:
                    arrays[tensor] = next(remaining)
            for tensor in program.results:
                is_updated = tensor in arrays
                arrays[tensor] = (
                    arrays[tensor].copy() if is_updated else np.zeros(tensor.size, "u1")
                )
            addresses = [arrays[x].ctypes.data for x in program.operands + program.results]
            _loaded(program).launch(addresses, None)
            return [arrays[x] for x in program.results]

        draws = "data" in inputs
        return Node(
            compute,
            needs=lambda view: [(x, view) for x in values],
            by_rank=any(x.node.by_rank for x in values),
            by_seed=draws or any(x.node.by_seed for x in values),
            is_drawn=draws or any(x.node.is_drawn for x in values),
        )


def _collective_node(step: Collective, sent: Value) -> Node:
    """Ranks exchange only what differs between them, so each sender makes draws of its own."""

    def members(rank: int) -> Sequence[int]:
        if step.kind == "permute":
            return [rank, *(sender for sender, receiver in step.groups if receiver == rank)]
        return next(group for group in step.groups if rank in group)

    def needs(view: View) -> list[tuple[Value, View]]:
        return [(sent, View(rank, seed=rank)) for rank in members(view.rank)]

    def compute(view: View, parts: list[np.ndarray]) -> list[np.ndarray]:
        senders = members(view.rank)
        if step.kind == "all_to_all":  # and so the other receivers' pieces need no copying
            own = senders.index(view.rank)
            return [np.concatenate([part.reshape(len(parts), -1)[own] for part in parts])]
        return [exchange(step, dict(zip(senders, parts, strict=True)))[view.rank]]

    def compute_in_turn(view: View, _: list[np.ndarray]) -> list[np.ndarray]:
        """Frees what led to one sender's part before it begins the next, and keeps the parts."""
        return compute(view, [value.bytes_in(seen) for value, seen in needs(view)])

    if sent.node.is_drawn and len(step.groups[0]) > _MAX_SENDERS_AT_ONCE:
        return Node(compute_in_turn, by_rank=True, is_drawn=True)
    return Node(compute, needs, by_rank=True, is_drawn=sent.node.is_drawn)


def _draw(buffer: Buffer, seed: tuple[int, int]) -> np.ndarray:
    """Draws a buffer's bytes, as they would be in a model that has just been initialised.

    A matrix among the arguments keeps the variance of what it multiplies. A vector there is taken
    for a scale or a bias, and is so nearly constant that it favours no channel.
    """
    if buffer.dtype not in FLOATS:
        random = np.random.default_rng(seed)
        drawn = random.integers(256, size=min(buffer.size, _LONGEST_DRAW), dtype=np.uint8)
        return np.resize(drawn, buffer.size)
    count = prod(buffer.shape)
    draw = _remembered_normal if count > _LONGEST_DRAW // 4 else _normal
    values = draw(min(count, _LONGEST_DRAW), seed)
    if buffer.role == "argument":
        is_vector = count == max(buffer.shape, default=1)
        values = 1 + values / 10_000 if is_vector else values / np.sqrt(buffer.shape[-1])
    return _as_bytes(np.resize(values.astype(NUMPY[buffer.dtype]), count))


def _normal(count: int, seed: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(count, np.float32)


_remembered_normal = lru_cache(maxsize=8)(_normal)  # since every layer and pass draws the same


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
