"""A formula's text as a function."""

import ast
import warnings

from ascend_xla_backend.errors import Source
from ascend_xla_backend.jax_types import Function, PyTree
from ascend_xla_backend.operators.formula.allow_list import FILE, check_function, refusal
from ascend_xla_backend.operators.formula.walk import Walker, bounded_work, signature
from ascend_xla_backend.operators.gate import GateError

MAX_CHARACTERS = 20_000


def parse_formula(text: str) -> Function:
    """Makes a function from one `def`, which has assignments, inner `def`s and a last `return`."""
    if len(text) > MAX_CHARACTERS:
        raise refusal(None, f"a text of over {MAX_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text, FILE).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        source = Source(FILE, getattr(error, "lineno", None) or 1)
        message = f"the formula cannot be parsed: {getattr(error, 'msg', 'it is too deep')}."
        raise GateError("formula", message, "Write one Python function.", source) from None
    if stray := next((x for x in body if not isinstance(x, ast.FunctionDef)), None):
        raise refusal(stray, f"`{type(stray).__name__}` outside its function")
    if len(body) != 1 or not isinstance(definition := body[0], ast.FunctionDef):
        raise refusal(None, f"{len(body)} functions at its top level")
    check_function(definition, {}, 0)

    def function(*arguments: PyTree, **named: PyTree) -> PyTree:
        given = signature(definition).bind(*arguments, **named).args
        with bounded_work(definition):
            return Walker().call(definition, {}, *given)

    function.__name__ = definition.name
    vars(function)["__signature__"] = signature(definition)
    return function
