"""Images through the engine, the API, the server and the command line."""

import json
import sys
from dataclasses import replace

import numpy as np
import openai
import pytest
from PIL import Image
from safetensors.numpy import load_file

from ling_jax import LLM, ImagePrompt, LingError, SamplingParams
from ling_jax.cli import app, generate
from ling_jax.engine.pool import Pool
from ling_jax.errors import PromptTooLong
from ling_jax.llm.internals import internals_of
from tests.images.support import image_part, noise, saved
from tests.images.test_reading import claiming
from tests.server.conftest import in_this_process
from tests.support import DATA, demo, edit_json, edit_tensors, read_json, small_checkpoint, user

PAD, START, END = 465, 466, 467  # the ids that follow the demo's own
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
WIDE, OTHER_WIDE = noise(192, 320), noise(192, 320, seed=1)  # of 60 tokens
SMALL = noise(64, 96, seed=2)  # of 6


def text_part(text):
    return {"type": "text", "text": text}


def asking(*images, text="What is 12 + 30?"):
    return user([*map(image_part, images), text_part(text)])


def assert_same(outputs, expected):
    for output, reference in zip(outputs, expected, strict=True):
        assert output.token_ids == reference.token_ids
        found, wanted = ([x.logprob for x in each.logprobs] for each in (output, reference))
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def write_checkpoint(path):
    """A small Ling with a tower, an MTP layer and the demo's tokenizer."""
    fixture = read_json(DATA / "ling3_vl_composed" / "config.json")
    vision = {key: fixture[key] for key in ("architectures", "vision_config", "mrope_section")}
    sizes = {"qk_rope_head_dim": 16, "rope_theta": 100, "num_nextn_predict_layers": 1}
    small_checkpoint(path, with_tokenizer=True, image_token_id=PAD, **vision, **sizes)
    added = read_json(path / "tokenizer.json")["added_tokens"]
    for number, name in ((PAD, "image_pad"), (START, "vision_start"), (END, "vision_end")):
        added.append(added[0] | {"id": number, "content": f"<|{name}|>"})
    edit_json(path / "tokenizer.json", added_tokens=added)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("vision") / "model")


@pytest.fixture(scope="module")
def llm(folder):
    """It takes one prompt at a time, whole. It compiles nothing until it is run."""
    return LLM(folder, "cpu", "float32", max_model_len=256, max_num_seqs=1, prefill_chunk=256)


def test_each_image_in_a_chat_becomes_a_run_of_placeholders(llm):
    messages = [*asking(WIDE), {"role": "assistant", "content": "42"}, *asking(SMALL, SMALL)]
    marks = [token for token in llm.encode(messages) if token in (START, PAD, END)]
    assert marks == [START, *[PAD] * 60, END, *[START, *[PAD] * 6, END] * 2]


def test_a_placeholder_in_a_users_text_is_not_an_image(llm):
    quoted = text_part("<|vision_start|><|image_"), text_part("pad|><|image_pad|>")
    ids = llm.encode(user([*quoted, image_part(SMALL)]))
    assert (ids.count(START), ids.count(PAD)) == (1, 6)


def test_raw_text_has_one_placeholder_for_each_image(llm):
    assert llm.encode("1<|image_pad|>2", images=[SMALL])[1:-1] == [PAD] * 6


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        ([1, *[PAD] * 5], [SMALL], "unbroken runs of 6 placeholders"),
        ([*[PAD] * 5, 1, PAD], [SMALL], "unbroken runs of 6 placeholders"),
        ("No placeholder", [SMALL], "its text has 0 placeholders"),
        ([PAD] * 6, SMALL, "must be a list"),
        ([PAD] * 6, ["missing.png"], "missing.png cannot be read"),
        (user("Hi"), [SMALL], "as parts of its messages"),
        (user([{"type": "image_url", "image_url": {}}]), None, "has no URL"),
    ],
)
def test_images_that_do_not_suit_their_prompt_are_refused(llm, prompt, images, message):
    with pytest.raises(LingError, match=message):
        llm.encode(prompt, images=images)


def test_an_image_too_large_for_the_context_is_refused_before_decoding(llm):
    with pytest.raises(PromptTooLong, match="images of 1,024 tokens"):
        llm.encode([PAD], images=[claiming(1024, 1024)])


def test_a_model_with_no_tower_refuses_images_by_name(tmp_path):
    with pytest.raises(LingError, match="the demo model reads only text"):
        demo().chat(asking(SMALL))
    path = write_checkpoint(tmp_path / "stripped")
    tower = [
        x for x in load_file(path / "model.safetensors") if "visual" in x or "linear_proj" in x
    ]
    edit_tensors(path, lambda tensors: [tensors.pop(name) for name in tower])
    with pytest.raises(LingError, match="stripped reads only text"):
        LLM(path, "xla", max_model_len=64).logits([PAD] * 6, images=[SMALL])


@pytest.mark.slow
def test_batching_chunks_drafts_preemption_and_cached_prefixes_change_no_reply(folder, llm):
    chats = user("What is 12 + 30? " * 5), asking(WIDE, SMALL), asking(SMALL, WIDE)
    params = replace(GREEDY, max_tokens=48)
    options = {"max_num_seqs": 3, "prefill_chunk": 32, "drafts": 2, "prefix_caching": True}
    busy = LLM(folder, "cpu", "float32", max_model_len=256, **options)
    [scheduler] = internals_of(busy).engine.schedulers
    scheduler.pages = Pool(3)  # each of these starts in one, and ends in two
    scheduler.restart()

    streams = [busy.stream(chat, params) for chat in chats]
    assert_same([stream.output for stream in streams], llm.generate(chats, params))
    assert streams[2]._generation.preemptions
    assert streams[2].output.drafted_tokens

    # These have the same token ids. The state is saved after 64 of them, inside the first image.
    chats = asking(WIDE, SMALL), asking(WIDE, SMALL), asking(OTHER_WIDE, SMALL)
    outputs = [busy.chat(chat, GREEDY) for chat in chats]
    assert_same(outputs, llm.generate(chats, GREEDY))
    assert [output.cached_tokens for output in outputs[1:]] == [64, 0]
    assert outputs[0].logprobs != outputs[2].logprobs

    ids = llm.encode(chats[0])
    in_chunks, whole = (each.mtp_logits(ids, images=[WIDE, SMALL]) for each in (busy, llm))
    np.testing.assert_allclose(in_chunks, whole, atol=1e-4)


@pytest.mark.slow
def test_replicas_encode_their_own_images_over_their_ranks(folder, llm):
    large = noise(288, 320)  # in a larger shape than the others
    prompts = [ImagePrompt(llm.encode(asking(x)), [x]) for x in (large, SMALL)]
    options = {"max_model_len": 256, "max_num_seqs": 2, "prefill_chunk": 32}
    spread = LLM(folder, "cpu", "float32", "dp=2,sp=2,tp=2", **options)
    assert_same(spread.generate(prompts, GREEDY), llm.generate(prompts, GREEDY))


@pytest.mark.slow
def test_the_server_takes_data_urls_and_no_others(llm, tmp_path):
    (tmp_path / "picture.png").write_bytes(saved(SMALL))
    expected = llm.chat(asking(SMALL), GREEDY)
    options = {"ignore_eos": True, "return_token_ids": True}
    with in_this_process(llm) as api:
        reply = api.chat(asking(SMALL), temperature=0, max_tokens=12, extra_body=options)
        assert reply.choices[0].token_ids == expected.token_ids
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
        for url in (str(tmp_path / "picture.png"), f"{api.url}/health"):
            with pytest.raises(openai.BadRequestError, match="nothing is fetched"):
                api.chat(user([{"type": "image_url", "image_url": {"url": url}}]))


@pytest.mark.slow
def test_the_command_line_takes_several_images(llm, tmp_path, monkeypatch, capsys):
    arguments = ["What is 12 + 30?", "--json", "--temperature", "0", "--max-tokens", "4"]
    for name, pixels in (("wide.png", WIDE), ("small.webp", SMALL)):
        Image.fromarray(pixels).save(tmp_path / name, lossless=True)
        arguments += "--image", str(tmp_path / name)
    monkeypatch.setattr(generate, "LLM", lambda *_, **options: llm)
    monkeypatch.setattr(sys, "argv", ["ling-jax", "generate", *arguments])
    with pytest.raises(SystemExit) as ending:
        app.main()
    assert not ending.value.code
    expected = llm.chat(asking(WIDE, SMALL), replace(GREEDY, max_tokens=4))
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.token_ids
