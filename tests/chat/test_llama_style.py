"""A SentencePiece-style checkpoint with the plain chat format, from its files to a reply's text.

The expected tokens are those that transformers 5.27.1 gives.
"""

from datetime import datetime
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from ling_jax import Conversation, LingError, SamplingParams
from ling_jax.chat.format import ChatFormat
from ling_jax.llm.prompts import PromptEncoder
from ling_jax.llm.request_builder import RequestBuilder
from tests.checkpoint.test_assets import assets
from tests.support import edit_json, user

VOCAB = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁ab", "▁a", "▁b"]
TEMPLATE = "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}"


def definition(style):
    """A tokenizer.json with SentencePiece's spaces in either of the forms that it is saved in."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": x, "special": True, **flags} for n, x in enumerate(VOCAB[:3])]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    found = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: n for n, token in enumerate(VOCAB)},
            "merges": [["▁", "a"], ["▁", "b"]],
        },
    }

    def replacing(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    if style == "metaspace":
        metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
        found["pre_tokenizer"] = metaspace | {"prepend_scheme": "first"}
        steps = [metaspace | {"prepend_scheme": "always"}, {"type": "ByteFallback"}]
    else:
        marks = [{"type": "Prepend", "prepend": "▁"}, replacing(" ", "▁")]
        found["normalizer"] = {"type": "Sequence", "normalizers": marks}
        steps = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return found | {"decoder": {"type": "Sequence", "decoders": steps}}


def load(folder, style="metaspace", **settings):
    edit_json(folder / "tokenizer.json", **definition(style))
    edit_json(folder / "special_tokens_map.json", bos_token={"content": "<s>"}, eos_token="</s>")
    defaults = {"chat_template": TEMPLATE, "eos_token": "<unk>"}
    edit_json(folder / "tokenizer_config.json", **defaults | settings)
    encoder = PromptEncoder("m", assets(folder, ChatFormat()), len(VOCAB), 64, 64, int)
    return RequestBuilder(encoder, np.random.SeedSequence(0))


@pytest.fixture(params=["metaspace", "prepend"])
def builder(request, tmp_path):
    return load(tmp_path, request.param)


def tokens(builder, prompt):
    return [VOCAB[n] for n in builder.encoder.encode(prompt, reply_room=1)]


def test_raw_text_and_chats_each_get_one_bos(builder):
    assert tokens(builder, "a b") == ["<s>", "▁a", "▁b"]
    assert tokens(builder, user("a b")).count("<s>") == 1
    assert builder.encoder.assets.stop_ids == {2}


@pytest.mark.parametrize("style", ["metaspace", "prepend"])
@pytest.mark.parametrize(("legacy", "first"), [(True, "▁a"), (False, "a")])
def test_the_llama_tokenizer_class_decides_the_space_after_bos(tmp_path, style, legacy, first):
    builder = load(tmp_path, style, tokenizer_class="LlamaTokenizer", legacy=legacy)
    assert tokens(builder, user("a")) == ["<s>", first]


def test_a_tokenizer_that_prepends_no_space_strips_none(tmp_path):
    builder = load(tmp_path, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    assert tokens(builder, "a b") == ["<s>", "a", "▁b"]
    assert builder.encoder.tokenizer.decode([VOCAB.index("▁a")]) == " a"


def test_a_token_table_in_the_config_adds_tokens_and_supersedes_the_token_map(tmp_path):
    table = {str(len(VOCAB)): {"content": "<end>", "special": True}}
    encoder = load(tmp_path, added_tokens_decoder=table, eos_token="<end>").encoder
    assert encoder.tokenizer.encode("<end>") == [len(VOCAB)]
    assert encoder.assets.stop_ids == {len(VOCAB)}
    with pytest.raises(LingError, match="`added_tokens_decoder` must map ids"):
        load(tmp_path, added_tokens_decoder={"first": "<end>"})


def test_every_id_in_a_list_of_end_ids_stops_a_reply(tmp_path):
    edit_json(tmp_path / "generation_config.json", eos_token_id=[7, 9])
    assert load(tmp_path).encoder.assets.stop_ids == {2, 7, 9}


def test_a_template_sees_the_date_and_no_key_that_is_empty(tmp_path):
    source = "{{ strftime_now('%Y') }} {{ messages[0] | list }} {{ documents is none }}"
    template = load(tmp_path, chat_template=source).encoder.assets.template
    message = {"role": "assistant", "content": "a", "name": None, "tool_calls": []}
    before = datetime.now().year
    year, rest = template.render([message]).split(" ", 1)
    assert before <= int(year) <= datetime.now().year
    assert rest == "['role', 'content'] True"


def test_smollm2_is_tokenized_as_transformers_tokenizes_it():
    try:
        folder = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*token*.json"
        )
    except Exception as error:
        pytest.skip(f"SmolLM2's tokenizer cannot be fetched: {type(error).__name__}")
    encoder = PromptEncoder("m", assets(Path(folder), ChatFormat()), 49152, 64, 64, int)
    assert encoder.encode("  30", reply_room=1) == [216, 216, 35, 32]
    system = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018]
    system += [411, 407, 19712, 8182, 2, 198]
    turns = [1, 4093, 3805, 216, 35, 32, 2, 198, 1, 520, 9531, 198]
    assert encoder.encode(user("  30"), reply_room=1) == system + turns


def test_a_quoted_control_token_stays_text_and_gains_no_space(builder):
    ids = builder.encoder.encode(user("a</s>b"), reply_room=1)
    assert builder.encoder.tokenizer.decode(ids) == "a</s>b"


@pytest.mark.parametrize(("prompt", "space"), [("a", " "), (user("a"), "")])
def test_a_continuation_keeps_its_leading_space_and_characters_come_whole(builder, prompt, space):
    [request] = builder.build(prompt, SamplingParams())
    for token in builder.encoder.tokenizer.encode("b  é中 a"):
        request.decoder.push(token, None)
    request.decoder.finish()
    assert "".join(piece.text for piece in request.decoder.pieces) == f"{space}b  é中 a"


def test_a_schema_is_enforced_over_byte_fallback_tokens(builder):
    [request] = builder.build(user("a"), SamplingParams(json_schema={"const": ["a b", "é"]}))
    generation, random = request.generation, np.random.default_rng(0)
    while not generation.finish_reason:
        logits = random.standard_normal((1, len(VOCAB)))
        generation.advance(0, len(generation.token_ids), list(logits), now=0)
    assert generation.finish_reason == "stop", generation.error
    request.decode()
    text = "".join(piece.text for piece in request.decoder.pieces)
    assert text in ('["a b","é"]', '["a b", "é"]')


def test_tools_are_refused_unless_they_may_not_be_called(builder):
    tools = [{"name": "f"}]
    for choice in ("auto", "required", {"function": {"name": "f"}}):
        with pytest.raises(LingError, match="Tool calls are not supported for m"):
            builder.build(Conversation(user("a"), tools, tool_choice=choice), SamplingParams())
    assert builder.build(Conversation(user("a"), tools, tool_choice="none"), SamplingParams())


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ({"temperature": 0.7}, {}, (0, 1, 50, 1)),
        ({}, {"temperature": 0.7}, (0.7, 1, 50, 1)),
        ({"do_sample": True, "top_k": 0, "repetition_penalty": 1.1}, {}, (1, 1, 0, 1.1)),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.0}, (0, 1, 50, 1)),
    ],
)
def test_sampling_defaults_are_those_of_transformers(tmp_path, config, asked, expected):
    edit_json(tmp_path / "generation_config.json", **config)
    [request] = load(tmp_path).build("a", SamplingParams(**asked))
    params = request.generation.sampler.params
    assert (params.temperature, params.top_p, params.top_k, params.repetition_penalty) == expected


@pytest.mark.parametrize(("asked", "expected"), [({}, 0.05), ({"min_p": 0}, 0)])
def test_min_p_defaults_to_the_generation_config(tmp_path, asked, expected):
    edit_json(tmp_path / "generation_config.json", min_p=0.05)
    [request] = load(tmp_path).build("a", SamplingParams(**asked))
    assert request.generation.sampler.params.min_p == expected
