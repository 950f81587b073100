"""A function from text that nobody has vouched for.

The text is never compiled or executed. Its whole syntax tree is held against an allow-list, and
only then walked, with a bound on the steps and on every number and tuple that it makes.
"""

import ast
import operator
import re
import warnings
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from functools import partial
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

import jax

from ascend_xla_backend.errors import Source
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.vocabulary import METHODS, NAMES, PROPERTIES

FILE = "formula"
MAX_CHARACTERS = 20_000
MAX_DEPTH = 60
MAX_STEPS = 5_000
MAX_INTEGER = 2**31
MAX_ITEMS = 256  # in a tuple, with those that it holds
MAX_ARGUMENTS = 10

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip

Scope = MutableMapping[str, Any]


def parse_formula(text: str) -> Callable[..., Any]:
    """From one `def`, whose body has assignments, inner `def`s and a last `return`."""
    if len(text) > MAX_CHARACTERS:
        raise _refusal(None, f"a text of over {MAX_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text, FILE).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        source = Source(FILE, getattr(error, "lineno", None) or 1)
        message = f"the formula cannot be parsed: {getattr(error, 'msg', 'it is too deep')}."
        raise GateError("formula", message, "Write one Python function.", source) from None
    if stray := next((x for x in body if not isinstance(x, ast.FunctionDef)), None):
        raise _refusal(stray, f"`{type(stray).__name__}` outside its function")
    if len(body) != 1 or not isinstance(definition := body[0], ast.FunctionDef):
        raise _refusal(None, f"{len(body)} functions at its top level")
    _check_function(definition, {}, 0)

    def function(*arguments: Any, **named: Any) -> Any:
        given = _signature(definition).bind(*arguments, **named).args
        return _Walker().call(definition, {}, *given)

    function.__name__, function.__signature__ = definition.name, _signature(definition)  # type: ignore[attr-defined]
    return function


def _signature(definition: ast.FunctionDef) -> Signature:
    names = (x.arg for x in definition.args.args)
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _refusal(node: ast.AST | None, what: str) -> GateError:
    fix = "Use only assignments, the allowed array functions, lax.scan and a last return."
    source = Source(FILE, getattr(node, "lineno", 1))
    return GateError("refused", f"a formula may not have {what}.", fix, source)


def _listed_name(node: ast.expr) -> str | None:
    """Its key in NAMES, however it spells the module."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    dotted = ".".join([node.id, *parts]) if isinstance(node, ast.Name) else ""
    dotted = re.sub(r"^(jax\.numpy|np)\.", "jnp.", dotted).removeprefix("jax.")
    return dotted if dotted in NAMES else None


def _check_function(definition: ast.FunctionDef, outer: dict[str, bool], depth: int) -> None:
    """`outer` says whether each name is a function. One cannot see itself, so none can recur."""
    given, body = definition.args, definition.body
    names = [x.arg for x in given.args]
    extras = given.posonlyargs, given.kwonlyargs, given.defaults, given.vararg, given.kwarg
    notes = [definition.returns, *(x.annotation for x in given.args)]
    if definition.decorator_list or any(extras) or any(notes) or len(set(names)) < len(names):
        raise _refusal(definition, "decorators, annotations, defaults or special parameters")
    known = outer | dict.fromkeys(names, False)
    for statement in body[ast.get_docstring(definition) is not None :]:
        match statement:
            case ast.FunctionDef(name) if name not in known:
                _check_function(statement, known, depth + 1)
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
                raise _refusal(statement, f"this `{type(statement).__name__}` statement")
    raise _refusal(definition, "a function that returns nothing")


def _targets(node: ast.expr, known: dict[str, bool]) -> list[str]:
    if isinstance(node, ast.Tuple):
        return [name for x in node.elts for name in _targets(x, known)]
    if not isinstance(node, ast.Name) or known.get(node.id):
        raise _refusal(node, "an assignment to anything but a variable")
    return [node.id]


def _check(node: ast.expr, known: dict[str, bool], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _refusal(node, f"nesting over {MAX_DEPTH} deep")
    parts: list[ast.expr | None]
    match node:
        case ast.Constant(value) if not isinstance(value, bytes | complex):
            parts = []
        case ast.Name(name) if known.get(name) is False:
            parts = []
        case ast.Attribute() if _listed_name(node) and not _is_function(node):
            parts = []
        case ast.Attribute(value, name) if name in PROPERTIES:
            parts = [value]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            parts = [left, right]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            parts = [operand]
        case ast.Tuple(items) | ast.List(items):
            parts = [*items]
        case ast.Subscript(value, index):
            parts = [value, index]
        case ast.Slice(lower, upper, step):
            parts = [lower, upper, step]
        case ast.Call(_, arguments, named) if all(x.arg for x in named):
            if len(arguments) > MAX_ARGUMENTS:
                raise _refusal(node, f"a call with over {MAX_ARGUMENTS} arguments")
            parts = [*_operands_of_call(node, known), *(x.value for x in named)]
        case ast.Name(name) | ast.Attribute(_, name):
            raise _refusal(node, f"the name `{name[:40]}` here")
        case _:
            raise _refusal(node, f"this `{type(node).__name__}` expression")
    for part in filter(None, parts):
        _check(part, known, depth + 1)


def _is_function(node: ast.expr) -> bool:
    value = NAMES[_listed_name(node) or ""]
    return callable(value) and not isinstance(value, type)


def _operands_of_call(call: ast.Call, known: dict[str, bool]) -> list[ast.expr]:
    """A function is never a value, except as the step of a scan."""
    match call.func, call.args:
        case ast.Name(name), arguments if name in known:
            if known[name]:
                return arguments
        case callee, [ast.Name(step), *rest] if _listed_name(callee) == "lax.scan":
            if known.get(step):
                return rest
        case callee, arguments if _listed_name(callee) not in (None, "lax.scan"):
            return arguments
        case ast.Attribute(array, name), arguments if name in METHODS:
            return [array, *arguments]
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "an expression")
    raise _refusal(call, f"this call of `{name[:40]}`")


def _trampoline(function: Callable[[], Any]) -> Any: return function()  # fmt: skip


def _at_line(node: ast.AST, function: Callable[[], Any]) -> Any:
    """Calls it from a frame that bears the formula's line, for errors and profiles to name."""
    line = getattr(node, "lineno", 1)
    return FunctionType(_trampoline.__code__.replace(co_filename=FILE, co_firstlineno=line), {})(
        function
    )


class _Walker:
    """For trees that have been checked."""

    def __init__(self) -> None:
        self._steps = 0

    def call(self, definition: ast.FunctionDef, outer: Scope, *arguments: Any) -> Any:
        scope: Scope = ChainMap(_signature(definition).bind(*arguments).arguments, outer)
        for statement in definition.body:
            match statement:
                case ast.FunctionDef(name):
                    scope[name] = partial(self.call, statement, scope)
                case ast.Assign([target], value):
                    self._assign(target, self._value(value, scope), scope)
                case ast.AugAssign(target, op, value):
                    combined = ast.copy_location(ast.BinOp(target, op, value), statement)
                    self._assign(target, self._value(combined, scope), scope)
                case ast.Return(ast.expr() as value):
                    return self._value(value, scope)
        raise AssertionError

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
            return
        assert isinstance(target, ast.Tuple)
        if not isinstance(value, tuple | list) or len(value) != len(target.elts):
            raise _refusal(target, f"{len(target.elts)} names for what is not a tuple of so many")
        for each, item in zip(target.elts, value, strict=True):
            self._assign(each, item, scope)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise _refusal(node, f"over {MAX_STEPS:,} steps of work")
        value = self._evaluate(node, scope)
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise _refusal(node, f"a whole number over {MAX_INTEGER:,}")
        if isinstance(value, tuple) and _items(value) > MAX_ITEMS:
            raise _refusal(node, f"a tuple of over {MAX_ITEMS} items")
        return value

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        def each(*nodes: ast.expr | None) -> tuple[Any, ...]:
            return tuple(x and self._value(x, scope) for x in nodes)

        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in scope:
                return scope[name]
            case ast.Name() | ast.Attribute() if listed := _listed_name(node):
                return NAMES[listed]
            case ast.Attribute(value, name):
                return _at_line(node, partial(getattr, _array(node, *each(value)), name))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _operate(node, op, *each(left, right))
            case ast.UnaryOp(op, operand):
                return _operate(node, op, *each(operand))
            case ast.Tuple(items) | ast.List(items):
                return each(*items)
            case ast.Subscript(value, index):
                return _at_line(node, partial(operator.getitem, *each(value, index)))
            case ast.Slice(lower, upper, step):
                return slice(*each(lower, upper, step))
            case ast.Call(callee, arguments, named):
                keywords = {str(x.arg): self._value(x.value, scope) for x in named}
                function, *given = each(callee, *arguments)
                return _at_line(node, partial(function, *given, **keywords))
        raise AssertionError


def _items(value: Any) -> int:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return 1 + sum(map(_items, value)) if isinstance(value, tuple) else 1


def _array(node: ast.expr, value: Any) -> Any:
    if not isinstance(value, jax.Array):
        raise _refusal(node, "an attribute of anything but an array")
    return value


def _operate(node: ast.expr, op: ast.AST, *operands: Any) -> Any:
    """Python's own arithmetic has no bound on its results, so that is kept to plain numbers."""
    joins = isinstance(op, ast.Add) and all(isinstance(x, tuple) for x in operands)
    if not (joins or all(isinstance(x, int | float | jax.Array) for x in operands)):
        raise _refusal(node, "arithmetic on anything but numbers and arrays")
    if isinstance(op, ast.Pow) and all(isinstance(x, int) for x in operands) and operands[1] > 64:
        raise _refusal(node, f"a whole number over {MAX_INTEGER:,}")
    return _at_line(node, partial(_OPERATORS[type(op)], *operands))
