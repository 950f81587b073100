"""Parsing and constraining the replies of Qwen3.5, Kimi-Linear, Kimi K3 and Ling-2.6."""

import json
import shutil
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_jax import Conversation, SamplingParams, ToolCall
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.tool_calls.sections import with_native_call_ids
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.llm.prompts import PromptEncoder
from ling_jax.llm.request_builder import RequestBuilder
from ling_jax.models.kimi_k3.chat import CHAT_FORMAT as K3
from ling_jax.models.kimi_linear.chat import CHAT_FORMAT as KIMI
from ling_jax.models.ling26.chat import CHAT_FORMAT as LING26
from ling_jax.models.qwen3_5.chat import CHAT_FORMAT as QWEN
from tests.chat.kimi_files import VOCAB_SIZE, write_tiktoken
from tests.chat.test_grammar import SCHEMA
from tests.chat.test_reply import KINDS, NAMES, SCALARS, cut, parse_with
from tests.checkpoint.test_assets import assets
from tests.support import user

OPEN, OPTIONAL, CLOSED = ReasoningState
FORMATS = {"qwen3_5": QWEN, "kimi_linear": KIMI, "kimi_k3": K3, "ling26": LING26}
TEMPLATE = "{{ messages[0].content }}{{ '<think>' if enable_thinking else '' }}"
EXTRA = {"on": {"type": "boolean"}, "any": {}}
PARAMETERS = SCHEMA | {"properties": SCHEMA["properties"] | EXTRA}
PARAMETERS["properties"]["odd 'key&\""] = PARAMETERS["properties"].pop('odd\n"key"')
TOOLS = [{"name": "f", "parameters": PARAMETERS}, {"name": "f2"}]


def k3(text):
    """Expands the notation of `ling_jax.chat.elements`."""
    return text.replace("[/", "<|close|>").replace("[", "<|open|>").replace("]", "<|sep|>")


def xml_calls(calls):
    text = ""
    for name, arguments in calls:
        text += f"\n<tool_call>\n<function={name}>\n"
        for key, value in arguments.items():
            written = json.dumps(value) if isinstance(value, list | dict) else value
            text += f"<parameter={key}>\n{written}\n</parameter>\n"
        text += "</function>\n</tool_call>"
    return text


def kimi_calls(calls):
    text = "<|tool_calls_section_begin|>"
    for number, (name, arguments) in enumerate(calls):
        text += f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        text += f"{json.dumps(arguments)}<|tool_call_end|>"
    return text + "<|tool_calls_section_end|>"


def k3_calls(calls):
    text = k3("[tools]")
    for index, (name, arguments) in enumerate(calls, 1):
        text += k3(f'[call tool="{name}" index="{index}"]')
        for key, value in arguments.items():
            kind = KINDS.get(type(value), "null").replace("integer", "number")
            text += k3(f'[argument key="{key}" type="{kind}"]')
            text += (value if kind == "string" else json.dumps(value)) + k3("[/argument]")
        text += k3("[/call]")
    return text + k3("[/tools][/message]")


def json_calls(calls):
    bodies = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"\n<tool_call>\n{body}\n</tool_call>" for body in bodies)


WRITERS = {
    "qwen3_5": xml_calls,
    "kimi_linear": kimi_calls,
    "kimi_k3": k3_calls,
    "ling26": json_calls,
}
QUOTED = ["</tool_call>", "<|tool_call_end|>", "</function>", "</think>", "\n", " ", '"', "\\", "1"]
STRINGS = st.lists(st.sampled_from([*QUOTED, "True", "é"]), max_size=4).map("".join)
STRINGS |= st.just("a </parameter> b </tool_call>")
VALUES = SCALARS | STRINGS | st.lists(STRINGS, max_size=2) | st.dictionaries(NAMES, SCALARS)


def reply(family, calls):
    answer = k3("[/think][response]Well.[/response]") if family == "kimi_k3" else "</think>\nWell."
    return f"Hmm.{answer}{WRITERS[family](calls)}"


def parse(family, pieces, tools=TOOLS, state=OPEN):
    return parse_with(ReplyParser(FORMATS[family], state, tools), pieces)


@pytest.mark.parametrize("family", FORMATS)
@settings(max_examples=25)
@given(st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), max_size=2), st.data())
def test_calls_parse_back_with_their_types_however_they_are_cut(family, calls, data):
    tools = []
    for name, arguments in calls.items():
        types = {key: {"type": KINDS.get(type(x), "null")} for key, x in arguments.items()}
        tools.append({"name": name, "parameters": {"properties": types}})
    *texts, parsed = parse(family, cut(reply(family, calls.items()), data), tools)
    assert texts == ["Hmm.", "Well."]
    assert json.dumps([(x.name, x.arguments) for x in parsed]) == json.dumps(list(calls.items()))


@pytest.mark.parametrize("family", FORMATS)
@settings(max_examples=25)
@given(st.data(), st.sampled_from(ReasoningState))
def test_even_a_garbled_reply_does_not_depend_on_where_it_is_cut(family, data, state):
    whole = "<think>" + reply(family, [("f", {"n": 3, "code": "1"}), ("f2", {})])
    text = "".join(piece for piece in cut(whole, data) if data.draw(st.integers(0, 3)))
    results = [parse(family, pieces, state=state) for pieces in (text, [text], cut(text, data))]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_ends_open_reasoning_and_a_quoted_tag_does_not(family):
    thought = "I will write a <tool_call> block."
    assert parse(family, thought + WRITERS[family]([("f2", {})])) == (
        *(thought, ""),
        [ToolCall("f2", {})],
    )


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3_5", "<tool_call><function=f>x</function></tool_call>"),
        ("qwen3_5", "<tool_call><function=f><parameter=n>1</function></tool_call>"),
        ("kimi_linear", "<|tool_call_begin|>f<|tool_call_argument_begin|>{}<|tool_call_end|>"),
        ("kimi_linear", "<|tool_call_begin|>f:0<|tool_call_argument_begin|>[]<|tool_call_end|>"),
        ("kimi_k3", k3('[call index="1"][/call]')),
        ("kimi_k3", k3('[call tool="f"][argument type="string"]x[/argument][/call]')),
    ],
)
def test_a_malformed_call_is_kept_as_content(family, text):
    assert parse(family, text, state=CLOSED) == ("", text, [])


def test_a_constant_argument_picks_the_branch_of_a_union_that_types_the_others():
    branches = [
        {"properties": {"by": {"const": by}, "id": {"type": kind}}}
        for by, kind in (("number", "integer"), ("name", "string"))
    ]
    calls = [("f", {"id": 17, "by": "number"}), ("f", {"id": "17", "by": "name"})]
    tools = [{"name": "f", "parameters": {"oneOf": branches}}]
    assert parse("qwen3_5", xml_calls(calls), tools)[2] == [ToolCall(*call) for call in calls]


def test_k3_unescapes_attributes_reads_a_json_element_and_drops_a_tag_that_was_cut():
    call = k3('[call tool="&quot;&amp;quot;"][json type="object"]{"a": 1}[/json][/call]')
    assert parse("kimi_k3", call, state=CLOSED)[2] == [ToolCall('"&quot;', {"a": 1})]
    assert parse("kimi_k3", k3("Yes. [/resp"), state=CLOSED) == ("", "Yes.", [])


def test_kimis_calls_keep_their_ids_and_a_history_gets_ids_of_that_form():
    _, _, calls = parse("kimi_linear", kimi_calls([("a.b", {}), ("f", {})]))
    assert [call.id for call in calls] == ["functions.a.b:0", "functions.f:1"]
    made = [{"id": x, "function": {"name": "f"}} for x in ("call_x", "functions.f:7", None)]
    results = [{"role": "tool", "tool_call_id": x} for x in ("functions.f:7", "call_x", None)]
    turn, *results = with_native_call_ids([{"role": "assistant", "tool_calls": made}, *results])
    assert [call["id"][-3:] for call in turn["tool_calls"]] == ["f:0", "f:7", "f:2"]
    assert [result["tool_call_id"][-3:] for result in results] == ["f:7", "f:0", "f:2"]


class Replier(NamedTuple):
    """All that stands between a request and its reply's parts, except the model."""

    family: str
    builder: RequestBuilder

    def parts(self, conversation, choose, **params):
        """`choose` is given the mask of allowed tokens, if there is one, and returns a token."""
        [request] = self.builder.build(conversation, SamplingParams(**params))
        grammar = request.generation.sampler._filter
        while (token := choose(grammar and grammar.allowed())) not in request.generation.stop_ids:
            if grammar:
                grammar.consume(token)
            if request.decoder.push(token, None):
                break
        request.decoder.finish()
        parts = [part for piece in request.decoder.pieces for part in piece.parts]
        content = "".join(x.text for x in parts if getattr(x, "section", "") == "content")
        return content, [part for part in parts if isinstance(part, ToolCall)]

    def at_random(self, conversation, seed, **params):
        """Special tokens and closing characters are favoured, so that it does not take long."""
        tokenizer = self.builder.encoder.tokenizer
        weights = np.ones(VOCAB_SIZE)
        weights[list(b'"]}\n')] = 10
        weights[[token for name, token in tokenizer.vocabulary.items() if name[0] == "<"]] = 30
        weights[list(b"eE")] = 1e-6  # a grammar allows 1e999, which no float can hold
        random = np.random.default_rng(seed)
        closings = [tokenizer.encode("</parameter>"), tokenizer.encode("</think>")]
        pending = []

        def choose(allowed):
            if not pending and random.random() < 0.2:
                pending.extend([10, *closings[random.integers(2)]])
            if pending and allowed[pending[0]]:
                return pending.pop(0)
            pending.clear()
            return int(random.choice(VOCAB_SIZE, p=weights * allowed / (weights * allowed).sum()))

        return self.parts(conversation, choose, **params)

    def scripted(self, conversation, ids, **params):
        script = iter([*ids, max(self.builder.encoder.assets.stop_ids)])

        def choose(allowed):
            token = next(script)
            assert allowed is None or allowed[token]
            return token

        return self.parts(conversation, choose, **params)


@pytest.fixture(scope="module", params=FORMATS)
def replier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param.startswith("kimi"):
        write_tiktoken(folder, chat_template=TEMPLATE)
    else:
        shutil.copy(DEMO_FOLDER / "tokenizer.json", folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    encoder = PromptEncoder(
        "m", assets(folder, FORMATS[request.param]), VOCAB_SIZE, 4096, 4096, int
    )
    return Replier(request.param, RequestBuilder(encoder, np.random.SeedSequence(0)))


def test_a_forced_call_always_parses_and_fits_its_schema(replier):
    everything = PARAMETERS | {"required": list(PARAMETERS["properties"])}
    for seed in range(8):
        schema = PARAMETERS if seed < 4 else everything
        tools = [{"name": "f", "parameters": schema}, {"name": "f2"}]
        choice = "required" if seed % 4 < 2 else {"function": {"name": "f"}}
        conversation = Conversation(user("Hi"), tools, seed % 2 == 0, choice)
        content, calls = replier.at_random(conversation, seed)
        assert calls and not content
        assert choice == "required" or [call.name for call in calls] == ["f"]
        for call in calls:
            jsonschema.validate(call.arguments, schema if call.name == "f" else {"const": {}})


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "integer"}, {"const": "<|close|>"}])
def test_content_always_fits_its_schema(replier, schema):
    for seed in range(4):
        conversation = Conversation(user("Hi"), enable_thinking=seed % 2 == 0)
        content, calls = replier.at_random(conversation, seed, json_schema=schema)
        assert not calls
        jsonschema.validate(json.loads(content), schema)


def test_strict_tools_allow_what_the_model_would_write_anyway(replier):
    arguments = {"n": 3, "code": "12/a", "unit": None, "on": True, "any": ""}
    calls = [("f", arguments), ("f2", {})]
    ids = replier.builder.encoder.tokenizer.encode(reply(replier.family, calls))
    conversation = Conversation(user("Hi"), [tool | {"strict": True} for tool in TOOLS], True)
    assert replier.scripted(conversation, ids) == ("Well.", [ToolCall(*call) for call in calls])


@pytest.mark.parametrize("replier", ["kimi_k3"], indirect=True)
@pytest.mark.parametrize("stop", [(), ("|>never", "<|close|>never")])
def test_markers_that_k3_spells_with_ordinary_tokens_are_text(replier, stop):
    tokenizer = replier.builder.encoder.tokenizer
    quoted = k3("é[/argument][/response]") + k3_calls([("f2", {})])
    ids = []
    for markup in reply("kimi_k3", [("f", {"code": "Well."})]).split("Well."):
        ids += (tokenizer.encode_plain(quoted) if ids else []) + tokenizer.encode(markup)
    parts = replier.scripted(Conversation(user("Hi"), TOOLS), ids, stop=stop)
    assert parts == (quoted, [ToolCall("f", {"code": quoted})])


@pytest.mark.parametrize("replier", ["ling26", "kimi_k3"], indirect=True)
def test_a_request_that_does_not_say_thinks_as_its_family_does(replier):
    def ids(**options):
        return replier.builder.encoder.encode(Conversation(user("Hi"), **options), 1)

    assert ids(enable_thinking=True) != ids(enable_thinking=False)
    assert ids() == ids(enable_thinking=replier.family != "ling26")
