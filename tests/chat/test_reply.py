import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax import Text, ToolCall
from ling_jax.chat.reply import ReplyParser

TYPES = {"n": {"type": "number"}, "code": {"type": "string"}, "opts": {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
CALL = (
    "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>10</arg_value><arg_key>code</arg_key>\n"
    '<arg_value>123</arg_value>\n<arg_key>opts</arg_key><arg_value>{"k":1}</arg_value>\n</tool_call>'
)
PARSED = ToolCall("f", {"n": 10, "code": "123", "opts": {"k": 1}})


def parse(pieces, thinking=True):
    parser = ReplyParser(thinking, TOOLS)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    reasoning, content = (
        "".join(x.text for x in parts if isinstance(x, Text) and x.section == section)
        for section in ("reasoning", "content")
    )
    return reasoning, content, [part for part in parts if isinstance(part, ToolCall)]


def test_a_reply_starts_inside_the_reasoning():
    assert parse(["\nHmm.\n</think>\n\n1 < 2"]) == ("Hmm.", "1 < 2", [])
    assert parse(["Hmm."], thinking=False) == ("", "Hmm.", [])


def test_a_tool_call_ends_open_reasoning_and_its_arguments_follow_the_schema():
    assert parse([f"I need f.{CALL}\n{CALL}"]) == ("I need f.", "", [PARSED, PARSED])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, '["a"]', ["a"]),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "10001", "10001"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"const": "1"}, "1", "1"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
    ],
)
def test_unions_and_references_type_an_argument_too(schema, written, value):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}
    parser = ReplyParser(False, [{"name": "f", "parameters": parameters}])
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert parser.push(text) == [ToolCall("f", {"x": value})]


def test_a_broken_or_unfinished_call_is_kept_as_content():
    for text in (CALL[:40], CALL.replace("</arg_key>", "", 1)):
        assert parse([text], thinking=False) == ("", text.strip(), [])


FRAGMENTS = ["</think>", "<tool_call>", "</tool_call>", "</th", "<", " ", "\n", "word", CALL]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.data(), st.booleans())
def test_the_result_does_not_depend_on_where_the_text_is_cut(text, data, thinking):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse(pieces, thinking) == parse(text, thinking) == parse([text], thinking)
