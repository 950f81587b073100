"""Random walks through a grammar, judged by an independent validator."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from ling_jax import LingError
from ling_jax.chat import constraint
from ling_jax.chat.constraint import OutputConstraint as Form
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.grammar import Grammar, Vocabulary
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from tests.chat.test_reply import parse

END, SIZE = 452, 512
TOKENIZER = Tokenizer.from_file(DEMO_FOLDER / "tokenizer.json")
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 3, "maximum": 40},
        "code": {"type": "string", "pattern": "^[0-9]{2}/[a-c]$"},
        'odd\n"key"': {"type": "string", "maxLength": 3},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "list": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "$defs": {"unit": {"enum": ["C", "1", "é"]}},
    "required": ["n", "code"],
    "additionalProperties": False,
}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "f2"}]


@cache
def vocabulary():
    return Vocabulary(TOKENIZER, SIZE, [END])


def write_grammar(form, thinking):
    state = ReasoningState.OPEN if thinking else ReasoningState.CLOSED
    return constraint.write_grammar(form, LING, state)


def walk(form, thinking, seed):
    return random_text(write_grammar(form, thinking), seed)


def random_text(source, seed):
    """Tags and the end are favoured, so that it does not take long."""
    grammar, random = Grammar(vocabulary(), source), np.random.default_rng(seed)
    weights, tokens = np.where(np.arange(SIZE) >= END, 20.0, 1.0), []
    while END not in tokens:
        allowed = weights * grammar.allowed()
        tokens.append(int(random.choice(SIZE, p=allowed / allowed.sum())))
        grammar.consume(tokens[-1])
    return TOKENIZER.decode(tokens)


def accepts(form, text, thinking=False):
    return matches(write_grammar(form, thinking), text)


def matches(source, text):
    grammar = Grammar(vocabulary(), source)
    for token in [*TOKENIZER.encode(text), END]:
        if not grammar.allowed()[token]:
            return False
        grammar.consume(token)
    return True


@pytest.mark.parametrize("thinking", [False, True])
def test_a_forced_call_always_parses_and_fits_its_schema(thinking):
    keys = set()
    for seed in range(40):
        text = walk(Form(tools=TOOLS, must_call=True), thinking, seed)
        _, content, calls = parse([text], thinking, TOOLS, is_enforced=True)
        assert calls and not content, text
        for call in calls:
            jsonschema.validate(call.arguments, SCHEMA if call.name == "f" else {"const": {}})
            keys |= call.arguments.keys()
    assert keys == SCHEMA["properties"].keys()


@pytest.mark.parametrize("thinking", [False, True])
def test_json_always_fits_its_schema(thinking):
    for seed in range(20):
        text = walk(Form(SCHEMA), thinking, seed)
        jsonschema.validate(json.loads(text.partition("</think>")[2] if thinking else text), SCHEMA)


def test_a_reply_that_may_call_can_also_just_answer():
    call = "<tool_call>f2\n\n</tool_call>"
    free, typed = Form(tools=TOOLS), Form({"type": "integer"}, TOOLS)
    assert all(accepts(free, text) for text in ("", "1 < 2", call, f"Well.\n{call}\n{call}"))
    assert accepts(free, f"Hmm.{call}", thinking=True) and not accepts(free, "<tool_call>g")
    assert accepts(typed, "12") and accepts(typed, call) and not accepts(typed, "Well.")
    assert not accepts(Form(), call)
    assert accepts(free, f"I will write a <tool_call> block.</think>{call}", thinking=True)


@pytest.mark.parametrize(
    "form",
    [
        Form(regex=r"^(yes|no)/?\d{0,2}$"),
        Form(choice=["yes", "no/12", 'a "b"']),
        Form(grammar='root ::= ("yes" | "no") ("/" [0-9]+)?'),
        Form(grammar='start: "yes" | "no/" /[0-9]+/ // a comment'),
    ],
)
def test_content_may_follow_a_regex_a_choice_or_a_grammar(form):
    assert accepts(form, "yes") and accepts(form, "Hmm.</think>no/12", thinking=True)
    assert not any(accepts(form, text) for text in ("", "ye", "yes!", "maybe"))


@pytest.mark.parametrize(
    "parameters",
    [
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"properties": {"a": {"type": "colour"}}},
        {"properties": {"a": {"type": "string", "maxLength": "1})/ | /(."}}},
        {"properties": {"a": {"type": "string", "pattern": "("}}},
        {"properties": {"a": {"type": "string", "not": {"const": "x"}}}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(parameters):
    form = Form(tools=[{"name": "f", "parameters": parameters}], must_call=True)
    with pytest.raises(LingError):
        Grammar(vocabulary(), write_grammar(form, thinking=False))
