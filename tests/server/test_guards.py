"""Limits and failures, with the engine held still so that no test races it."""

import json
import socket
import threading

import numpy as np
import openai
import pytest

from ling_jax import LLM, LingError
from ling_jax.cli.serve import choose_drafts, choose_layout, parse_bytes, serve
from tests.server.conftest import in_this_process
from tests.support import edit_tensors, small_checkpoint

POISON = 511


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = small_checkpoint(tmp_path_factory.mktemp("guards") / "model")
    edit_tensors(folder, lambda x: x["model.word_embeddings.weight"][POISON].fill(np.nan))
    return LLM(folder, "xla", max_model_len=4096, max_num_seqs=1, prefill_chunk=32)


@pytest.fixture(scope="module")
def api(llm):
    with in_this_process(llm, max_queue=1) as api:
        yield api


@pytest.fixture
def stall(llm, monkeypatch):
    """Until it is set, steps admit and release sequences, but compute nothing."""
    go, run = threading.Event(), llm._engine._run
    monkeypatch.setattr(llm._engine, "_run", lambda *x, **y: go.wait(0.01) and run(*x, **y))
    yield go
    go.set()


def send(api, **changes):
    """Leaves the request open, and returns its socket."""
    body = json.dumps({"prompt": [1, 2], "max_tokens": 4000} | changes)
    connection = api.connect()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def ids(api, prompt):
    reply = api.complete(prompt, max_tokens=3, temperature=0, extra_body={"return_token_ids": True})
    return reply.choices[0].token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_disconnect_frees_its_place(api, stall, stream):
    cancelled = api.metric("requests_total", finish_reason="cancelled")
    with send(api, stream=stream), send(api, stream=stream):
        api.wait_for("num_requests_waiting", 1)
        api.wait_for("num_requests_running", 1)
        with pytest.raises(openai.RateLimitError, match="queue of 1 is full") as refusal:
            ids(api, [1])
        assert refusal.value.response.headers["Retry-After"] == "1"
    for gauge in ("num_requests_waiting", "num_requests_running", "pages_in_use"):
        api.wait_for(gauge, 0)
    api.wait_for("requests_total", cancelled + 2, finish_reason="cancelled")
    stall.set()
    assert len(ids(api, [1])) == 3


def test_more_replies_than_could_ever_be_queued_is_a_400(api):
    with pytest.raises(openai.BadRequestError, match="limit is 2"):
        api.complete([1], n=3)


def test_a_body_of_too_many_objects_is_refused_before_they_are_read(api):
    response = api.http.post("/v1/responses", json={"input": [{}] * 100_000})
    assert response.status_code == 400 and "100,000 objects and arrays" in response.text


def test_a_request_for_too_many_logprobs_of_prompts_is_a_400(api, monkeypatch):
    monkeypatch.setattr("ling_jax.server.service.MAX_PROMPT_LOGPROBS", 100)
    with pytest.raises(openai.BadRequestError, match="limit of 100 log-probabilities"):
        api.complete([1, 2, 3], n=2, echo=True, logprobs=20)


def test_a_nan_is_an_error_for_its_own_request_only(api):
    before = ids(api, [1, 2])
    with pytest.raises(openai.InternalServerError, match="not finite"):
        ids(api, [1, POISON])
    with pytest.raises(openai.APIError, match="not finite"):
        list(api.complete([1, POISON], stream=True))
    with pytest.raises(openai.InternalServerError, match="not finite"):
        api.complete([1, POISON, 2], max_tokens=0, echo=True, logprobs=1)
    assert ids(api, [1, 2]) == before


def test_the_server_outlives_a_step_that_raises(api, llm, monkeypatch):
    before = ids(api, [1, 2])
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="Zero"):
        patch.setattr(llm._engine.runner, "forward", lambda *_: 1 / 0)
        ids(api, [1, 2])
    assert ids(api, [1, 2]) == before and api.http.get("/health").is_success


def test_a_body_that_never_arrives_is_given_up_on(api, monkeypatch):
    monkeypatch.setattr("ling_jax.server.guards.BODY_SECONDS", 0.05)
    with api.connect() as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
        )
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_vllms_options_are_translated():
    assert choose_layout(None, 4, 2, ep=True) == "dp=2,sp=1,tp=4,ep=8,cp=1"
    assert choose_layout(None, 4, None, ep=True, sp=2, cp=8) == "dp=1,sp=2,tp=4,ep=8,cp=8"
    assert choose_drafts(None, '{"method": "mtp", "num_speculative_tokens": 3}') == 3
    assert [parse_bytes("", x) for x in ("7", "1.5GiB", "2 kb")] == [7, 3 * 2**29, 2000]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "a2", "tp": 8}, "Give only one"),
        ({"speculative_config": '{"method": "ngram"}'}, "must be like"),
        ({"cache_bytes": "lots"}, "Give a size"),
        ({"api_key": ""}, "--api-key is empty"),
    ],
)
def test_a_bad_option_is_refused_with_the_reason(options, message):
    with pytest.raises(LingError, match=message):
        serve(port=0, **options)


def test_a_port_that_is_taken_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LingError, match="--port"):
        serve(model="never read", port=taken.getsockname()[1])


def test_replies_are_decoded_off_the_engines_thread_and_a_fault_there_ends_only_its_own(
    api, monkeypatch
):
    before, threads = ids(api, [1, 2]), []

    def push(*_):
        threads.append(threading.current_thread().name)
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="Zero"):
        patch.setattr("ling_jax.chat.decoder.ReplyDecoder.push", push)
        ids(api, [1, 2])
    assert len(threads) == 1 and threads != ["engine"] and ids(api, [1, 2]) == before
