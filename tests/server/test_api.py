"""A real server process, with the demo model."""

import json
import math
import re
import signal
from importlib.metadata import version
from itertools import accumulate

import jsonschema
import openai
import pytest
from bench_serving import main as bench_serving
from demo_tasks import TOOLS

from tests.server.conftest import KEY
from tests.support import user
from tests.test_docs import blocks

SUM, WEATHER = user("What is 12 + 30?"), user("What is the weather in Paris?")
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def joined(chunks, field, index=0):
    deltas = [x.delta for chunk in chunks for x in chunk.choices if x.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_it_listens_on_loopback_and_lists_its_model(api):
    assert api.url.startswith("http://127.0.0.1:") and api.http.get("/health").status_code == 200
    assert [x.id for x in api.client.models.list()] == [api.client.models.retrieve("demo").id]


def test_a_chat(api):
    reply = api.chat(SUM)
    [choice], usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == ("12 + 30 = 42", "stop")
    assert choice.message.reasoning_content.startswith("Ones: 2+0=2.")
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens > 40
    assert api.chat(SUM, extra_body=NO_THINKING).choices[0].message.reasoning_content is None


def test_the_manuals_example(api, capsys):
    [example] = blocks("docs/serving.md", "python")
    exec(example.replace("http://127.0.0.1:8000", api.url).replace("unused", KEY), {})
    assert capsys.readouterr().out.endswith("12 + 30 = 42\n")


def test_a_streamed_chat_with_reasoning_joins_to_the_whole(api):
    whole = api.chat(SUM)
    *chunks, last = api.chat(SUM, stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 20 and chunks[0].choices[0].delta.role == "assistant"
    for field in ("reasoning_content", "content"):
        assert joined(chunks, field) == getattr(whole.choices[0].message, field)
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_tool_call_round_trip(api):
    [asked] = api.chat(WEATHER, tools=TOOLS).choices
    [call] = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny, 21 C"}
    answer = api.chat([*WEATHER, asked.message, result], tools=TOOLS)
    assert answer.choices[0].message.content == "It is sunny, 21 C in Paris."


def test_a_streamed_tool_call_has_arguments_of_the_schemas_types(api):
    timer = user("Set a timer for 25 minutes.")
    with api.client.chat.completions.stream(model="demo", messages=timer, tools=TOOLS) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (json.loads(call.function.arguments), choice.finish_reason) == (
        {"minutes": 25},
        "tool_calls",
    )


def test_tool_choice_forces_or_forbids_a_call(api):
    def calls(messages, choice):
        reply = api.chat(messages, tools=TOOLS, tool_choice=choice, max_tokens=100)
        assert "<tool_call>" not in (reply.choices[0].message.content or "")
        return [call.function for call in reply.choices[0].message.tool_calls or ()]

    assert calls(SUM, "required") and not calls(SUM, "auto") and not calls(WEATHER, "none")
    [forced] = calls(WEATHER, {"type": "function", "function": {"name": "set_timer"}})
    assert forced.name == "set_timer" and type(json.loads(forced.arguments)["minutes"]) is int


@pytest.mark.parametrize("options", [{}, NO_THINKING])
def test_a_reply_follows_its_json_schema(api, options):
    properties = {
        "sum": {"type": "integer", "minimum": 0, "maximum": 99},
        "sure": {"type": "boolean"},
    }
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"type": "object"} | schema},
    }
    [choice] = api.chat(SUM, response_format=form, extra_body=options).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop" and bool(choice.message.reasoning_content) != bool(
        options
    )


def test_content_may_be_text_parts(api):
    parts = [{"type": "text", "text": text} for text in ("What is 12", " + 30?")]
    assert api.chat(user(parts)).choices == api.chat(SUM).choices


def test_a_seed_repeats_each_of_n_different_replies_streamed_or_not(api):
    options = {"n": 3, "seed": -7, "temperature": 2, "top_p": 1, "max_tokens": 12}
    whole, chunks = api.complete("Hi", **options), list(api.complete("Hi", stream=True, **options))
    pieces = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(x.text for x in pieces if x.index == n) for n in range(3)]
    assert texts == [x.text for x in whole.choices] and len(set(texts)) == 3


def test_a_stop_string_and_a_limit_end_the_reply(api):
    [stopped] = api.chat(SUM, stop=" = ", extra_body=NO_THINKING).choices
    assert (stopped.message.content, stopped.finish_reason) == ("12 + 30", "stop")
    cut = api.chat(SUM, max_completion_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)


def test_a_penalty_and_a_bias_change_the_tokens(api):
    def ids(**options):
        more = {"ignore_eos": True, "return_token_ids": True}
        return api.complete([5], max_tokens=150, extra_body=more, **options).choices[0].token_ids

    assert ids(logit_bias={"65": 100}) == [65] * 150
    assert len(set(ids(frequency_penalty=2))) > len(set(ids()))


def test_bytes_that_are_not_utf8_do_not_end_the_reply(api):
    reply = api.complete("a", max_tokens=3, logit_bias={str(0x85): 100}, logprobs=1).choices[0]
    assert (reply.text, reply.logprobs.tokens) == ("\ufffd" * 3, ["bytes:\\x85"] * 3)


def test_logprobs_cover_every_token_streamed_or_not(api):
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": NO_THINKING}
    [choice] = api.chat(SUM, **options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(x.bytes) for x in entries).decode() == choice.message.content
    for entry in entries:
        top = [x.logprob for x in entry.top_logprobs]
        assert top == sorted(top, reverse=True) and top[0] == entry.logprob and len(top) == 3
        assert 0.9 < sum(map(math.exp, top)) < 1.0001
    streamed = [chunk.choices[0].logprobs for chunk in api.chat(SUM, stream=True, **options)]
    assert [entry for x in streamed if x for entry in x.content] == entries


def test_completions_take_a_batch_and_can_echo(api):
    plain, echoed = (api.complete(["12 + 30", "Hi"], echo=x, max_tokens=4) for x in (False, True))
    texts = [x.text for x in plain.choices]
    assert [x.text for x in echoed.choices] == [f"12 + 30{texts[0]}", f"Hi{texts[1]}"]
    table = api.complete("12 + 30", logprobs=0, extra_body={"ignore_eos": True}).choices[0].logprobs
    assert table.text_offset == [0, *accumulate(map(len, table.tokens))][:16]


def test_a_repeated_prefix_is_counted_as_cached(api):
    before = api.metric("cached_tokens_total")
    replies = [api.complete([*range(150), last], max_tokens=2) for last in (1, 2)]
    assert [x.usage.prompt_tokens_details.cached_tokens for x in replies] == [0, 128]
    api.wait_for("cached_tokens_total", before + 128)


def test_echo_scores_the_prompt_as_generating_would_have(api):
    prompt = api.post("/tokenize", messages=SUM)["tokens"]  # with the reply, it spans two chunks
    [made] = api.complete(
        prompt, max_tokens=20, logprobs=2, extra_body={"return_token_ids": True}
    ).choices
    ids = prompt + made.token_ids
    scoring = api.complete(
        ids, max_tokens=0, echo=True, logprobs=2, extra_body={"prompt_logprobs": 0}
    )
    [scored] = scoring.choices
    table = scored.logprobs
    assert (scored.finish_reason, scoring.usage.completion_tokens) == ("length", 0)
    assert (
        len(table.tokens) == len(ids) and table.token_logprobs[0] is table.top_logprobs[0] is None
    )
    assert table.token_logprobs[-20:] == pytest.approx(made.logprobs.token_logprobs, abs=0.01)
    assert scored.text[table.text_offset[-20] :] == made.text
    last = {"logprob": table.token_logprobs[-1], "rank": 1, "decoded_token": table.tokens[-1]}
    assert scored.prompt_logprobs[0] is None and scored.prompt_logprobs[-1] == {str(ids[-1]): last}
    chunks = api.complete(ids, max_tokens=0, echo=True, logprobs=2, stream=True)
    assert [chunk.choices[0].logprobs for chunk in chunks] == [table]


def test_after_an_echo_even_an_end_token_has_its_entry(api):
    """An evaluation harness drops the last entry, which would otherwise be the prompt's."""
    [choice] = api.complete(
        [49, 50], max_tokens=1, echo=True, logprobs=1, logit_bias={"452": 100}
    ).choices
    assert (choice.text, choice.logprobs.tokens) == ("12", ["1", "2", "<|role_end|>"])


def test_tokenize_gives_the_prompts_ids_and_detokenize_their_text(api):
    found = api.post("/tokenize", messages=SUM, return_token_strs=True)
    assert (
        found["count"]
        == len(found["token_strs"])
        == api.chat(SUM, max_tokens=1).usage.prompt_tokens
    )
    text = api.post("/detokenize", tokens=found["tokens"])["prompt"]
    assert text.endswith("What is 12 + 30?<|role_end|><role>ASSISTANT</role>\n<think>")
    assert api.post("/tokenize", prompt=text)["tokens"] == found["tokens"]
    assert [api.post("/tokenize", prompt="1" * n)["count"] for n in (0, 600)] == [0, 600]
    assert api.http.post("/detokenize", json={"tokens": [512]}).status_code == 400
    assert api.http.get("/version").json() == {"version": version("ling-jax")}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"json": '{"enum": [7]}'}}, "7"),
        ({"guided_regex": "[a-c]{3}"}, "[a-c]{3}"),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
    ],
)
def test_vllms_structured_outputs_constrain_the_content(api, options, pattern):
    assert re.fullmatch(pattern, api.chat(SUM, extra_body=options).choices[0].message.content)


def test_min_tokens_holds_back_end_tokens_and_stop_strings(api):
    def reply(token, **options):
        more = {"min_tokens": 5}
        return api.complete("a", logit_bias={str(token): 100}, extra_body=more, **options)

    assert reply(452).usage.completion_tokens == 5
    [stopped] = reply(ord("x"), stop="x").choices
    assert (stopped.text, stopped.stop_reason) == ("xxxxx", "x")


def test_the_final_message_can_be_continued(api):
    started = [*SUM, {"role": "assistant", "content": "12 +"}]
    options = {"continue_final_message": True, "add_generation_prompt": False, **NO_THINKING}
    assert api.chat(started, extra_body=options).choices[0].message.content == " 30 = 42"


def test_every_reasoning_effort_but_none_thinks(api):
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    replies = (api.chat(SUM, reasoning_effort=effort, max_tokens=1) for effort in efforts)
    assert [reply.choices[0].message.reasoning for reply in replies] == [None] + ["Ones"] * 6


def test_metrics_also_have_vllms_names(api):
    def total(name, **labels):
        return api.metric(name, prefix="vllm:", model_name="demo", **labels)

    ended = api.metric("requests_total")
    api.chat(SUM, max_tokens=3)
    api.wait_for("requests_total", ended + 1)
    assert total("generation_tokens_total") == api.metric("generation_tokens_total") > 0
    assert total("request_success_total", finished_reason="length") > 0
    phases = [total(f"request_{x}_time_seconds_sum") for x in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and sum(phases) == pytest.approx(
        total("e2e_request_latency_seconds_sum")
    )


def nested(depth):
    return [nested(depth - 1)] if depth else []


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "other"}, 404, "Ask for 'demo'"),
        ({"messages": []}, 400, "Messages must be a list"),
        ({"messages": None}, 400, "`messages`: Field required"),
        ({"messages": [{"role": ["user"]}]}, 400, "needs a `role`"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, 400, "reads only text"),
        ({"messages": user("\ud800")}, 400, "not valid Unicode"),
        ({"messages": user("1" * 600)}, 400, "must fit in 512 tokens"),
        ({"messages": user("1" * 200), "max_tokens": 400}, 400, "maximum context length is 512"),
        ({"messages": user("1" * 70_000)}, 413, "limit of 65,536 bytes"),
        ({"messages": SUM * 600}, 400, "600 messages"),
        ({"metadata": nested(64)}, 400, "nests more than 64"),
        ({"max_tokens": 401}, 400, "limit is 400"),
        ({"max_tokens": 0}, 400, "`max_tokens`"),
        ({"temperature": -1}, 400, "temperature is -1"),
        ({"temperature": "1"}, 400, "`temperature`"),
        ({"temperature": math.nan}, 400, "NaN is not a JSON number"),
        ({"n": 129}, 400, "`n`"),
        ({"stop": ["x"] * 33}, 400, "`stop`"),
        ({"logit_bias": {"512": 1}}, 400, "does not have"),
        ({"top_logprobs": 2}, 400, "needs `logprobs: true`"),
        ({"best_of": 2}, 400, "`best_of`: it is not supported"),
        ({"guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, 400, "more than one form"),
        (
            {"structured_outputs": {"structural_tag": "a"}},
            400,
            "`structured_outputs.structural_tag`",
        ),
        ({"stop_token_ids": [1] * 1025}, 400, "at most 1024"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, 400, "the limit is 4,096"),
        ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens is 9"),
        ({"prompt_logprobs": 1, "stream": True}, 400, "not streamed"),
        ({"\ud800": 1}, 400, "`"),
        ({"reasoning_effort": "most"}, 400, "`reasoning_effort`"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, 400, "true or false"),
        ({"tool_choice": "required"}, 400, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, 400, "not in tools"),
        ({"tools": [{"type": "web_search"}]}, 400, "type `function`"),
        (schema_format({"type": "colour"}), 400, "cannot be enforced"),
        (schema_format({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(api, changes, status, message):
    body = json.dumps({"messages": SUM} | changes)
    response = api.http.post("/v1/chat/completions", content=body)
    error = response.json()["error"]
    assert response.status_code == status and message in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 60_000, b'{"prompt": []}', b'{"prompt": [1, "a"]}',
     b'{"prompt": [[512]]}', b'{"prompt": [{"role": "user", "content": "Hi"}]}',
     b'{"prompt": "a", "max_tokens": -1}'],
    ids=range(10),
)  # fmt: skip
def test_a_malformed_body_is_a_400(api, body):
    assert api.http.post("/v1/completions", content=body).status_code == 400


def test_parameters_that_ask_for_nothing_are_taken(api):
    idle = {"user": "x", "best_of": 1, "stop": None, "metadata": nested(62), "temperature": 0}
    assert api.chat(SUM, extra_body=idle).choices == api.chat(SUM).choices


def test_a_body_is_refused_by_its_stated_length_or_as_it_grows(api):
    assert api.http.post("/v1/completions", content=iter([b" " * 40_000] * 2)).status_code == 413
    with api.connect() as connection:
        head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {10**12}\r\n\r\n"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_api_needs_the_key_and_health_does_not(api):
    with pytest.raises(openai.AuthenticationError):
        api.client.with_options(api_key="wrong").models.list()
    guarded = (
        "/v1/completions /v1/responses /v1/messages /v1/messages/count_tokens /tokenize /detokenize"
    )
    others = {"/v1/embeddings": 404, "/health": 405}
    for path, status in (dict.fromkeys(guarded.split(), 401) | others).items():
        response = api.http.post(path, headers={"Authorization": b"Bearer \xe9"})
        assert response.status_code == status and response.json()["error"]["message"]
    assert api.http.get("/health", headers={"Authorization": ""}).status_code == 200


def test_the_benchmark_reports_what_it_sent(api, capsys):
    sizes = {"num_prompts": 3, "input_len": 80, "prefix_len": 70, "output_len": 5}
    bench_serving(api.url, KEY, request_rate=100, as_json=True, **sizes)
    figures = json.loads(capsys.readouterr().out)
    assert round(figures["output_tokens_per_s"] * figures["seconds"]) == 15
    assert figures["cached_tokens"] == 128 and figures["first_token_ms"].keys() == {
        "p50",
        "p90",
        "p99",
    }
    with pytest.raises(SystemExit, match=r"3 of 3 requests .* 401"):
        bench_serving(api.url, **sizes)


def test_sigterm_lets_a_running_request_finish(api, server):
    """It comes last, since it ends the server."""
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    stream = api.complete("Hi", max_tokens=400, stream=True, **options)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 400
    assert server.process.wait(60) == 0 and "Traceback" not in "".join(server.log)
