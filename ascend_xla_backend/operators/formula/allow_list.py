"""Refuses a syntax tree that has anything unlisted, before any of it is evaluated."""

import ast
import re

from ascend_xla_backend.errors import Source
from ascend_xla_backend.operators.formula.vocabulary import METHODS, NAMES, OPERATORS, PROPERTIES
from ascend_xla_backend.operators.gate import GateError

FILE = "formula"
MAX_DEPTH = 60
MAX_ARGUMENTS = 10


def refusal(node: ast.AST | None, what: str) -> GateError:
    """Returns the error for a formula that has `what` at a node."""
    fix = "Use only assignments, the allowed array functions, lax.scan and a last return."
    source = Source(FILE, getattr(node, "lineno", 1))
    return GateError("refused", f"a formula may not have {what}.", fix, source)


def listed_name(node: ast.expr) -> str | None:
    """Returns a name's key in NAMES, however it spells the module."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    dotted = ".".join([node.id, *parts]) if isinstance(node, ast.Name) else ""
    dotted = re.sub(r"^(jax\.numpy|np)\.", "jnp.", dotted).removeprefix("jax.")
    return dotted if dotted in NAMES else None


def check_function(definition: ast.FunctionDef, outer: dict[str, bool], depth: int) -> None:
    """Refuses a function that has anything unlisted.

    `outer` says whether each name is a function. One cannot see itself, so none can recur.
    """
    given = definition.args
    body = definition.body
    names = [x.arg for x in given.args]
    extras = given.posonlyargs, given.kwonlyargs, given.defaults, given.vararg, given.kwarg
    notes = [definition.returns, *(x.annotation for x in given.args)]
    if definition.decorator_list or any(extras) or any(notes) or len(set(names)) < len(names):
        raise refusal(definition, "decorators, annotations, defaults or special parameters")
    known = outer | dict.fromkeys(names, False)
    for statement in body[ast.get_docstring(definition) is not None :]:
        match statement:
            case ast.FunctionDef(name) if name not in known and name not in NAMES:
                check_function(statement, known, depth + 1)
                known[name] = True
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                if isinstance(statement, ast.AugAssign):
                    value = ast.copy_location(ast.BinOp(target, statement.op, value), statement)
                _check(value, known, depth + 1)
                known |= dict.fromkeys(_targets(target, known), False)
            case ast.Return(ast.expr() as value) if statement is body[-1]:
                _check(value, known, depth + 1)
                return
            case _:
                raise refusal(statement, f"this `{type(statement).__name__}` statement")
    raise refusal(definition, "a function that returns nothing")


def _targets(node: ast.expr, known: dict[str, bool]) -> list[str]:
    if isinstance(node, ast.Tuple):
        return [name for x in node.elts for name in _targets(x, known)]
    if not isinstance(node, ast.Name) or known.get(node.id):
        raise refusal(node, "an assignment to anything but a variable")
    return [node.id]


def _check(node: ast.expr, known: dict[str, bool], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise refusal(node, f"nesting over {MAX_DEPTH} deep")
    parts: list[ast.expr | None]
    match node:
        case ast.Constant(value) if not isinstance(value, bytes | complex):
            parts = []
        case ast.Name(name) if known.get(name) is False:
            parts = []
        case ast.Attribute() if listed_name(node) and not _is_function(node):
            parts = []
        case ast.Attribute(value, name) if name in PROPERTIES:
            parts = [value]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            parts = [left, right]
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            parts = [operand]
        case ast.Tuple(items) | ast.List(items):
            parts = [*items]
        case ast.Subscript(value, index):
            parts = [value, index]
        case ast.Slice(lower, upper, step):
            parts = [lower, upper, step]
        case ast.Call(_, arguments, named) if all(x.arg for x in named):
            if len(arguments) > MAX_ARGUMENTS:
                raise refusal(node, f"a call with over {MAX_ARGUMENTS} arguments")
            parts = [*_operands_of_call(node, known), *(x.value for x in named)]
        case ast.Name(name) | ast.Attribute(_, name):
            raise refusal(node, f"the name `{name[:40]}` here")
        case _:
            raise refusal(node, f"this `{type(node).__name__}` expression")
    for part in filter(None, parts):
        _check(part, known, depth + 1)


def _is_function(node: ast.expr) -> bool:
    value = NAMES[listed_name(node) or ""]
    return callable(value) and not isinstance(value, type)


def _operands_of_call(call: ast.Call, known: dict[str, bool]) -> list[ast.expr]:
    """Returns a listed call's operands. A function is a value only as the step of a scan."""
    match call.func, call.args:
        case ast.Name(name), arguments if name in known:
            if known[name]:
                return arguments
        case callee, [ast.Name(step), *rest] if listed_name(callee) == "lax.scan":
            if known.get(step):
                return rest
        case callee, arguments if listed_name(callee) not in (None, "lax.scan"):
            return arguments
        case ast.Attribute(array, name), arguments if name in METHODS:
            return [array, *arguments]
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "an expression")
    raise refusal(call, f"this call of `{name[:40]}`")
