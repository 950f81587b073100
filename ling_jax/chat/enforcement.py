"""Compiles a reply's constraint to a grammar, within limits, and finds the tool to blame."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ling_jax.chat.constraint import OutputConstraint, write_grammar
from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.grammar import Grammar, Vocabulary
from ling_jax.chat.messages import Function, Tool, function_of
from ling_jax.chat.schema import Schema, alternatives, listed
from ling_jax.errors import LingError

# Compiling takes a time that grows with the square of one object's optional properties.
MAX_OBJECT_PROPERTIES = 1000
MAX_PROPERTIES = 5000
MAX_SCHEMA_VALUES = 100_000
_MOST_CHECKED_ALONE = 64  # arguments of a tool that cannot be enforced as a whole


def compile_constraint(
    constraint: OutputConstraint,
    chat_format: ChatFormat,
    state: ReasoningState,
    vocabulary: Vocabulary,
) -> Grammar:
    """Returns the grammar of a reply. A tool that is not strict is enforced as far as it can be."""

    def compiled(constraint: OutputConstraint, state: ReasoningState) -> Grammar:
        return vocabulary.compile(write_grammar(constraint, chat_format, state))

    def find_fault(function: Function) -> LingError | None:
        alone = OutputConstraint(tools=[function], must_call=True)
        try:
            vocabulary.check(write_grammar(alone, chat_format, ReasoningState.CLOSED))
        except LingError as error:
            return error
        return None

    _check_size(constraint)
    try:
        return compiled(constraint, state)
    except LingError:
        if not constraint.tools:
            raise
    tools = [_enforceable(function_of(tool), find_fault) for tool in constraint.tools]
    callable_tools = [tool for tool in tools if tool]
    if constraint.must_call and not callable_tools:
        raise _blame(function_of(constraint.tools[0]), find_fault)
    return compiled(replace(constraint, tools=callable_tools), state)


_FaultFinder = Callable[[Function], LingError | None]


def _enforceable(function: Function, find_fault: _FaultFinder) -> Tool | None:
    """Returns a tool without what cannot be enforced, or None if no call of it can be written."""
    if not find_fault(function):
        return function
    if function.get("strict"):
        raise _blame(function, find_fault)
    root = function.get("parameters")
    branches = alternatives(root, root)
    properties: dict[str, object] = {}
    for branch in branches:
        if isinstance(declared := branch.get("properties"), Mapping):
            properties |= declared
    definitions = {
        x: root[x] for x in ("$defs", "definitions") if isinstance(root, Mapping) and x in root
    }

    def with_properties(properties: Mapping[str, object], **more: object) -> Function:
        return {"name": function["name"], "parameters": {"properties": properties, **more}}

    is_one_object = len(branches) == 1
    kept: dict[str, object] = {key: {} for key in properties}
    if is_one_object and len(properties) <= _MOST_CHECKED_ALONE:
        for key, schema in properties.items():
            if not find_fault(with_properties({key: schema}, required=[key], **definitions)):
                kept[key] = schema
    required = (
        [x for x in listed(branches[0], "required") if isinstance(x, str)] if is_one_object else []
    )
    attempts = (with_properties(kept, required=required, **definitions), with_properties({}))
    return next((attempt for attempt in attempts if not find_fault(attempt)), None)


def _blame(function: Function, find_fault: _FaultFinder) -> LingError:
    return LingError(f"The tool {function['name']!r:.60}: {find_fault(function)}")


def _check_size(constraint: OutputConstraint) -> None:
    """Refuses schemas that would take long to compile. It stops counting at the limits."""
    schemas: list[tuple[str, Schema | None]] = [("The JSON schema", constraint.schema)]
    for function in map(function_of, constraint.tools):
        schemas.append((f"The tool {function['name']!r:.60}", function.get("parameters")))
    values = 0
    properties = 0
    for owner, schema in schemas:
        pending: list[object] = [schema]
        while pending:
            node = pending.pop()
            if isinstance(node, Mapping):
                counted = (node.get("properties"), node.get("required"))
                count = max(len(x) if isinstance(x, Mapping | list) else 0 for x in counted)
                properties += count
                _check_limit(owner, count, MAX_OBJECT_PROPERTIES, "properties in one object")
                _check_limit(owner, properties, MAX_PROPERTIES, "properties in all")
            if isinstance(node, Mapping | list | tuple):
                values += len(node)
                _check_limit(owner, values, MAX_SCHEMA_VALUES, "JSON values in all")
                pending += node.values() if isinstance(node, Mapping) else node


def _check_limit(owner: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LingError(
            f"{owner} passes the limit of {limit:,} {what}, for schemas that are enforced. "
            "Simplify it."
        )
