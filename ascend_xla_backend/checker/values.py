"""Follows a core's scalar code without the tensors' data.

A value that cannot be known is a symbol, named by how it was computed, so the three cores of a
group agree about it. A branch on a symbol is guessed, and the checker tries several guesses.
"""

import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Body, For, If, Let, While, walk
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Instruction
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    AffineExpr,
    Index,
    name_of,
    names_in,
    substitute,
    variable,
    wrap_int32,
)

GUESSED_TURNS = 3  # enough for a loop's first turn, one like the rest, and its last
_REAL_OPERATIONS: dict[str, Callable[..., Any]] = {
    "fadd": operator.add, "fsub": operator.sub, "fmul": operator.mul, "fdiv": operator.truediv,
    "fmin": np.minimum, "fmax": np.maximum, "float": np.float32,
    "feq": operator.eq, "fne": operator.ne, "flt": operator.lt, "fle": operator.le,
    "int": lambda x: np.clip(np.nan_to_num(np.float64(x)), -(2**31), 2**31 - 1).astype(np.int64),
}  # fmt: skip


@dataclass
class World:
    """What the cores of one run share: the given values, the symbols and the way of guessing."""

    given: Mapping[Tensor, np.ndarray]  # as bytes
    attempt: int  # 0 takes every guessed branch, 1 takes none, and later ones mix
    symbols: dict[object, AffineExpr] = field(default_factory=dict)
    origins: dict[str, frozenset[str]] = field(default_factory=dict)  # the arrays behind a symbol
    guesses: dict[Source | None, frozenset[str]] = field(default_factory=dict)

    def symbol(self, key: object, origins: frozenset[str]) -> AffineExpr:
        if key not in self.symbols:
            self.symbols[key] = variable(f"u{len(self.symbols)}")
            self.origins[name_of(self.symbols[key])] = origins
        return self.symbols[key]

    def origins_of(self, *values: object) -> frozenset[str]:
        return frozenset().union(*(self.origins[name] for x in values for name in names_in(x)))

    def guess(self, condition: AffineExpr) -> bool:
        if self.attempt < 2:
            return self.attempt == 0
        return zlib.crc32(f"{self.attempt} {condition}".encode()) % 3 > 0


class ScalarUnit:
    def __init__(self, world: World, group: int, lane: int) -> None:
        self.world, self.identity = world, (group, lane)
        self.values: dict[str, Any] = {"group": group, "lane": lane}
        self.reads: Counter[object] = Counter()

    def run(self, body: Body) -> Iterator[Let | Instruction]:
        """The statements that it would issue, with `values` as they are for each."""
        for item in body:
            if isinstance(item, Instruction):
                yield item
                if item.name == "GETVALUE":
                    self.values[name_of(item.operands[0])] = self._computed(self.identity)
            elif isinstance(item, Let):
                yield item
                self.values[name_of(item.target)] = self._evaluate(item)
            elif isinstance(item, If):
                holds = self.value(item.condition)
                if isinstance(holds, AffineExpr):
                    holds = self.world.guess(self._note_guess(holds, item))
                yield from self.run(item.body if holds else item.otherwise)
            else:
                yield from self._loop(item)

    def value(self, x: Any) -> Any:
        if isinstance(x, AffineExpr):
            try:
                return x.constant + sum(self.values[name] * factor for name, factor in x.terms)
            except KeyError:  # set only on a path that was not taken
                return self._computed(self.identity)
        return np.float32(x) if isinstance(x, float) else substitute(x, self.values)

    def _loop(self, loop: For | While) -> Iterator[Let | Instruction]:
        guessed, name = 0, name_of(loop.index) if isinstance(loop, For) else ""
        if isinstance(loop, For):
            self.values[name] = self.value(loop.start)
        while True:
            if isinstance(loop, For):
                left: Index = self.value(loop.stop) - self.values[name]
                goes_on = left if isinstance(left, AffineExpr) else left > 0
            else:
                yield from self.run(loop.head)
                goes_on = self.value(loop.condition)
            if isinstance(goes_on, AffineExpr):
                self._note_guess(goes_on, loop)
                guessed += 1
                goes_on = guessed <= (0 if self.world.attempt == 1 else GUESSED_TURNS)
            if not goes_on:
                return
            yield from self.run(loop.body)
            if isinstance(loop, For):
                self.values[name] += loop.step
                yield Let(loop.index, "copy", (loop.index,))  # so that even an empty turn counts
            else:
                yield Let(variable("turn"), "copy", (0,))

    def _note_guess(self, value: AffineExpr, statement: For | If | While) -> AffineExpr:
        leaves = (x for x in walk((statement,)) if not isinstance(x, For | If | While))
        source = next((x.source for x in leaves if x.source), None)
        self.world.guesses.setdefault(source, self.world.origins_of(value))
        return value

    def _evaluate(self, item: Let) -> Any:
        if isinstance(item.operands[0], Window):
            return self._load(item.operands[0])
        name, operands = item.name, [self.value(x) for x in item.operands]
        known = [x for x in operands if not isinstance(x, AffineExpr)]
        if name in ("copy", "fcopy"):
            return operands[0]
        if name in ("select", "fselect") and not isinstance(operands[0], AffineExpr):
            return operands[1 if operands[0] else 2]
        if len(known) < len(operands):
            return self._unknown(name, operands, known)
        if name in INTEGER_OPERATIONS:
            return wrap_int32(int(INTEGER_OPERATIONS[name](*map(wrap_int32, operands))))
        with np.errstate(all="ignore"):
            result = _REAL_OPERATIONS[name](*operands)
        return result if isinstance(result, np.float32) else int(result)

    def _unknown(self, name: str, operands: list[Any], known: list[Any]) -> Index:
        if name in ("and", "mul") and known == [0]:
            return 0
        if name in ("eq", "ne", "lt", "le") and isinstance(gap := operands[0] - operands[1], int):
            return int(INTEGER_OPERATIONS[name](gap, 0))
        return self.world.symbol((name, *map(str, operands)), self.world.origins_of(*operands))

    def _load(self, window: Window) -> Any:
        offset, tensor = self.value(window.offset), window.tensor
        if not tensor.read_only:  # each core reads a shared scalar as often as the others do
            return self._computed((self.identity[0], tensor, offset))
        data = tensor.data if tensor.role == "constant" else self.world.given.get(tensor)
        if data is None or isinstance(offset, AffineExpr):
            origins = self.world.origins_of(offset) | {tensor.name}
            return self.world.symbol((tensor, offset), origins)
        size = size_of(window.dtype)
        rooms = (self.value(x) for x in (window.valid_rows, window.valid_columns) if x is not None)
        inside = 0 <= offset * size <= data.size - size
        inside &= all(isinstance(room, AffineExpr) or room > 0 for room in rooms)
        value = data[offset * size :][:size].view(NUMPY[window.dtype])[0] if inside else 0
        return np.float32(value) if window.dtype in FLOATS else int(value)

    def _computed(self, place: object) -> AffineExpr:
        self.reads[place] += 1
        return self.world.symbol((place, self.reads[place]), frozenset())
