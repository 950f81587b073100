"""Reading tiktoken.model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax import LingError
from ling_jax.models.kimi_linear.chat import CHAT_FORMAT as KIMI
from tests.chat.kimi_files import LINES, RANKED, SPECIALS, VOCAB_SIZE, write_tiktoken
from tests.chat.test_detokeniser import pieces
from tests.checkpoint.test_assets import assets


def read(folder, text=None, encoding="utf-8"):
    write_tiktoken(folder)
    if text is not None:
        (folder / "tiktoken.model").write_bytes(text.encode(encoding))
    return assets(folder, KIMI).tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read(tmp_path_factory.mktemp("kimi"))


def test_text_is_split_by_the_makers_pattern_and_then_merged(tokenizer):
    spelt = [RANKED[token] for token in tokenizer.encode("think\n123412", add_special_tokens=True)]
    assert spelt == [b"think", b"\n", b"123", b"4", b"12"]
    assert RANKED.index(b"12") not in tokenizer.encode("0012")  # digits go in threes


def test_special_tokens_follow_the_ranks_and_only_markup_has_them(tokenizer):
    text = f"<|im_end|><|tool_call_end|><|reserved_token_{VOCAB_SIZE - 2}|>"
    named = [len(RANKED) + SPECIALS.index(name) for name in ("<|im_end|>", "<|tool_call_end|>")]
    assert tokenizer.encode(text) == [*named, VOCAB_SIZE - 2]
    assert tokenizer.decode([*tokenizer.encode(text), VOCAB_SIZE]) == "<|tool_call_end|>"
    assert tokenizer.decode(tokenizer.encode_plain(text)) == text


@given(ids=st.lists(st.integers(0, len(RANKED) - 1) | st.sampled_from("é中🙂".encode())))
def test_any_ids_stream_as_python_decodes_their_bytes(tokenizer, ids):
    data = b"".join(RANKED[token] for token in ids)
    assert "".join(pieces(tokenizer, ids)) == data.decode(errors="replace")


def test_very_long_runs_neither_crash_nor_cut_a_special_token(tokenizer):
    assert len(tokenizer.encode(" " * 1_100_000)) == 1_100_000
    assert len(tokenizer.encode("a" * 24_995 + "<|im_end|>")) == 24_996


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("\r\n".join(LINES), "utf-8-sig"), ("\n \n".join(LINES[::-1]).replace("= ", "=\t"), "utf-16")],
    ids=["windows", "edited"],
)
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, tokenizer, text, encoding):
    assert read(tmp_path, text, encoding).token_bytes(600) == tokenizer.token_bytes(600)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["version https://git-lfs.github.com/spec/v1"], r"model:1: .* not a token in base64"),
        ([*LINES[:9], "Q?Q== 9"], r"model:10: .* not a token in base64"),
        ([*LINES, LINES[5]], "listed twice"),
        (LINES[:7] + LINES[8:], "no token of rank 7"),
        ([], "no token of rank 0"),
        (LINES[:20], "cut short"),
        (LINES[:-1], "cut short"),
    ],
)
def test_a_damaged_file_is_refused_even_if_it_was_read_whole_before(tmp_path, lines, message):
    read(tmp_path)
    with pytest.raises(LingError, match=message):
        read(tmp_path, "\n".join(lines))


def test_what_the_files_lack_is_named(tmp_path):
    lacking = read(tmp_path, "\n".join(["//8= 0", *LINES[1:]]))
    with pytest.raises(LingError, match="no token for the byte 0x00"):
        lacking.encode("a\0")
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(LingError, match=r"needs a tokenizer_config\.json"):
        assets(tmp_path, KIMI)
