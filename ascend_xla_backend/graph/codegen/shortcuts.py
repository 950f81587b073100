"""Recognises terms that the vector unit can compute in a cheaper way than they are written."""

import numpy as np

from ascend_xla_backend.graph.ir.builder import compute_dtype
from ascend_xla_backend.graph.ir.terms import (
    ConstantTerm,
    MapTerm,
    PositionTerm,
    Term,
)


def kept_case(term: MapTerm) -> int | None:
    """Returns the number of a select's operand, if it chooses between that and 32 zero bits."""
    is_select = term.is_map("select_n") and term.operands[0].dtype == np.bool_
    if is_select and len(term.operands) == 3 and compute_dtype(term.dtype).itemsize == 4:
        for number, case in enumerate(term.operands[1:]):
            if isinstance(case, ConstantTerm) and not any(case.value.tobytes()):
                return 2 - number
    return None


def magnitude(term: Term) -> float:
    """Returns a bound on the size of an integer term's values."""
    if term.dtype == np.bool_:
        return 1
    if term.dtype != np.int32:
        return np.inf
    if isinstance(term, ConstantTerm):
        return abs(float(term.value))
    if isinstance(term, PositionTerm):
        position = term.position
        return abs(position.offset) + sum(axis.size * stride for axis, stride in position.strides)
    if term.is_map("select_n", "convert"):
        return max(map(magnitude, term.operands))
    return np.inf
