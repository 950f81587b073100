"""Writes the grammar of a reply that must have a set form, or must make valid tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.lark import Rules, literal
from ling_jax.chat.messages import Tool, function_of
from ling_jax.chat.schema import Schema
from ling_jax.chat.tool_calls.syntax import ToolSyntax

_GAP = r"/[ \n]{0,2}/"  # the white space allowed between the sections of a reply
_ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # all that the parser's `str.lstrip` removes


@dataclass(frozen=True)
class OutputConstraint:
    """What a reply may be, after its reasoning.

    Attributes:
        schema: The JSON Schema of its content. None allows any text.
        tools: The tools that it may call.
        must_call: It consists of calls, and has no content.
        regex, choice, grammar: What its content must match, be one of, or parse as, if it has no
            schema.
    """

    schema: Schema | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    @property
    def limits_content(self) -> bool:
        """Whether the content is more than free text."""
        return any(x is not None for x in (self.schema, self.regex, self.choice, self.grammar))


def write_grammar(
    constraint: OutputConstraint, chat_format: ChatFormat, state: ReasoningState
) -> str:
    """Returns the grammar of a whole reply, whose reasoning is in `state` when it starts."""
    rules = Rules(chat_format.markers)
    syntax = chat_format.tool_syntax
    calls = _define_calls(constraint.tools, syntax, rules) if syntax and constraint.tools else None
    answer = _define_answer(constraint, chat_format, state, calls, rules)
    reasoning = chat_format.reasoning
    if reasoning is None or state is ReasoningState.CLOSED:
        return rules.source(answer)

    starts = []
    opening = ""
    if state is ReasoningState.OPTIONAL:
        starts.append(answer)
        opening = f"{_GAP} {literal(reasoning.opening)}"
    # This holds each tag that ends the reasoning, and what follows it.
    sequels = {reasoning.closing + chat_format.frame.opening: answer}
    barred = [reasoning.closing]
    if syntax and reasoning.ended_by_call:
        firsts = sorted(syntax.first_characters(constraint.tools)) or [""]
        barred += [syntax.section_opening, *(syntax.opening + first for first in firsts)]
        if calls and not chat_format.frame.opening:
            sequels[syntax.section_opening + syntax.opening] = calls
    for tag, sequel in sequels.items():
        thought = rules.define_tagged("REASONING", f"{opening} {rules.text_before(*barred)}", tag)
        starts.append(f"{thought} {sequel}")
    return rules.source(" | ".join(starts))


def _define_content(constraint: OutputConstraint, rules: Rules) -> str:
    if constraint.schema is not None:
        return rules.define_json(constraint.schema)
    if constraint.regex is not None:
        return rules.define_regex(constraint.regex)
    if constraint.grammar is not None:
        return rules.define_grammar(constraint.grammar)
    return rules.define("choice", " | ".join(map(literal, constraint.choice or ())))


def _define_calls(tools: Sequence[Tool], syntax: ToolSyntax, rules: Rules) -> str:
    """Defines a run of calls, from just after the first call's opening tag."""
    names = [rules.define("call", syntax.write_rule(function_of(tool), rules)) for tool in tools]
    call = " | ".join(names)
    opening = rules.define_tagged("NEXT_CALL", _GAP, syntax.opening)
    closing = rules.tag(syntax.section_closing)
    return rules.define("calls", f"({call}) ({opening} ({call}))* {closing}")


def _define_answer(
    constraint: OutputConstraint,
    chat_format: ChatFormat,
    state: ReasoningState,
    calls: str | None,
    rules: Rules,
) -> str:
    """Defines what follows the reasoning: content, tool calls, or prose and then tool calls."""
    syntax = chat_format.tool_syntax
    frame = chat_format.frame
    closing = rules.tag(frame.closing)
    options = []
    before_calls = _GAP
    if constraint.must_call:
        assert calls, "a call can be required only where there are tools and a syntax for them"
    elif not constraint.limits_content:
        before_calls = rules.define("PROSE", _prose(chat_format, state, rules))
        options.append(f"{before_calls}? {closing}")
    elif state is ReasoningState.CLOSED:
        options.append(f"{_define_content(constraint, rules)} {closing}")
    else:
        gap = rules.define("GAP", _GAP)
        options.append(f"{gap}? {_define_content(constraint, rules)} {closing}")
    if syntax and calls:
        tag = frame.closing + syntax.section_opening + syntax.opening
        opening = rules.define_tagged("FIRST_CALL", before_calls, tag)
        options.append(f"{opening} {calls}")
    return rules.define("answer", f"({' | '.join(options)}) {rules.tag(frame.ending)}")


def _prose(chat_format: ChatFormat, state: ReasoningState, rules: Rules) -> str:
    """Returns an expression for free text in which the parser finds no call and no reasoning."""
    syntax = chat_format.tool_syntax
    prose = rules.text_before(syntax.section_opening, syntax.opening) if syntax else "ANY"
    if chat_format.reasoning and state is ReasoningState.OPTIONAL:
        return f"{prose} & ~({_ANY_SPACE} {literal(chat_format.reasoning.opening)} ANY)"
    return prose
