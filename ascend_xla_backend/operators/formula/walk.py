"""Evaluates a syntax tree that has been checked, within bounds."""

import ast
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from inspect import Parameter, Signature
from itertools import count
from types import FrameType, FunctionType
from typing import Any

import jax

from ascend_xla_backend.operators.formula.allow_list import FILE, listed_name, refusal
from ascend_xla_backend.operators.formula.vocabulary import NAMES, OPERATORS

MAX_STEPS = 5_000
MAX_INTEGER = 2**31
MAX_ITEMS = 256  # in a tuple, with those that it holds
MAX_EVENTS = 10**7  # calls and returns inside JAX, which take some seconds

Scope = MutableMapping[str, Any]


class _Exhausted(BaseException):
    """Ends a trace that is too long. It is not an Exception, which a library might catch."""


@contextmanager
def bounded_work(definition: ast.FunctionDef) -> Iterator[None]:
    """Limits the work inside, since a listed function can loop for hours on a vast shape."""
    events = count()
    outer = sys.getprofile()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if next(events) > MAX_EVENTS or (event == "call" and _takes_apart_too_much(frame)):
            raise _Exhausted

    sys.setprofile(watch)
    try:
        yield
    except _Exhausted:
        raise refusal(definition, "so much work to trace") from None
    finally:
        sys.setprofile(outer)


def _takes_apart_too_much(frame: FrameType) -> bool:
    """Newer JAX makes all of an array's rows in one step, which would fill memory unseen."""
    if frame.f_code.co_name != "__iter__":
        return False
    array = frame.f_locals.get("self")
    return isinstance(array, jax.Array) and array.ndim > 0 and array.shape[0] > MAX_STEPS


def signature(definition: ast.FunctionDef) -> Signature:
    names = (x.arg for x in definition.args.args)
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _trampoline(function: Callable[[], Any]) -> Any: return function()  # fmt: skip


def _at_line(node: ast.AST, function: Callable[[], Any]) -> Any:
    """Calls a function from a frame with the formula's line, for errors and profiles to name."""
    line = getattr(node, "lineno", 1)
    return FunctionType(_trampoline.__code__.replace(co_filename=FILE, co_firstlineno=line), {})(
        function
    )


class Walker:
    """Interprets a checked formula, counting its steps."""

    def __init__(self) -> None:
        self._steps = 0

    def call(self, definition: ast.FunctionDef, outer: Scope, *arguments: Any) -> Any:
        scope: Scope = ChainMap(signature(definition).bind(*arguments).arguments, outer)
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
            raise refusal(target, f"{len(target.elts)} names for what is not a tuple of so many")
        for each, item in zip(target.elts, value, strict=True):
            self._assign(each, item, scope)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise refusal(node, f"over {MAX_STEPS:,} steps of work")
        value = self._evaluate(node, scope)
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise refusal(node, f"a whole number over {MAX_INTEGER:,}")
        if isinstance(value, tuple) and _items(value) > MAX_ITEMS:
            raise refusal(node, f"a tuple of over {MAX_ITEMS} items")
        return value

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        def each(*nodes: ast.expr | None) -> tuple[Any, ...]:
            return tuple(x and self._value(x, scope) for x in nodes)

        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in scope:
                return scope[name]
            case ast.Name() | ast.Attribute() if listed := listed_name(node):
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
        raise refusal(node, "an attribute of anything but an array")
    return value


def _operate(node: ast.expr, op: ast.AST, *operands: Any) -> Any:
    """Applies an operator, but only to numbers and arrays: Python's own results have no bound."""
    joins = isinstance(op, ast.Add) and all(isinstance(x, tuple) for x in operands)
    if not (joins or all(isinstance(x, int | float | jax.Array) for x in operands)):
        raise refusal(node, "arithmetic on anything but numbers and arrays")
    if isinstance(op, ast.Pow) and all(isinstance(x, int) for x in operands) and operands[1] > 64:
        raise refusal(node, f"a whole number over {MAX_INTEGER:,}")
    return _at_line(node, partial(OPERATORS[type(op)], *operands))
