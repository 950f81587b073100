"""Kimi K3's prompts."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_jax import LingError
from ling_jax.chat.prompt import write_prompt
from ling_jax.chat.request import ChatRequest
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.models.kimi_k3.chat import CHAT_FORMAT as K3
from tests.chat.kimi_files import SPECIALS, write_tiktoken
from tests.checkpoint.test_assets import assets
from tests.support import DATA, read_json, user


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return assets(write_tiktoken(tmp_path_factory.mktemp("k3")), K3).tokenizer


def converted():
    """Some releases have a tokenizer.json instead, in which the markers are not flagged special."""
    definition = read_json(DEMO_FOLDER / "tokenizer.json")
    first = definition["added_tokens"][0]
    definition["added_tokens"] = [
        first | {"id": token_id, "content": name, "special": False}
        for token_id, name in enumerate(SPECIALS, len(definition["model"]["vocab"]))
    ]
    return Tokenizer(json.dumps(definition))


def test_prompts_are_those_of_mlx_vlms_renderer_segment_for_segment(tokenizer):
    """scripts/write_k3_prompts.py wrote the cases."""
    lines = (DATA / "k3_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    assert lines
    for case in map(json.loads, lines):
        request = ChatRequest(**case["request"], measure_image=lambda part: (30, 20))
        segments = write_prompt(request, K3, None, tokenizer)
        assert [[x.text] if x.is_markup else x.text for x in segments] == case["segments"]


@pytest.mark.parametrize("file", ["tiktoken.model", "tokenizer.json"])
def test_no_text_of_a_users_becomes_a_special_token(tokenizer, file):
    tokenizer = tokenizer if file == "tiktoken.model" else converted()
    special = {tokenizer.vocabulary[name] for name in SPECIALS}

    def special_ids(text):
        call = {"id": text, "function": {"name": text, "arguments": {text: text, "x": [text]}}}
        halves = [{"type": "text", "text": half} for half in (text[:4], text[4:])]
        messages = [
            {"role": "system", "content": "", "tools": [{"name": text}]},
            {"role": "user", "name": text, "content": halves},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        request = ChatRequest(messages, [{"name": text}], schema={"const": text})
        ids = tokenizer.encode_segments(write_prompt(request, K3, None, tokenizer))
        return [token for token in ids if token in special]

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from([*SPECIALS, '"', "<|", "sep|>"]), min_size=1).map("".join))
    def check(text):
        assert special_ids(text) == special_ids("Hello")

    check()


def test_images_are_measured_in_the_order_that_the_prompt_has_them(tokenizer):
    calls = [{"id": name, "function": {"name": "f"}} for name in "ab"]
    messages = [{"role": "assistant", "tool_calls": calls}]
    for name in "ba":
        image = {"type": "image", "image": name}
        messages.append({"role": "tool", "tool_call_id": name, "content": [image]})
    seen = []
    request = ChatRequest(messages, measure_image=lambda x: seen.append(x["image"]) or (1, 1))
    write_prompt(request, K3, None, tokenizer)
    assert seen == ["a", "b"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (ChatRequest([{"role": "tool", "content": "7"}]), "answers no call"),
        (ChatRequest(user("Hi"), effort="most"), "Give one of none"),
        (ChatRequest(user("Hi"), [{"name": "f", "x": {1}}]), "cannot be written as JSON"),
    ],
)
def test_what_cannot_be_written_is_refused(tokenizer, request_, message):
    with pytest.raises(LingError, match=message):
        write_prompt(request_, K3, None, tokenizer)


def test_a_continued_message_is_left_open_and_an_effort_takes_the_nearest_level(tokenizer):
    def text(*turns, **options):
        segments = write_prompt(ChatRequest([*user("Hi"), *turns], **options), K3, None, tokenizer)
        return "".join(segment.text for segment in segments)

    started = text(
        {"role": "assistant", "content": "So"}, thinking=False, continue_final_message=True
    )
    assert started == text(thinking=False) + "So"
    assert text(effort="minimal") == text(effort="low") != text(effort="xhigh") == text()
    assert text(effort="none") == text(thinking=False)


def test_a_tokenizer_without_the_markers_is_refused():
    other = Tokenizer.from_file(DEMO_FOLDER / "tokenizer.json")
    with pytest.raises(LingError, match=r"has no <\|close\|>"):
        write_prompt(ChatRequest(user("Hi")), K3, None, other)
