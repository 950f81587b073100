import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax import Text, ToolCall
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.template import ChatTemplate
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from tests.support import ROOT, lings_template

TYPES = {"n": {"type": "number"}, "code": {"type": "string"}, "opts": {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
CALL = (
    "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>10</arg_value><arg_key>code</arg_key>\n"
    '<arg_value>123</arg_value>\n<arg_key>opts</arg_key><arg_value>{"k":1}</arg_value>\n</tool_call>'
)
PARSED = ToolCall("f", {"n": 10, "code": "123", "opts": {"k": 1}})


def parse(pieces, thinking=True, tools=TOOLS, **options):
    state = ReasoningState.OPEN if thinking else ReasoningState.CLOSED
    return parse_with(ReplyParser(LING, state, tools, **options), pieces)


def parse_with(parser, pieces):
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    reasoning, content = (
        "".join(x.text for x in parts if isinstance(x, Text) and x.section == section)
        for section in ("reasoning", "content")
    )
    return reasoning, content, [part for part in parts if isinstance(part, ToolCall)]


def cut(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def test_a_reply_starts_inside_the_reasoning():
    assert parse(["\nHmm.\n</think>\n\n1 < 2"]) == ("Hmm.", "1 < 2", [])
    assert parse(["Hmm."], thinking=False) == ("", "Hmm.", [])


def test_a_tool_call_ends_open_reasoning_and_its_arguments_follow_the_schema():
    assert parse([f"I need f.{CALL}\n{CALL}"]) == ("I need f.", "", [PARSED, PARSED])


@pytest.mark.parametrize(
    "thought",
    [
        "I will write a <tool_call> block.",
        "The tags are <tool_call>, <arg_key> and <arg_value>.",
        "It ends with </tool_call> and starts with <tool_call>",
        f"A draft: {CALL} But that is wrong.",
        f"A draft:\n{CALL}",
    ],
)
def test_a_tag_or_a_whole_call_that_reasoning_quotes_is_reasoning(thought):
    text = f"{thought}</think>{CALL}"
    assert parse([text]) == parse(text) == (thought, "", [PARSED])


def test_a_quoted_tag_does_not_cost_the_real_call_after_it():
    text = f"I will write a <tool_call> block. {CALL}"
    assert parse(text) == ("I will write a <tool_call> block.", "", [PARSED])
    assert parse(text, thinking=False) == ("", "I will write a <tool_call> block.", [PARSED])


def test_a_call_in_open_reasoning_may_quote_the_end_of_reasoning():
    [call] = parse(f"Hmm.{CALL.replace('123', '</think>')}")[2]
    assert call.arguments["code"] == "</think>"


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def branch(required=(), **properties):
    return {"properties": properties, "required": list(required)}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [branch(by={"const": 1}, id=INTEGER), branch(by={"const": 2}, id=STRING)]},
        {"anyOf": [branch(["other"], id=INTEGER), branch(["by"], id=STRING)]},
        {"anyOf": [branch(id=INTEGER) | {"additionalProperties": False}, branch(id=STRING)]},
        {"if": branch(by={"const": 2}), "then": branch(id=STRING), "else": branch(id=INTEGER)},
        {"allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
         "$defs": {"a": branch(id=STRING), "b": branch(by=INTEGER)}},
        {"patternProperties": {"^i": STRING}},
        branch(id={"anyOf": [INTEGER | {"minimum": 100}, STRING]}),
        branch(id={"enum": ["17", 18]}),
    ],
)  # fmt: skip
def test_an_argument_gets_the_reading_that_the_whole_schema_admits(parameters):
    text = "<tool_call>f<arg_key>id</arg_key><arg_value>17</arg_value>"
    text += "<arg_key>by</arg_key><arg_value>2</arg_value></tool_call>"
    [call] = parse([text], False, [{"name": "f", "parameters": parameters}])[2]
    assert call.arguments == {"id": "17", "by": 2}
    jsonschema.validate(call.arguments, parameters)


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
    parser = ReplyParser(LING, ReasoningState.CLOSED, [{"name": "f", "parameters": parameters}])
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert parser.push(text) == [ToolCall("f", {"x": value})]


def test_a_broken_or_unfinished_call_is_kept_as_content():
    for text in (CALL[:40], CALL.replace("</arg_key>", "", 1)):
        assert parse([text], thinking=False) == ("", text.strip(), [])


FRAGMENTS = ["</think>", "<tool_call>", "</tool_call>", "</th", "<", " ", "\n", "word", CALL]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.data(), st.booleans())
def test_the_result_does_not_depend_on_where_the_text_is_cut(text, data, thinking):
    assert parse(cut(text, data), thinking) == parse(text, thinking) == parse([text], thinking)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
QUOTING = st.lists(st.sampled_from([*FRAGMENTS[:-1], "12", "null", '"', "é"]), max_size=4)
STRINGS = st.text() | QUOTING.map("".join) | st.just("a </arg_value> b")
VALUES = st.recursive(
    SCALARS | STRINGS, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.text(), x, max_size=2)
)
NAMES = st.text("abz_-.9", min_size=1, max_size=5)
KINDS = {
    int: "integer",
    float: "number",
    str: "string",
    bool: "boolean",
    list: "array",
    dict: "object",
}


@pytest.mark.parametrize("whose", ["demo", "ling"])
def test_what_the_template_writes_for_calls_parses_back_however_it_is_cut(whose):
    source = ROOT / "scripts" / "demo_template.jinja" if whose == "demo" else lings_template()
    template = ChatTemplate(source.read_text(encoding="utf-8"), whose)

    @given(
        st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), max_size=2), st.data()
    )
    def check(calls, data):
        tools, functions = [], [{"name": name, "arguments": x} for name, x in calls.items()]
        for name, arguments in calls.items():
            types = {key: {"type": KINDS.get(type(x), "null")} for key, x in arguments.items()}
            tools.append({"name": name, "parameters": {"properties": types}})
        turn = {"role": "assistant", "reasoning_content": "Hmm.", "content": "Well."}
        turn["tool_calls"] = [{"function": function} for function in functions]
        written = template.render([turn], add_generation_prompt=False)
        text = written.partition("<think>")[2].removesuffix("<|role_end|>")
        expected = "Hmm.", "Well.", [ToolCall(**function) for function in functions]
        assert parse(cut(text, data), tools=tools) == parse([text], tools=tools) == expected

    check()
