import json
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from tests.support import read_json

DEMO = Tokenizer.from_file(DEMO_FOLDER / "tokenizer.json")  # its first 256 ids are the bytes


@pytest.fixture(scope="module")
def real():
    try:
        path = huggingface_hub.hf_hub_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"
        )
    except Exception as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be fetched: {type(error).__name__}")
    return Tokenizer.from_file(Path(path))


def pieces(tokenizer, ids, stops=()):
    detokeniser, found = Detokeniser(tokenizer, stops), []
    for token in ids:
        if not detokeniser.stopped:
            found.append(detokeniser.push(token))
    return [*found, detokeniser.finish()]


def test_a_split_character_arrives_whole_and_a_lone_byte_does_not_end_the_reply():
    assert pieces(DEMO, "é".encode() + b"\x85ok") == ["", "é", "", "\ufffdo", "k", ""]


@given(st.lists(st.sampled_from([*"aé中🙂".encode(), 0x85, 0xFF, 0x20])))
def test_any_bytes_decode_as_python_decodes_them(data):
    assert "".join(pieces(DEMO, data)) == bytes(data).decode(errors="replace")


@given(
    st.lists(st.sampled_from([b"\x85" * 19, b"\xf0\x9f" * 9, "🙂".encode(), b"a"])).map(b"".join)
)
def test_so_do_long_runs_of_stray_bytes(data):
    assert "".join(pieces(DEMO, data)) == data.decode(errors="replace")


@given(st.text("ab中", max_size=12), st.lists(st.text("ab中", min_size=1, max_size=3), max_size=2))
def test_nothing_of_a_stop_string_is_ever_given_out(text, stops):
    ends = (n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops)))
    shown = text[: next(ends, None)]
    expected = min((shown.removesuffix(stop) for stop in stops), key=len, default=shown)
    assert "".join(pieces(DEMO, text.encode(), stops)) == expected


def test_reply_tags_survive_even_if_flagged_special_and_control_tokens_do_not():
    definition = read_json(DEMO_FOLDER / "tokenizer.json")
    for token in definition["added_tokens"]:
        token["special"] = True
    tokenizer = Tokenizer(json.dumps(definition), reply_tags=LING.reply_tags)
    text = "a</think><tool_call>b</tool_call>"
    assert "".join(pieces(tokenizer, tokenizer.encode(f"{text}<|role_end|>"))) == text


def test_truncation_and_padding_saved_with_a_tokenizer_are_not_applied():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    definition = read_json(DEMO_FOLDER / "tokenizer.json") | {"truncation": truncation}
    assert Tokenizer(json.dumps(definition)).encode("12345") == list(b"12345")


@given(text=st.text() | st.just("Naïve 蚂蚁 👩‍👩‍👧  two  spaces\n\ttab"))
def test_a_real_tokenizers_text_streams_back(real, text):
    ids = real.encode(text)
    found = pieces(real, ids)
    assert "".join(found) == real.decode(ids)
    assert text.isprintable() <= ("".join(found) == text)


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_any_ids_of_a_real_tokenizer_stream_as_they_decode_at_once(real, ids):
    assert "".join(pieces(real, ids)) == real.decode(ids)
