"""A call's arguments are given out while they are written, in every syntax."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_jax import ToolCall
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.tool_calls.streaming import ArgumentDelta, CallStart
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from tests.chat import test_family_replies as families
from tests.chat.test_reply import KINDS, NAMES, cut


def ling_calls(calls):
    text = ""
    for name, arguments in calls:
        text += f"<tool_call>{name}\n"
        for key, value in arguments.items():
            written = value if isinstance(value, str) else json.dumps(value)
            text += f"<arg_key>{key}</arg_key>\n<arg_value>{written}</arg_value>"
        text += "\n</tool_call>"
    return text


FORMATS = families.FORMATS | {"ling3": LING}
WRITERS = families.WRITERS | {"ling3": ling_calls}
VALUES = families.VALUES | st.sampled_from(["🙂\t", "a </arg_value> b"])
TOOLS = [{"name": "f", "parameters": {"properties": {"code": {"type": "string"}}}}]


def streaming_parser(family, tools=TOOLS):
    return ReplyParser(FORMATS[family], ReasoningState.CLOSED, tools, streams_arguments=True)


def streamed(parser, pieces):
    """Returns each call's name and joined text, and the parsed calls."""
    parts = [part for piece in pieces for part in parser.push(piece)]
    calls = []
    for part in parts:
        if isinstance(part, CallStart):
            calls.append([part.name, ""])
        elif isinstance(part, ArgumentDelta):
            calls[-1][1] += part.text
    return calls, [part for part in parts if isinstance(part, ToolCall)]


@pytest.mark.parametrize("family", FORMATS)
@settings(max_examples=25)
@given(st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), max_size=2), st.data())
def test_the_pieces_join_into_the_calls_json_wherever_the_text_is_cut(family, calls, data):
    tools = []
    for name, arguments in calls.items():
        types = {key: {"type": KINDS.get(type(x), "null")} for key, x in arguments.items()}
        tools.append({"name": name, "parameters": {"properties": types}})
    text = WRITERS[family](calls.items())
    expected = [[name, json.dumps(x, ensure_ascii=False)] for name, x in calls.items()]
    for pieces in (text, cut(text, data)):
        assert streamed(streaming_parser(family, tools), pieces)[0] == expected


@pytest.mark.parametrize("family", FORMATS)
def test_a_string_arrives_before_it_has_ended(family):
    start, _, _ = WRITERS[family]([("f", {"n": 1, "code": "print(1)"})]).partition(")")
    assert streamed(streaming_parser(family), start) == ([["f", '{"n": 1, "code": "print(1']], [])


@pytest.mark.parametrize("family", FORMATS)
def test_a_repeated_key_has_the_same_value_as_in_the_parsed_call(family):
    text = WRITERS[family]([("f", {"code": "a", "twin": "b", "n": 1})]).replace("twin", "code")
    [(_, joined)], [call] = streamed(streaming_parser(family), text)
    assert json.loads(joined) == call.arguments == {"code": "b", "n": 1}


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_that_never_closes_never_becomes_valid_json(family):
    body, _, _ = WRITERS[family]([("f", {"code": "a"})]).rpartition(
        FORMATS[family].tool_syntax.closing
    )
    assert streamed(streaming_parser(family), body)[0][0][1] in ('{"code": "a', '{"code": "a"')


def test_a_value_waits_for_the_argument_that_decides_its_type():
    branches = [
        {"properties": {"by": {"const": by}, "id": {"type": kind}}}
        for by, kind in (("number", "integer"), ("name", "string"))
    ]
    parser = streaming_parser("ling3", [{"name": "f", "parameters": {"oneOf": branches}}])
    calls, _ = streamed(parser, ling_calls([("f", {"id": "17", "by": "name"})]))
    assert calls == [["f", '{"id": "17", "by": "name"}']]
