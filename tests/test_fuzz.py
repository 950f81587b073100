"""Mutated inputs to each parser that we wrote are read or refused, and never crash it or hang.

FUZZ_CASES=100000 makes it a long run. A failure prints its case's seed and input.
"""

import json
import os
import re
import signal
from contextlib import suppress
from functools import cache
from random import Random

import numpy as np
import pytest
from demo_tasks import TOOLS

import ascend_xla_backend as ascend
from ascend_xla_backend.program.dtypes import NUMPY
from ling_jax import LLM, LingError, ToolCall
from ling_jax.chat.format import ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.checkpoint.shards import find_tensors
from ling_jax.server import guards
from ling_jax.server.apis.chat_completions import ChatBody
from ling_jax.server.apis.completions import CompletionBody
from ling_jax.server.apis.messages_body import MessagesBody
from ling_jax.server.apis.responses_body import ResponsesBody
from ling_jax.server.errors import ApiError
from ling_jax.server.service import Service
from ling_jax.server.settings import Settings
from tests.chat.test_streaming import FORMATS, WRITERS
from tests.support import DATA, user

CASES = int(os.environ.get("FUZZ_CASES", "200"))
HANG_SECONDS = 20  # of processor time, where a case takes milliseconds
WORDS = [
    *"0 -1 1e999 NaN 4294967296 null true [] {} \0 \ud800 é ² ٣".split(),
    "9" * 5000,
    "[" * 2000,
]
VALUES = [None, True, -1, 0, 1.5, 1e300, 10**30, "", "\ud800", "x" * 300, [], [[]], [{}], {}]
STORED_PROGRAM = DATA / "program.format1.txt"


@cache
def tokens_of(text):
    return [token for token in re.split(r"(<[^<>\n]*>|\W)", text) if token]


def mutated_text(text, random):
    """Replaces, drops or repeats a few runs of words, tags and marks."""
    tokens = list(tokens_of(text))
    for _ in range(random.choice([1, 1, 2, 5])):
        at, source = (random.randrange(len(tokens) + 1) for _ in range(2))
        length = random.choice([0, 1, 1, 1, 2, 12])
        borrowed = tokens[source : source + random.choice([1, 1, 12])]
        tokens[at : at + length] = random.choice([[], borrowed, borrowed, [random.choice(WORDS)]])
    return "".join(tokens)


def parts_of(value):
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_of(item)


def mutated_json(value, random):
    """Drops or replaces a few values at any depth. One time in five, it damages the text."""
    if random.random() < 0.2:
        return mutated_text(json.dumps(value), random).encode(errors="surrogatepass")
    own, value = list(parts_of(value)), json.loads(json.dumps(value))
    for _ in range(random.choice([1, 1, 2, 4])):
        nodes = [x for x in parts_of(value) if x and isinstance(x, dict | list)]
        node = random.choice(nodes or [[None]])
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = json.loads(json.dumps(random.choice(random.choice([VALUES, own]))))
        if random.random() < 0.2:
            del node[key]
    return json.dumps(value).encode()


class Hang(BaseException):
    pass


def fuzz(make, read, refusals=(), cases=CASES):
    """Returns how many of the inputs were read."""

    def hang(*_):
        raise Hang

    previous, accepted = signal.signal(signal.SIGPROF, hang), 0
    try:
        for seed in range(cases):
            given = make(Random(seed))
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            with suppress(*refusals):
                read(given)
                accepted += 1
    except (Exception, Hang) as error:
        error.add_note(f"Case {seed}: {given!a:.1500}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    return accepted


@pytest.mark.parametrize("kind", ["program", "executable"])
def test_program_and_executable_text(kind):
    text = (DATA / f"{kind}.format1.txt").read_text(encoding="utf-8")
    accepted = fuzz(lambda x: mutated_text(text, x), ascend.parse, [ascend.AscendError])
    assert 0 < accepted < CASES


def test_the_checker_the_emulator_and_the_timing_model_on_programs_with_other_numbers():
    text = STORED_PROGRAM.read_text(encoding="utf-8")
    arrays = np.load(STORED_PROGRAM.with_suffix(".npz"))
    arguments = arrays["table"], arrays["x"].astype(NUMPY[ascend.parse(text).operands[1].dtype])
    numbers = list(re.finditer(r"(?<![\w.:])\d+", text))

    def make(random):
        number = random.choice(numbers)
        other = random.choice([0, 1, int(number[0]) + 1, int(number[0]) * 2, 4095, 65536])
        return f"{text[: number.start()]}{other}{text[number.end() :]}"

    def read(text):
        program = ascend.parse(text)
        ascend.check(program)
        ascend.run(program, *arguments)
        ascend.profile(program, [arrays["table"]])

    assert 0 < fuzz(make, read, [ascend.AscendError], CASES // 10) < CASES // 10


def test_safetensors_headers(tmp_path):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
    }

    def make(random):
        text = mutated_json(header, random)
        length = random.choice([len(text)] * 20 + [0, len(text) - 1, len(text) + 9, 2**64 - 1])
        return max(0, length).to_bytes(8, "little") + text + bytes(32)

    def read(data):
        (tmp_path / "model.safetensors").write_bytes(data)
        for tensor in find_tensors(tmp_path).values():
            tensor.read_flat()

    assert 0 < fuzz(make, read, [LingError]) < CASES


@pytest.mark.parametrize("family", FORMATS)
def test_replies(family):
    """A reply is never refused, and how it is cut into pieces does not change its calls."""
    calls = (
        ("get_weather", {"city": "Oslo", "more": [1, {"a": None}]}),
        ("set_timer", {"minutes": 5}),
    )
    reasoning = FORMATS[family].reasoning
    thought = f"{reasoning.opening}Hm.{reasoning.closing}" if reasoning else ""
    text, counts = f"{thought}Well.{WRITERS[family](calls)}", set()

    def calls_in(pieces, streams):
        parser = ReplyParser(
            FORMATS[family], ReasoningState.OPTIONAL, TOOLS, streams_arguments=streams
        )
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
        return [(x.name, x.arguments) for x in parts if isinstance(x, ToolCall)]

    def read(reply):
        whole = calls_in([reply], streams=False)
        json.dumps(whole, allow_nan=False)
        assert calls_in([reply[n : n + 23] for n in range(0, len(reply), 23)], True) == whole
        counts.add(len(whole))

    fuzz(lambda x: mutated_text(text, x).replace("\ud800", "\ufffd"), read)
    assert {1, 2} <= counts


FUNCTION = TOOLS[0]["function"]
CALL = {"name": FUNCTION["name"], "arguments": '{"city": "Oslo"}'}
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, "b"]}}}}
SAMPLING = {"temperature": 0.5, "top_k": 3, "seed": 1, "logit_bias": {"5": 1}, "stop": ["a"]}
REQUESTS = {
    CompletionBody: SAMPLING
    | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2, "n": 2, "min_tokens": 1}
    | {"structured_outputs": {"regex": "a+[0-9]{2}"}, "stop_token_ids": [4]},
    ChatBody: SAMPLING
    | {
        "messages": [
            *user([{"type": "text", "text": "Hi"}]),
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Wet"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        "tool_choice": "auto",
        "chat_template_kwargs": {"enable_thinking": True},
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
    ResponsesBody: {
        "instructions": "Be brief.",
        "input": [
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "Wet"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": "required",
        "reasoning": {"effort": "low"},
    },
    MessagesBody: {
        "max_tokens": 9,
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *user("Hi"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": "Wet"}]),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
}


@pytest.fixture(scope="module")
def service():
    return Service(LLM(), Settings("demo"))


@pytest.mark.parametrize("kind", REQUESTS, ids=lambda kind: kind.__name__)
def test_requests(kind, service):
    """All that the server does with a body, up to the engine. Any other exception is a 500."""

    def read(data):
        asked = kind.read(guards.parse_object(data)).translate()
        service._check_room(len(asked.prompts) * asked.n)
        service._build_requests(asked)

    read(json.dumps(REQUESTS[kind]).encode())
    cases = CASES // len(REQUESTS)
    assert (
        0
        < fuzz(lambda x: mutated_json(REQUESTS[kind], x), read, [ApiError, LingError], cases)
        < cases
    )
