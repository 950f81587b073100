"""One server over two processes, on loopback."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from serving_client import running_server

from ling_jax import LLM
from tests.server.conftest import Api, in_this_process

pytestmark = pytest.mark.slow
LIMITS = {"max_num_seqs": 2, "prefill_chunk": 32, "max_model_len": 4096, "dtype": "float32"}
QUESTION = [{"role": "user", "content": "What is 12 + 30?"}]


@contextmanager
def two_processes(*options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options += "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port
    options += tuple(f"--{name}={value}" for name, value in LIMITS.items())
    command = sys.executable, "-m", "ling_jax.serve", *options, "--node-rank", 1, "--headless"
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as follower:
        try:
            with running_server(*options) as leader:
                yield leader, follower
        finally:
            follower.kill()


def replies(api):
    """A chat, a seeded reply, a scored prompt, and then a hit in the prefix cache."""
    long = list(range(100))
    calls = (
        lambda: api.chat(QUESTION, temperature=0).choices[0].message.content,
        lambda: api.complete(long, seed=1, temperature=2, max_tokens=8).choices[0].text,
    )
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda call: call(), calls))
    scored = api.complete("12 + 30", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    again = api.complete(long, temperature=0, max_tokens=8)
    cached = again.usage.prompt_tokens_details.cached_tokens
    return [*texts, again.choices[0].text, cached], scored.token_logprobs[1:]


def test_two_processes_give_the_replies_of_one_and_stop_together():
    with in_this_process(LLM(prefix_caching=True, **LIMITS)) as api:
        expected, expected_scores = replies(api)
    with two_processes("--layout", "tp=2,ep=2", "--drafts", 1) as (leader, follower):
        found, scores = replies(Api(leader.url))
        leader.process.send_signal(signal.SIGTERM)
        assert (leader.process.wait(60), follower.wait(60)) == (0, 0), leader.log
    assert found == expected and found[0] == "12 + 30 = 42" and found[-1] == 64
    assert scores == pytest.approx(expected_scores, abs=1e-3)


def test_if_a_follower_dies_requests_get_an_error_health_fails_and_the_server_exits():
    with two_processes("--layout", "pp=2") as (leader, follower):
        api = Api(leader.url)
        body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with api.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            follower.kill()
            events = [json.loads(x.removeprefix("data: ")) for x in lines if "[DONE]" not in x]
        assert "Process 1 has died" in events[-1]["error"]["message"]
        assert api.http.get("/health").status_code == 503
        assert leader.process.wait(60) == 1
    time.sleep(0.1)  # for the thread that reads its log
    assert "Traceback" not in "".join(leader.log)


def test_if_the_front_end_dies_its_follower_exits():
    with two_processes("--layout", "dp=2") as (leader, follower):
        leader.process.kill()
        errors = follower.communicate(timeout=60)[1]
    assert follower.returncode == 1 and "Process 0 has died" in errors and "Traceback" not in errors
