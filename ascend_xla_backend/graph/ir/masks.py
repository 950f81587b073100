"""Finds the part of a reduced axis that a mask leaves, so that a loop can skip the rest.

A mask is a comparison of positions, such as `key <= query`, or several joined. Each comparison is
linear in the reduced axis, and is solved for it at the ends of the other axes' current blocks.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.terms import (
    ConstantTerm,
    DotTerm,
    FoldTerm,
    PositionTerm,
    Term,
    without_casts,
)

HIDING = -1e9  # a score this low has no weight beside any that is not masked
MAX_PROVED = 2**22  # rows that are each shown to keep some key

Integer = int | np.ndarray | Array
_Linear = Counter[LoopAxis | Term | None]  # a factor for each unknown. None stands for 1

# For each comparison, and then for its opposite: `sign * (a - b) >= least`.
_INEQUALITIES = {
    "ge": ([(1, 0)], [(-1, 1)]),
    "gt": ([(1, 1)], [(-1, 0)]),
    "le": ([(-1, 0)], [(1, 1)]),
    "lt": ([(-1, 1)], [(1, 0)]),
    "eq": ([(1, 0), (-1, 0)], []),
    "ne": ([], [(1, 0), (-1, 0)]),
}


class Span(NamedTuple):
    """The positions from `low` up to `high`."""

    low: Integer
    high: Integer


class Condition(NamedTuple):
    """A boolean term, and the value that it has wherever an element is not masked."""

    term: Term
    holds: bool


class Masking(NamedTuple):
    """What a mask does to some blocks, along a reduced axis."""

    live: Span  # it hides everything else
    clear: Span  # it hides nothing here,
    known: list[Condition]  # since these hold all through


@dataclass(frozen=True)
class Mask:
    """The conditions, all of which hold wherever an element matters to a fold along `axis`."""

    axis: LoopAxis
    conditions: list[Condition]

    @classmethod
    def of(cls, fold: FoldTerm, axis: LoopAxis, is_softmax: bool) -> "Mask":
        """`is_softmax` says that the fold is the maximum of an online softmax, with its sums."""
        conditions = []
        if fold.reducer == "sum":
            conditions = [x for operand in fold.operands for x in _where_nonzero(operand)]
        elif fold.reducer == "max":
            [scores] = fold.operands
            conditions = _where_above(scores, -np.inf)
            # A row that is all hidden by a finite score attends to every key, and can skip none.
            finite = _where_above(scores, max(HIDING, _lowest(scores))) if is_softmax else []
            if len(finite) > len(conditions) and _leaves_every_row_a_key(finite, fold, axis):
                conditions = finite
        return cls(axis, conditions)

    @property
    def steering(self) -> set[LoopAxis]:
        """The other axes whose positions decide how much is skipped."""
        solver = _Solver(self.axis, {}, lambda _: None)
        solver.all_of(self.conditions)
        return solver.consulted

    def over(
        self, blocks: Mapping[LoopAxis, Span], scalar: Callable[[Term], Array | None]
    ) -> Masking:
        """Solves it for a block of each other axis. `scalar` gives a term's one value, if any."""
        live = _Solver(self.axis, blocks, scalar).all_of(self.conditions)
        known = []
        for condition in self.conditions:
            solver = _Solver(self.axis, {}, lambda _: None)
            solver.all_of([condition])
            known += [condition] if solver.is_exact else []
        clear = _Solver(self.axis, blocks, scalar, everywhere=True).all_of(known)
        return Masking(live, clear, known)


def _lowest(term: Term) -> float:
    return float(jnp.finfo(term.dtype).min) if jnp.issubdtype(term.dtype, jnp.floating) else -np.inf


def _selected(
    term: Term, is_mask: Callable[[float], bool], inner: Callable[[Term], list[Condition]]
) -> list[Condition]:
    """Returns the conditions under which a select gives something other than a masking value."""
    if not term.is_map("select_n") or term.operands[0].dtype != np.bool_:
        return []
    predicate, *cases = term.operands
    for number, case in enumerate(map(without_casts, cases)):
        if isinstance(case, ConstantTerm) and is_mask(float(case.value)):
            return [Condition(predicate, not number), *inner(cases[1 - number])]
    return []


def _where_nonzero(term: Term) -> list[Condition]:
    if term.dtype == np.bool_:
        return [Condition(term, True)]
    if term.is_map("convert", "copy", "mul", "neg") or isinstance(term, DotTerm):
        found = (x for operand in term.operands for x in _where_nonzero(operand))
        return [x for x in found if set(term.bound).isdisjoint(x.term.axes)]
    if term.is_map("div") and isinstance(term.operands[1], ConstantTerm):
        return _where_nonzero(term.operands[0])
    if term.is_map("exp"):
        return _where_above(term.operands[0], -np.inf)
    return _selected(term, lambda value: value == 0, _where_nonzero)


def _where_above(term: Term, floor: float) -> list[Condition]:
    term = without_casts(term)
    if term.is_map("add"):
        return [x for operand in term.operands for x in _where_above(operand, floor)]
    if term.is_map("mul", "div") and isinstance(scale := term.operands[1], ConstantTerm):
        return _where_above(term.operands[0], -np.inf) if scale.value > 0 else []
    return _selected(term, lambda value: value <= floor, lambda x: _where_above(x, floor))


def _leaves_every_row_a_key(conditions: list[Condition], fold: FoldTerm, axis: LoopAxis) -> bool:
    rows = list({x for condition in conditions for x in condition.term.axes} - {axis})
    if prod(x.size for x in rows) > MAX_PROVED or fold.bound != (axis,):
        return False
    points = np.indices([x.size for x in rows], sparse=True)
    blocks = {x: Span(each, each + 1) for x, each in zip(rows, points, strict=True)}
    solver = _Solver(axis, blocks, lambda _: None)
    low, high = solver.all_of(conditions)
    return solver.is_exact and bool(np.all(low < high))


def _linear(term: Term) -> _Linear:
    """Writes an integer term as a sum of multiples of loop axes, and of terms that are not such."""
    if isinstance(term, ConstantTerm):
        return Counter({None: int(term.value)})
    if isinstance(term, PositionTerm):
        return Counter(dict([(None, term.position.offset), *term.position.strides]))
    if all(x.dtype == np.int32 for x in term.operands):
        if term.is_map("add", "sub"):
            first, second = map(_linear, term.operands)
            first.update(_scaled(second, 1 if term.is_map("add") else -1))
            return first
        if term.is_map("neg"):
            return _scaled(_linear(term.operands[0]), -1)
        if term.is_map("mul"):
            for factor, other in (term.operands, term.operands[::-1]):
                if isinstance(factor, ConstantTerm):
                    return _scaled(_linear(other), int(factor.value))
    return Counter({term: 1})


def _scaled(linear: _Linear, scale: int) -> _Linear:
    return Counter({unknown: factor * scale for unknown, factor in linear.items()})


def _extreme(name: str, a: Integer, b: Integer) -> Integer:
    """Returns the "max" or the "min", without tracing what is known."""
    is_traced = isinstance(a, Array) or isinstance(b, Array)
    result: Integer = getattr(jnp if is_traced else np, f"{name}imum")(a, b)
    return result


@dataclass
class _Solver:
    """Bounds the positions along `axis` at which conditions can hold in some blocks."""

    axis: LoopAxis
    blocks: Mapping[LoopAxis, Span]
    scalar: Callable[[Term], Array | None]
    everywhere: bool = (
        False  # whether they must hold all through the blocks, and not just somewhere
    )
    consulted: set[LoopAxis] = field(default_factory=set)
    is_exact: bool = True  # whether, for blocks of one point, they hold all through the bounds

    def all_of(self, conditions: list[Condition]) -> Span:
        return self._common([self._solve(*condition) for condition in conditions])

    def _common(self, spans: list[Span]) -> Span:
        low: Integer = 0
        high: Integer = self.axis.size
        for span in spans:
            low = _extreme("max", low, span.low)
            high = _extreme("min", high, span.high)
        return Span(low, high)

    def _unknown(self) -> Span:
        self.is_exact = False
        return Span(0, self.axis.size)

    def _solve(self, term: Term, holds: bool) -> Span:
        if isinstance(term, ConstantTerm):
            return Span(0, self.axis.size if bool(term.value) == holds else 0)
        if term.is_map("not"):
            return self._solve(term.operands[0], not holds)
        if holds and (conditions := _selected(term, lambda value: not value, _where_nonzero)):
            return self.all_of(conditions)
        if term.is_map("and", "or"):
            first, second = (self._solve(x, holds) for x in term.operands)
            if term.is_map("and") == holds:
                return self._common([first, second])
            self.is_exact = False
            return Span(
                _extreme("min", first.low, second.low), _extreme("max", first.high, second.high)
            )
        for name, both in _INEQUALITIES.items():
            if term.is_map(name) and term.operands[0].dtype == np.int32 and both[not holds]:
                difference = _linear(term.operands[0])
                difference.update(_scaled(_linear(term.operands[1]), -1))
                spans = (
                    self._at_least(_scaled(difference, sign), n) for sign, n in both[not holds]
                )
                return self._common(list(spans))
        return self._unknown()

    def _at_least(self, linear: _Linear, least: int) -> Span:
        """Solves `linear >= least`, with every other unknown at one end of its block."""
        slope = linear.pop(self.axis, 0)
        spare: Integer = linear.pop(None, 0) - least
        if abs(slope) != 1:
            return self._unknown()
        for unknown, factor in linear.items():
            value: Integer | None = None
            if isinstance(unknown, LoopAxis):
                block = self.blocks.get(unknown, Span(0, unknown.size))
                value = block.high - 1 if (factor > 0) != self.everywhere else block.low
                self.consulted.add(unknown)
            elif unknown and self.axis not in unknown.axes:
                value = self.scalar(unknown)
                # A length that stands for "no limit" must not wrap round.
                value = None if value is None else lax.clamp(-(2**28), value, 2**28)
            if value is None or (isinstance(unknown, Term) and abs(factor) > 1):
                return self._unknown()
            spare = spare + value * factor
        return Span(-spare, self.axis.size) if slope > 0 else Span(0, spare + 1)
