"""Requests in words, against a scripted server on the loopback."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from ascend_xla_backend.operators.reply_grammar import REPLY_GRAMMAR
from tests.operators.support import assert_stopped

WORDS = "Halve x, <b>which</b> is 2 by 4."


def reply(formula, **more):
    return json.dumps({"inputs": {"x": {"shape": [2, 4]}}, "formula": formula} | more)


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        answer = self.server.replies.pop(0)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.replies = [], []
        server.options = "--endpoint", f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_model_sees_each_gates_error_and_the_user_sees_its_formula(build, server, monkeypatch):
    monkeypatch.setenv("ASCEND_API_KEY", "key")
    right = reply("def halve(x):\n    return x / 2")
    server.replies += [
        "I would rather not.",
        reply("def f(x):\n    y = x * 2\n    return jnp.log(y)"),
        f"<think>{{hmm}}</think>Here:\n```json\n{right}\n```",
    ]
    assert build(*server.options, "--model", "m", request=WORDS).status == "passed"
    path, key, body = server.asked[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer key", "m")
    asked, first, second = (x["content"] for x in body["messages"] if x["role"] == "user")
    assert asked == WORDS and "no JSON" in first and "formula:3: on the random inputs" in second
    report = Path("out/package/report.md").read_text()
    assert "Confirm this formula" in report and "\n        return x / 2\n" in report
    assert f"\n\n    {WORDS}\n\n" in report
    assert len(build(request=WORDS).unchanged) == 7 and len(server.asked) == 3


@pytest.mark.parametrize(
    "answer",
    [
        reply("import trap\ndef f(x):\n    return x"),
        reply("def f(x):\n    import trap\n    return x"),
        reply("def f(x):\n    y = open('sprung', 'w')\n    return x"),
        reply("def f(x):\n    while True:\n        x = x + 1\n    return x"),
        reply("def f(x):\n    return f(x)"),
        reply(None, function="trap.py:f"),
        reply("def f(x):\n    return x + 1", chip="chip.toml"),
        reply("def f(x):\n    return x + 1", tolerance=9),
        reply("def f(x):\n    return jnp.ones((99999, 99999)) @ jnp.ones(99999)"),
    ],
    ids=range(9),
)
def test_a_hostile_reply_is_refused_with_nothing_run(build, server, answer, monkeypatch):
    Path("trap.py").write_text("open('sprung', 'w')\nf = abs")
    Path("chip.toml").write_text("groups = 2")
    monkeypatch.syspath_prepend(".")
    server.replies += [answer] * 9
    outcome = build(*server.options, "--rounds", "2", request=WORDS)
    assert_stopped(outcome, "specify", outcome.error["kind"])
    assert len(server.asked) == 3 and outcome.state["stages"]["specify"]["retries"] == 2
    assert not Path("sprung").exists() and "trap" not in sys.modules


def test_there_is_no_default_endpoint(build):
    outcome = build(request=WORDS)
    assert_stopped(outcome, "specify", "endpoint")
    assert "--endpoint" in outcome.error["fix"]


@pytest.mark.parametrize("answer", [500, 302, ["not text"]])
def test_a_faulty_endpoint_is_asked_once_and_not_followed(build, server, answer):
    server.replies.append(answer)
    assert_stopped(build(*server.options, request=WORDS), "specify", "endpoint")
    assert len(server.asked) == 1


def test_what_the_user_fixed_overrides_the_model(build, server):
    Path("request.toml").write_text(f'words = "{WORDS}"\ntarget_us = 0.01\ncases = ["ties"]')
    server.replies.append(reply("def f(x):\n    return x / 2", target_us=999))
    assert_stopped(build(*server.options), "tune", "too_slow")


@pytest.mark.parametrize(
    ("body", "is_allowed"),
    [
        ("y = x / 2.5\n    return nn.softmax(-y[:, None], axis=-1).astype(jnp.float16)", True),
        ("def step(h, t):\n        return h + t, h\n    return lax.scan(step, x[0], x)", True),
        ("import os\n    return x", False),
        ("return jnp.load(x)", False),
        ("return x.__class__", False),
    ],
)
def test_the_grammar_admits_formulas_in_the_vocabulary_and_no_others(body, is_allowed):
    inputs = {"x": {"shape": [2, 4], "dtype": "float32", "range": [-8, 8]}}
    text = json.dumps({"name": "f", "inputs": inputs, "formula": f"def f(x):\n    {body}"})
    matcher = LLMatcher(LLTokenizer("byte"), REPLY_GRAMMAR, log_level=0)
    assert (matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()) == is_allowed


def test_a_wrong_formula_is_shown_for_confirming_and_the_grammar_is_sent_if_asked(build, server):
    server.replies.append(reply("def halve(x):\n    return x * 2"))
    build(*server.options, "--constrain", request=WORDS)
    assert server.asked[0][2]["structured_outputs"] == {"grammar": REPLY_GRAMMAR}
    report = Path("out/package/report.md").read_text()
    assert report.index("cannot tell whether it is what you meant") < report.index("return x * 2")
