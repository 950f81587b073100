"""Says what a generated kernel is for: its name, and the operation that it stands for."""

from math import prod

from ascend_xla_backend.graph.ir.terms import LoadTerm, LookupTerm, LoopNest, Term
from ascend_xla_backend.jaxprs import Operation

MAX_NAMED = 3  # operations in a kernel's name


def _weight(term: Term) -> tuple[bool, int]:
    """Ranks reductions, matmuls and gathers above the rest, and then by their size."""
    is_notable = term.is_costly or isinstance(term, LoadTerm | LookupTerm)
    bound = () if isinstance(term, LookupTerm) else term.bound
    return is_notable, prod(axis.size for axis in term.axes + bound)


def principal_operation(nest: LoopNest) -> Operation:
    """Returns a kernel's update, or else its costliest operation, or else its last."""
    notable = [
        term
        for term in reversed(nest.terms)
        if term.node.operands and term.operands and _weight(term)[0]
    ]
    if nest.updates or not notable:
        return nest.stores[-1].access.node.operation
    return max(notable, key=_weight).node.operation


def name_of(nest: LoopNest) -> str:
    """Returns the names of a kernel's chief operations, in the order in which it does them."""
    work = [term for term in nest.terms if term.operands and term.node.operands]
    work = [term for term in work if not term.is_map("convert", "copy")]
    if nest.updates:
        names = [principal_operation(nest).name]
    else:
        ranked = (term.node.operation.name for term in sorted(work, key=_weight)[::-1])
        chosen = list(dict.fromkeys(ranked))[:MAX_NAMED]
        in_order = dict.fromkeys(term.node.operation.name for term in work)
        names = [name for name in in_order if name in chosen]
    name = "_".join(names) or nest.stores[-1].access.node.operation.name
    return "fused_" + ("fill" if name == Operation().name else name.replace("-", "_"))
