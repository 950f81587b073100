"""What a kernel computes, in index notation: each term is a value for every point of its axes.

Transposes, broadcasts, slices and reshapes are gone: they have become the indices of loads.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ascend_xla_backend.graph.ir.affine import Axis, Index
from ascend_xla_backend.graph.ir.nodes import Node, Scan

TermKind = Literal[
    "load",  # attribute: an Access
    "state",  # attribute: an Access to a carry
    "constant",
    "position",  # attribute: an Affine
    "map",  # attribute: an Elementwise
    "choose",  # attribute: (axis, the range of it that each operand fills)
    "reduce",  # attribute: a name in COMBINATIONS
    "dot",
    "along",  # attribute: (function, the result's axis)
]


@dataclass(frozen=True)
class Access:
    """Elements of a stored node, seen in `shape`."""

    node: Node
    shape: tuple[int, ...]
    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """It varies along `axes`, and consumes its operands' `bound` axes."""

    kind: TermKind
    operands: tuple["Term", ...]
    axes: tuple[Axis, ...]
    bound: tuple[Axis, ...]
    dtype: np.dtype
    attribute: Any
    node: Node

    @property
    def name(self) -> str:
        """Of its function, for a map or a reduction."""
        return self.attribute.name if self.kind == "map" else self.attribute

    def is_map(self, *names: str) -> bool:
        return self.kind == "map" and self.name in names


@dataclass(frozen=True)
class Store:
    access: Access
    value: Term


@dataclass(frozen=True)
class Recurrence:
    """A scan as a loop along `time`: the stores to its carries before it, and in each turn."""

    scan: Scan
    time: Axis
    initial: tuple[Store, ...]
    updates: tuple[Store, ...]


@dataclass(frozen=True)
class Nest:
    """One kernel. Its `parallel` axes may be dealt out to the cores."""

    stores: tuple[Store, ...]
    recurrence: Recurrence | None
    parallel: tuple[Axis, ...]

    @property
    def all_stores(self) -> tuple[Store, ...]:
        loop = self.recurrence
        return self.stores + (loop.initial + loop.updates if loop else ())

    @cached_property
    def terms(self) -> list[Term]:
        return below(store.value for store in self.all_stores)

    def of_kind(self, *kinds: TermKind) -> list[Term]:
        return [term for term in self.terms if term.kind in kinds]


def below(terms: Iterable[Term]) -> list[Term]:
    """Them and all that they are made from, each after its operands."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for operand in term.operands:
                visit(operand)
            found[term] = None

    for term in terms:
        visit(term)
    return list(found)


def distinct(*groups: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def without_casts(term: Term) -> Term:
    """Those between floating-point types."""
    while term.is_map("convert", "copy") and term.operands[0].dtype.kind not in "iub":
        if term.dtype.kind in "iub":
            break
        [term] = term.operands
    return term


def peak_of(weights: Term, bound: Sequence[Axis]) -> Term | None:
    """The maximum in exp(x - max(x)), if `weights` is that. A sum of those needs only one pass."""
    weights = without_casts(weights)
    if not (weights.is_map("exp") and weights.operands[0].is_map("sub")):
        return None
    x, peak = weights.operands[0].operands
    peak = peak.operands[0] if peak.is_map("copy") else peak
    is_peak = (peak.kind, peak.attribute, peak.operands) == ("reduce", "max", (x,))
    return peak if is_peak and peak.bound == tuple(bound) and len(bound) == 1 else None
