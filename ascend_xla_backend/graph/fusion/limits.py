"""Materialises what one kernel could fuse only with far too much code, or far too slowly."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import prod

from ascend_xla_backend.graph.fusion.term_maker import MustMaterialise
from ascend_xla_backend.graph.ir.affine import LoopAxis
from ascend_xla_backend.graph.ir.nodes import (
    Node,
)
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    DotTerm,
    LoadTerm,
    LookupTerm,
    LoopNest,
    Term,
    topological_order,
)

MAX_ROWS = 16  # that one block loads by their addresses, since each has code of its own
MANY_ROWS = 512  # of all the blocks together
MAX_CARRIED = 2**17  # elements of a value that one core computes in each iteration of a scan
MAX_STREAMED = 2**20  # the same, of what it only loads


def volume(axes: Iterable[LoopAxis]) -> int:
    return prod(axis.size for axis in axes)


def limit_matmuls(nest: LoopNest, stored: Collection[Node]) -> None:
    """Breaks a chain of three matmuls at its smaller link. No one tiling suits all three."""
    chains: dict[Term, list[DotTerm]] = {}  # the longest that leads to each term
    for term in nest.terms:
        chain = max((chains[x] for x in term.operands), key=len, default=[])
        if isinstance(term, DotTerm) and not term.node.scan:
            links = [x.node for x in chain if x.node not in stored]
            if len(links) > 1:
                raise MustMaterialise(min(links, key=lambda node: node.size))
            chain = [*chain, term]
        chains[term] = chain


def limit_rows(nest: LoopNest, stored: Collection[Node]) -> None:
    """Materialises a gather if its user needs many of its rows in one block."""
    for user in nest.terms if nest.rows else ():
        for operand in user.operands:
            for together in _needed_together(nest, user, operand):
                for load in topological_order([operand]):
                    if not isinstance(load, LoadTerm) or load.node in stored:
                        continue
                    rows = together.intersection(load.access.rows)
                    # A matmul can take one point at a time of an axis, if it has another.
                    is_narrow = not isinstance(user, DotTerm) or volume(together - rows) < MAX_ROWS
                    if volume(rows) > MAX_ROWS and is_narrow:
                        raise MustMaterialise(load.node)


def _needed_together(nest: LoopNest, user: Term, operand: Term) -> list[set[LoopAxis]]:
    """Returns the sets of an operand's axes of which its user cannot take one point at a time."""
    sets = []
    if isinstance(user, DotTerm):
        left, right = (set(x.axes) for x in user.operands)
        sets += [(left ^ right).intersection(operand.axes), set(user.bound)]
    elif isinstance(user, AlongTerm | LookupTerm):
        sets.append(set(user.bound))
    if nest.recurrence:
        sets.append(set(operand.axes) - {*nest.parallel, nest.recurrence.time})
    return sets


def store_addresses(nest: LoopNest, stored: Collection[Node]) -> None:
    """Materialises many addresses that take vector work, which a few rows at a time do slowly."""
    addresses = [term for load in nest.terms_of(LoadTerm) for term in load.operands]
    addresses += [term for update in nest.updates for term in update.terms[1:]]
    for term in addresses:
        if volume(term.axes) <= MANY_ROWS or term.node.scan or term.node in stored:
            continue
        if any(x.is_costly or isinstance(x, LookupTerm) for x in topological_order([term])):
            raise MustMaterialise(term.node)


def limit_scans(nests: Sequence[LoopNest]) -> None:
    """Refuses a scan of which each iteration is work enough for all the cores."""
    for nest in nests:
        if loop := nest.recurrence:
            for term in nest.terms:
                held = volume(set(term.axes) - {*nest.parallel, loop.time})
                if held > (MAX_STREAMED if isinstance(term, LoadTerm) else MAX_CARRIED):
                    raise MustMaterialise(replace(term.node, scan=loop.scan))
