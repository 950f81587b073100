"""A specification's function, loaded and traced."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from ascend_xla_backend import jax_internals
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.operators.formula.parse import parse_formula
from ascend_xla_backend.operators.specification import Specification
from ascend_xla_backend.user_code import blaming_the_function, load_function


@dataclass(frozen=True)
class Maths:
    """`function` takes the specification's inputs in order. `closed` is its jaxpr."""

    function: Callable[..., Any]
    closed: Any

    @cached_property
    def fingerprint(self) -> str:
        """It changes with what is computed, and not with comments or names."""
        text = re.sub(r" at 0x\w+|name=\S+", "", str(self.closed))
        digest = hashlib.sha256(text.encode())
        for constant in _constants(self.closed):
            digest.update(np.asarray(constant).tobytes())
        return digest.hexdigest()

    @property
    def largest(self) -> int:
        """The most elements in any one array."""
        return max(_size(x) for equation, _ in _equations(self.closed) for x in equation.outvars)

    @property
    def work(self) -> int:
        """Elements computed, over all the turns of scans. A small operation counts as 1,000."""
        sizes = ((sum(map(_size, x.outvars)), turns) for x, turns in _equations(self.closed))
        return sum(max(size, 1000) * turns for size, turns in sizes)


def source_file(specification: Specification, folder: Path) -> Path | None:
    """The file that holds the function, if it is named by one. `folder` is the request's."""
    where = (specification.function or "").rpartition(":")[0]
    return folder / where if where.endswith(".py") else None


def function_of(specification: Specification, folder: Path) -> Callable[..., Any]:
    """It takes the inputs in order, or by name."""
    target = specification.function or "the formula"
    if specification.formula is not None:
        original = parse_formula(specification.formula)
    else:
        path = source_file(specification, folder)
        with blaming_the_function(target):
            original = load_function(f"{path}:{target.rpartition(':')[2]}" if path else target)
    names, constants = list(specification.inputs), specification.constants
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def function(*arrays: Any, **named: Any) -> Any:
        return original(**own.bind(*arrays, **named).arguments, **constants)

    try:
        inspect.signature(original).bind(**dict.fromkeys(names), **constants)
    except (TypeError, ValueError) as error:
        raise AscendError(
            f"{target} cannot take {', '.join([*names, *constants])}: {error}. "
            "Name the inputs and constants as its arguments are named."
        ) from None
    function.__name__ = specification.name or getattr(original, "__name__", "operator")
    return function


def trace(specification: Specification, folder: Path) -> Maths:
    function = function_of(specification, folder)
    with blaming_the_function(specification.function or "the formula"):
        closed = jax.make_jaxpr(function)(*(x.type for x in specification.inputs.values()))
    if not closed.eqns or not closed.out_avals:
        raise AscendError("the function computes nothing. Return an array made from its inputs.")
    return Maths(function, closed)


def _size(variable: Any) -> int:
    return prod(getattr(variable.aval, "shape", ()))


def _equations(closed: Any, turns: int = 1) -> Iterator[tuple[Any, int]]:
    for equation in jax_internals.open_jaxpr(closed)[0].eqns:
        yield equation, turns
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, turns * equation.params.get("length", 1))


def _constants(closed: Any) -> Iterator[Any]:
    """A jaxpr's text leaves out its arrays."""
    yield from jax_internals.open_jaxpr(closed)[1]
    for equation, _ in _equations(closed):
        yield from (x.val for x in equation.invars if hasattr(x, "val"))
        yield from (x for param in equation.params.values() for x in getattr(param, "consts", ()))
