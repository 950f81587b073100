"""A specification's function, loaded and traced."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Var
from jax.typing import ArrayLike

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.jaxprs import equations, nested_jaxprs
from ascend_xla_backend.operators.formula.parse import parse_formula
from ascend_xla_backend.operators.specification import Specification
from ascend_xla_backend.user_code import blaming_the_function, load_function


@dataclass(frozen=True)
class Maths:
    """An operator's function, which takes the inputs in order, and its jaxpr."""

    function: Function
    closed: ClosedJaxpr

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with what is computed, and not with comments or names."""
        text = re.sub(r" at 0x\w+|name=\S+", "", str(self.closed))
        digest = hashlib.sha256(text.encode())
        for constant in _constants(self.closed):
            digest.update(np.asarray(constant).tobytes())
        return digest.hexdigest()

    @property
    def largest(self) -> int:
        """The most elements in any one array."""
        return max(_size(x) for equation, _ in equations(self.closed) for x in equation.outvars)

    @property
    def work(self) -> int:
        """The elements computed, over all iterations. A small operation counts as 1,000."""
        sizes = ((sum(map(_size, x.outvars)), repeats) for x, repeats in equations(self.closed))
        return sum(max(size, 1000) * repeats for size, repeats in sizes)


def source_file(specification: Specification, folder: Path) -> Path | None:
    """Returns the file that holds the function, if there is one. `folder` is the request's."""
    where = (specification.function or "").rpartition(":")[0]
    return folder / where if where.endswith(".py") else None


def function_of(specification: Specification, folder: Path) -> Function:
    """Loads a specification's function. It takes inputs in order or by name."""
    target = specification.function or "the formula"
    if specification.formula is not None:
        original = parse_formula(specification.formula)
    else:
        path = source_file(specification, folder)
        with blaming_the_function(target):
            original = load_function(f"{path}:{target.rpartition(':')[2]}" if path else target)
    names = list(specification.inputs)
    constants = specification.constants
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def function(*arrays: PyTree, **named: PyTree) -> PyTree:
        return original(**own.bind(*arrays, **named).arguments, **constants)

    try:
        inspect.signature(original).bind(**dict.fromkeys(names), **constants)
    except (TypeError, ValueError) as error:
        raise AscendError(
            f"{target} cannot take {', '.join([*names, *constants])}: {error}.",
            fix="Name the inputs and constants as its arguments are named.",
        ) from None
    function.__name__ = specification.name or getattr(original, "__name__", "operator")
    return function


def trace(specification: Specification, folder: Path) -> Maths:
    """Loads a specification's function, and traces it at its inputs' types."""
    function = function_of(specification, folder)
    with blaming_the_function(specification.function or "the formula"):
        closed = jax.make_jaxpr(function)(*(x.type for x in specification.inputs.values()))
    if not closed.eqns or not closed.out_avals:
        raise AscendError(
            "the function computes nothing.", fix="Return an array made from its inputs."
        )
    return Maths(function, closed)


def _size(variable: Var) -> int:
    return prod(getattr(variable.aval, "shape", ()))


def _constants(closed: ClosedJaxpr) -> Iterator[ArrayLike]:
    """Yields the arrays in a jaxpr, which its text leaves out."""
    _, constants = jax_internals.open_jaxpr(closed)
    yield from constants
    for equation, _ in equations(closed):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for nested in nested_jaxprs(equation):
            _, constants = jax_internals.open_jaxpr(nested)
            yield from constants
