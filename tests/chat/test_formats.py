"""Qwen3's chat format and the plain one."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax import ToolCall
from ling_jax.chat.constraint import OutputConstraint, write_grammar
from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.models.qwen3.chat import CHAT_FORMAT as QWEN3
from tests.chat.test_grammar import SCHEMA, TOOLS, matches, random_text
from tests.chat.test_reply import NAMES, VALUES, cut, parse_with

OPEN, OPTIONAL, CLOSED = ReasoningState
CALL = '<tool_call>\n{"name": "f2", "arguments": {}}\n</tool_call>'


def parse(pieces, state=OPTIONAL):
    return parse_with(ReplyParser(QWEN3, state, TOOLS), pieces)


def test_the_prompts_ending_says_who_opens_the_reasoning():
    endings = ["assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"]
    assert [QWEN3.reasoning_after(ending) for ending in endings] == [OPTIONAL, OPEN, CLOSED]
    assert {ChatFormat().reasoning_after(ending) for ending in endings} == {CLOSED}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\nUse <tool_call>.\n</think>\n\nYes", ("Use <tool_call>.", "Yes", [])),
        ("Write <think> first.", ("", "Write <think> first.", [])),
        ("<thin", ("", "<thin", [])),
        (CALL, ("", "", [ToolCall("f2", {})])),
    ],
)
def test_only_the_start_of_a_reply_opens_the_reasoning(text, expected):
    assert parse([text]) == parse(text) == expected


@pytest.mark.parametrize(
    "body", ["[]", '{"name": "f}', '{"name": 1}', '{"name": "f", "parameters": {"n": 3}}']
)
def test_a_malformed_json_call_is_kept_as_content(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse([text]) == ("", text, [])


@given(st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), max_size=2), st.data())
def test_json_calls_parse_back_however_they_are_cut(calls, data):
    text = "<think>\nHmm.\n</think>\n\nWell."
    for name, arguments in calls.items():
        text += f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    assert parse(cut(text, data)) == ("Hmm.", "Well.", [ToolCall(*x) for x in calls.items()])


@pytest.mark.parametrize("state", ReasoningState)
def test_a_forced_json_call_always_parses_and_fits_its_schema(state):
    source = write_grammar(OutputConstraint(tools=TOOLS, must_call=True), QWEN3, state)
    for seed in range(15):
        _, content, calls = parse([random_text(source, seed)], state)
        assert calls and not content
        for call in calls:
            jsonschema.validate(call.arguments, SCHEMA if call.name == "f" else {"const": {}})


def test_a_grammar_lets_the_model_open_its_reasoning_or_skip_it():
    typed = write_grammar(OutputConstraint({"type": "integer"}), QWEN3, OPTIONAL)
    assert matches(typed, "<think>\nHmm.\n</think>\n\n12") and matches(typed, "12")
    assert not matches(typed, "<think>Hmm.</think>No") and not matches(typed, "Hmm.</think>12")
    strict = write_grammar(OutputConstraint(tools=TOOLS), QWEN3, OPTIONAL)
    assert matches(strict, f"<think><tool_call>?</think>Well.\n{CALL}") and matches(strict, "1 < 2")
    assert not matches(strict, "<think>Hmm.") and not matches(strict, CALL.replace("f2", "g"))


def test_the_plain_format_parses_no_tag_and_still_enforces_a_schema():
    text = f"<think>a</think>{CALL}"
    assert parse_with(ReplyParser(ChatFormat(), CLOSED), text) == ("", text, [])
    source = write_grammar(OutputConstraint(SCHEMA), ChatFormat(), CLOSED)
    jsonschema.validate(json.loads(random_text(source, seed=0)), SCHEMA)
