"""Which schemas are refused, and whom the refusal names."""

import pytest

from ling_jax import LingError
from ling_jax.chat.constraint import OutputConstraint
from ling_jax.chat.enforcement import compile_constraint
from ling_jax.chat.format import ReasoningState
from tests.chat.test_grammar import END, TOKENIZER, vocabulary
from tests.chat.test_streaming import FORMATS, WRITERS

LOOKAHEAD = {"type": "string", "pattern": "^(?!x).*$"}
FAULTY = [
    {"properties": {"s": LOOKAHEAD, "n": {"type": "integer"}}, "required": ["s", "n"]},
    {"properties": {"s": {"type": "array", "uniqueItems": True}, "n": {"type": "integer"}}},
    {
        "properties": {"s": {"$ref": "#/nowhere"}, "n": {"type": "integer"}},
        "not": {"required": ["x"]},
    },
]
STRICT = {"name": "good", "strict": True}


def compiled(family="ling3", **constraint):
    constraint = OutputConstraint(**constraint)
    return compile_constraint(constraint, FORMATS[family], ReasoningState.CLOSED, vocabulary())


def accepts(grammar, text):
    grammar = grammar.copy()
    for token in [*TOKENIZER.encode(text), END]:
        if not grammar.allowed()[token]:
            return False
        grammar.consume(token)
    return True


@pytest.mark.parametrize("family", ["ling3", "qwen3_5", "ling26"])
@pytest.mark.parametrize("parameters", FAULTY)
def test_only_a_strict_tool_is_refused_and_another_is_enforced_in_part(family, parameters):
    faulty = {"name": "faulty", "parameters": parameters}
    with pytest.raises(LingError, match="The tool 'faulty'"):
        compiled(family, tools=[STRICT, faulty | {"strict": True}])
    grammar = compiled(family, tools=[STRICT, faulty])
    assert accepts(grammar, WRITERS[family]([("faulty", {"s": "x", "n": 1})]))
    assert not accepts(grammar, WRITERS[family]([("faulty", {"s": "x", "n": "one"})]))


def test_a_tool_whose_name_cannot_be_written_is_left_out_unless_it_must_be_called():
    assert accepts(compiled(tools=[STRICT, {"name": "a b"}]), WRITERS["ling3"]([("good", {})]))
    with pytest.raises(LingError, match=r"The tool 'a b'.*no spaces"):
        compiled(tools=[{"name": "a b"}], must_call=True)


def wide(count, schema=True):
    return {"properties": {f"p{n}": schema for n in range(count)}}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"schema": wide(10_000)}, "1,000 properties in one object"),
        ({"schema": wide(100, wide(100))}, "5,000 properties in all"),
        ({"schema": {"enum": list(range(200_000))}}, "100,000 JSON values"),
        ({"tools": [{"name": "f", "parameters": wide(10_000)}]}, "The tool 'f' passes"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
        ({"choice": ["\ud800"]}, "cannot be enforced"),
    ],
)
def test_a_constraint_past_a_limit_is_refused(constraint, message):
    with pytest.raises(LingError, match=message):
        compiled(**constraint)
