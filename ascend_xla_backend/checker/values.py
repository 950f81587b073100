"""Follows a core's scalar code without the tensors' data.

A value that cannot be known is a symbol, named by how it was computed, so the three cores of a
group agree about it. A branch on a symbol is guessed, and the checker tries several guesses.
"""

import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ascend_xla_backend.errors import Source
from ascend_xla_backend.program.control import Body, For, If, Let, While, walk
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY, size_of
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import Instruction, variable_set
from ascend_xla_backend.program.scalars import (
    INTEGER_OPERATIONS,
    AffineExpr,
    FloatVariable,
    Index,
    Scalar,
    name_of,
    names_in,
    variable,
    wrap_int32,
)

Value = int | np.float32 | AffineExpr  # an expression is over symbols

GUESSED_ITERATIONS = 3  # enough for a loop's first iteration, one like the rest, and its last
_FLOAT_OPERATIONS: dict[str, Callable[..., np.generic]] = {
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
        """Returns the symbol for the value that `key` names."""
        if key not in self.symbols:
            self.symbols[key] = variable(f"u{len(self.symbols)}")
            self.origins[name_of(self.symbols[key])] = origins
        return self.symbols[key]

    def origins_of(self, *values: object) -> frozenset[str]:
        """Returns the names of the arrays that these values were read from."""
        return frozenset().union(*(self.origins[name] for x in values for name in names_in(x)))

    def guess(self, condition: AffineExpr) -> bool:
        if self.attempt < 2:
            return self.attempt == 0
        return zlib.crc32(f"{self.attempt} {condition}".encode()) % 3 > 0


class ScalarUnit:
    """Interprets one core's scalar code, over numbers and symbols."""

    def __init__(self, world: World, group: int, lane: int) -> None:
        self.world = world
        self.identity = (group, lane)
        self.values: dict[str, Value] = {"group": group, "lane": lane}
        self.reads: Counter[object] = Counter()

    def run(self, body: Body) -> Iterator[Let | Instruction]:
        """Yields the statements that it would issue, with `values` as they are for each."""
        for item in body:
            if isinstance(item, Instruction):
                yield item
                if target := variable_set(item):
                    self.values[name_of(target)] = self._computed(self.identity)
            elif isinstance(item, Let):
                yield item
                self.values[name_of(item.target)] = self._evaluate(item)
            elif isinstance(item, If):
                holds = self.word(item.condition)
                if isinstance(holds, AffineExpr):
                    holds = self.world.guess(self._note_guess(holds, item))
                yield from self.run(item.body if holds else item.otherwise)
            else:
                yield from self._loop(item)

    def value(self, scalar: Scalar) -> Value:
        """Evaluates a scalar of either type."""
        if isinstance(scalar, float):
            return np.float32(scalar)
        if isinstance(scalar, FloatVariable):
            known = self.values.get(scalar.name)
            return self._computed(self.identity) if known is None else known
        return self.word(scalar)

    def word(self, index: Index) -> Index:
        """Evaluates an integer that the scalar unit holds, and so wraps to 32 bits."""
        value = self.index(index)
        return wrap_int32(value) if isinstance(value, int) else value

    def index(self, index: Index) -> Index:
        """Evaluates an address or an extent, which never wraps."""
        if isinstance(index, int):
            return index
        total: Index = index.constant
        for name, coefficient in index.terms:
            if name not in self.values:  # it is set only on a path that was not taken
                return self._computed(self.identity)
            total += _integer(self.values[name]) * coefficient
        return total

    def _loop(self, loop: For | While) -> Iterator[Let | Instruction]:
        guessed = 0
        name = name_of(loop.index) if isinstance(loop, For) else ""
        if isinstance(loop, For):
            self.values[name] = self.word(loop.start)
        while True:
            if isinstance(loop, For):
                left = self.word(loop.stop) - self.index(loop.index)
                goes_on: Index = left if isinstance(left, AffineExpr) else left > 0
            else:
                yield from self.run(loop.head)
                goes_on = self.word(loop.condition)
            if isinstance(goes_on, AffineExpr):
                self._note_guess(goes_on, loop)
                guessed += 1
                goes_on = guessed <= (0 if self.world.attempt == 1 else GUESSED_ITERATIONS)
            if not goes_on:
                return
            yield from self.run(loop.body)
            if isinstance(loop, For):
                self.values[name] = self.word(loop.index + loop.step)
                yield Let(loop.index, "copy", (loop.index,))  # so that even an empty body counts
            else:
                yield Let(variable("iteration"), "copy", (0,))

    def _note_guess(self, value: AffineExpr, statement: For | If | While) -> AffineExpr:
        leaves = (x for x in walk((statement,)) if not isinstance(x, For | If | While))
        source = next((x.source for x in leaves if x.source), None)
        self.world.guesses.setdefault(source, self.world.origins_of(value))
        return value

    def _evaluate(self, item: Let) -> Value:
        if isinstance(item.operands[0], Window):
            return self._load(item.operands[0])
        name = item.name
        operands = [self.value(x) for x in item.operands if not isinstance(x, Window)]
        known = [x for x in operands if not isinstance(x, AffineExpr)]
        if name in ("copy", "fcopy"):
            return operands[0]
        if name in ("select", "fselect") and not isinstance(operands[0], AffineExpr):
            return operands[1 if operands[0] else 2]
        if len(known) < len(operands):
            return self._unknown(name, operands, known)
        if name in INTEGER_OPERATIONS:
            return wrap_int32(int(INTEGER_OPERATIONS[name](*map(int, known))))
        with np.errstate(all="ignore"):
            result = _FLOAT_OPERATIONS[name](*operands)
        return result if isinstance(result, np.float32) else int(result)

    def _unknown(self, name: str, operands: list[Value], known: list[int | np.float32]) -> Index:
        if name in ("and", "mul") and known == [0]:
            return 0
        if name in ("eq", "ne", "lt", "le"):
            gap = _integer(operands[0]) - _integer(operands[1])
            if isinstance(gap, int):
                return int(INTEGER_OPERATIONS[name](gap, 0))
        return self.world.symbol((name, *map(str, operands)), self.world.origins_of(*operands))

    def _load(self, window: Window) -> Value:
        offset = self.index(window.offset)
        tensor = window.tensor
        if not tensor.read_only:  # each core reads a shared scalar as often as the others do
            return self._computed((self.identity[0], tensor, offset))
        data = tensor.data if tensor.role == "constant" else self.world.given.get(tensor)
        if data is None or isinstance(offset, AffineExpr):
            origins = self.world.origins_of(offset) | {tensor.name}
            return self.world.symbol((tensor, offset), origins)
        size = size_of(window.dtype)
        inside = 0 <= offset * size <= data.size - size
        inside &= all(
            isinstance(x, AffineExpr) or x > 0 for x in map(self.index, window.valid_extent)
        )
        value = data[offset * size :][:size].view(NUMPY[window.dtype])[0] if inside else 0
        return np.float32(value) if window.dtype in FLOATS else wrap_int32(int(value))

    def _computed(self, place: object) -> AffineExpr:
        """Returns a symbol for the next value that is read from `place` and depends on data."""
        self.reads[place] += 1
        return self.world.symbol((place, self.reads[place]), frozenset())


def _integer(value: Value) -> Index:
    return int(value) if isinstance(value, np.float32) else value
