"""/v1/responses and /v1/messages through the official clients, and tool calls as they stream."""

import json

import anthropic
import openai
import pytest
from demo_tasks import TOOLS
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from ling_jax import LLM
from ling_jax.server.apis.messages_body import MessagesBody
from ling_jax.server.apis.responses_body import ResponsesBody
from tests.chat.test_grammar import END, TOKENIZER
from tests.server.conftest import in_this_process
from tests.support import user

SUM, WEATHER = user("What is 12 + 30?"), user("What is the weather in Paris?")
FUNCTIONS = [tool["function"] for tool in TOOLS]
RESPONSES = {"model": "demo", "tools": [{"type": "function", **x} for x in FUNCTIONS]}
MESSAGES = {
    "model": "demo",
    "max_tokens": 200,
    "tools": [{"name": x["name"], "input_schema": x["parameters"]} for x in FUNCTIONS],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}


@pytest.fixture(scope="module")
def llm():
    """It has the shapes of the other tests' server, so its steps are compiled only once."""
    return LLM(max_model_len=512, max_num_seqs=1, prefill_chunk=32, prefix_caching=True)


@pytest.fixture(scope="module")
def api(llm):
    with in_this_process(llm, api_keys=("other", "secret")) as api:
        yield api


@pytest.fixture
def script(monkeypatch):
    """Makes the model write a given text, and then `ending`. None makes it fail there."""

    def script(text, ending=END):
        tokens = iter([*TOKENIZER.encode(text), ending])
        monkeypatch.setattr("ling_jax.engine.sampler._needs_host", lambda _: True)
        monkeypatch.setattr("ling_jax.engine.sampler.sample", lambda *_: next(tokens) + 0)

    return script


def stream_response(api, **options):
    with api.client.responses.stream(**options) as stream:
        return [*stream], stream.get_final_response()


def stream_message(api, **options):
    with api.anthropic.messages.stream(**options) as stream:
        return [*stream], stream.get_final_message()


def raw_events(api, path, **body):
    text = api.http.post(path, json=body | {"stream": True}).raise_for_status().text
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_openais_client_finishes_a_streamed_tool_loop(api):
    events, asked = stream_response(api, input=WEATHER, **RESPONSES)
    call = asked.output[-1]
    pieces = [x.delta for x in events if x.type == "response.function_call_arguments.delta"]
    assert len(pieces) > 1 and "".join(pieces) == call.arguments == '{"city": "Paris"}'
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny, 21 C"}
    _, answer = stream_response(api, input=[*WEATHER, *asked.output, result], **RESPONSES)
    assert (answer.output_text, answer.status) == ("It is sunny, 21 C in Paris.", "completed")


def test_anthropics_client_finishes_a_streamed_tool_loop(api):
    events, asked = stream_message(api, messages=WEATHER, **MESSAGES)
    call = asked.content[-1]
    assert (call.name, call.input, asked.stop_reason) == (
        "get_weather",
        {"city": "Paris"},
        "tool_use",
    )
    assert sum(event.type == "input_json" for event in events) > 1
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny, 21 C"}
    history = [*WEATHER, {"role": "assistant", "content": asked.content}, *user([result])]
    _, answer = stream_message(api, messages=history, **MESSAGES)
    assert (answer.content[-1].text, answer.stop_reason) == (
        "It is sunny, 21 C in Paris.",
        "end_turn",
    )


def test_the_three_apis_write_one_history_as_the_same_prompt(api, llm):
    call = {"id": "c", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    turn = {"role": "assistant", "reasoning": "Hmm.", "content": "Well.", "tool_calls": [call]}
    chat = [{"role": "system", "content": "Be brief."}, *WEATHER, turn]
    chat += [{"role": "tool", "content": "rain"}, *SUM]
    items = [
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hmm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Well."}]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "rain"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hmm.", "signature": ""},
        {"type": "text", "text": "Well.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Oslo"}},
    ]
    results = [{"type": "tool_result", "tool_use_id": "c", "content": "rain"}]
    results.append({"type": "text", "text": SUM[0]["content"]})
    responses = RESPONSES | {"instructions": "Be brief.", "input": [*WEATHER, *items, *SUM]}
    turns = [*WEATHER, {"role": "assistant", "content": blocks}, *user(results)]
    messages = MESSAGES | {"system": "Be brief.", "messages": turns}

    expected = api.post("/tokenize", messages=chat, tools=TOOLS)["tokens"]
    for kind, body in ((ResponsesBody, responses), (MessagesBody, messages)):
        assert llm.encode(*kind.read(body).translate().prompts) == expected
    del messages["max_tokens"]
    assert api.anthropic.messages.count_tokens(**messages).input_tokens == len(expected)
    assert api.client.responses.input_tokens.count(**responses).input_tokens == len(expected)


def test_a_whole_reply_has_its_reasoning_and_its_usage(api):
    chat = api.chat(SUM)
    thought = chat.choices[0].message.reasoning_content
    response = api.client.responses.create(model="demo", input=SUM[0]["content"])
    assert (response.output[0].content[0].text, response.output_text) == (thought, "12 + 30 = 42")
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert (
        response.usage.output_tokens - response.usage.output_tokens_details.reasoning_tokens == 12
    )
    options = {"model": "demo", "messages": SUM, "max_tokens": 99}
    message = api.anthropic.messages.create(thinking={"type": "adaptive"}, **options)
    assert (message.content[0].thinking, message.content[1].text) == (thought, "12 + 30 = 42")
    assert message.usage.input_tokens + message.usage.output_tokens == chat.usage.total_tokens


def test_a_message_can_be_prefilled_stopped_and_constrained(api):
    def create(messages=SUM, max_tokens=99, **options):
        return api.anthropic.messages.create(
            model="demo", messages=messages, max_tokens=max_tokens, **options
        )

    stopped = create([*SUM, {"role": "assistant", "content": "12 +"}], stop_sequences=[" ="])
    assert [block.text for block in stopped.content] == [" 30"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " =")
    assert create(max_tokens=2).stop_reason == "max_tokens"
    form = {"type": "json_schema", "schema": {"enum": [7]}}
    assert create(output_config={"format": form}).content[0].text == "7"
    forced = create(
        WEATHER, tools=MESSAGES["tools"], tool_choice={"type": "tool", "name": "set_timer"}
    )
    assert [block.name for block in forced.content] == ["set_timer"]


CALL = "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
TURN = f"Hmm.</think>Well.{CALL}{CALL}Done."


@pytest.mark.slow
def test_every_event_has_the_fields_that_the_clients_declare(api, script):
    script(TURN)
    events = raw_events(api, "/v1/responses", input=WEATHER, **RESPONSES)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [x["item"] for x in events if x["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [x["type"] for x in done] == ["reasoning", "message", *["function_call"] * 2, "message"]
    script(TURN)
    events = raw_events(api, "/v1/messages", messages=WEATHER, **MESSAGES)
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)


def test_a_streamed_chat_joins_to_the_same_calls_as_a_whole_one(api, script):
    def functions(message):
        return [(x.function.name, x.function.arguments) for x in message.tool_calls]

    script(TURN)
    whole = api.chat(WEATHER, tools=TOOLS).choices[0].message
    script(TURN)
    with api.client.chat.completions.stream(model="demo", messages=WEATHER, tools=TOOLS) as stream:
        pieces = [x for x in stream if x.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0].message
    assert functions(streamed) == functions(whole) == [("get_weather", '{"city": "Oslo"}')] * 2
    assert len(pieces) > 4


def test_one_call_is_returned_if_only_one_is_allowed_even_from_open_reasoning(api, script):
    script(f"Hmm.{CALL}{CALL}")
    [choice] = api.chat(WEATHER, tools=TOOLS, parallel_tool_calls=False).choices
    assert (choice.message.reasoning, len(choice.message.tool_calls)) == ("Hmm.", 1)


def test_a_streamed_call_that_is_cut_short_is_never_reported_as_whole(api, script):
    start = "</think>" + CALL.partition("</arg_value>")[0]
    count = len(TOKENIZER.encode(start))
    script(start)
    *_, last = raw_events(api, "/v1/responses", input=WEATHER, max_output_tokens=count, **RESPONSES)
    call = last["response"]["output"][0]
    assert (last["type"], call["status"]) == ("response.incomplete", "incomplete")
    assert call["arguments"] == '{"city": "Oslo'
    script(start)
    assert stream_message(api, messages=WEATHER, **MESSAGES)[1].stop_reason == "end_turn"


def test_a_failure_reaches_each_client_in_its_own_shape(api, script):
    script("Hmm.", ending=None)
    assert raw_events(api, "/v1/responses", input="Hi")[-1]["type"] == "response.failed"
    script("Hmm.", ending=None)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        stream_message(api, messages=SUM, **MESSAGES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"tools": [{"type": "web_search"}]}, r"`tools.0.type`"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"background": True}, "`background`: it is not supported"),
    ],
)
def test_a_response_that_cannot_be_made_is_refused(api, changes, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.client.responses.create(**{"model": "demo", "input": "Hi"} | changes)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"max_tokens": None}, "invalid_request_error", "`max_tokens`: Field required"),
        ({"max_tokens": 10**6}, "invalid_request_error", "prompt is too long"),
        ({"model": "other"}, "not_found_error", "Ask for 'demo'"),
        ({"messages": user([{"type": "text"}])}, "invalid_request_error", "messages.0.content.0"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "type"),
    ],
)
def test_a_bad_message_is_refused_in_anthropics_shape(api, changes, kind, message):
    body = api.http.post("/v1/messages", json=MESSAGES | {"messages": SUM} | changes).json()
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert message in body["error"]["message"]


def test_anthropics_client_needs_the_key(api):
    with pytest.raises(anthropic.AuthenticationError):
        api.anthropic.with_options(api_key="wrong").messages.count_tokens(
            model="demo", messages=SUM
        )
