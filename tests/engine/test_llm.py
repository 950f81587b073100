import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, Conversation, LingError, SamplingParams
from ling_jax.chat.tokenizer import Tokenizer
from tests.support import edit_json, edit_tensors, small_checkpoint, user

OPTIONS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4, "prefill_chunk": 32}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("llm") / "model", with_tokenizer=True)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS)


def test_a_seeded_reply_is_the_same_alone_and_in_a_batch_larger_than_the_slots(llm):
    prompts = [list(range(n, 6 * n)) for n in range(1, 10)]
    params = [SamplingParams(temperature=1, seed=n, max_tokens=3 + n) for n in range(9)]
    alone = [llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    assert llm.generate(prompts, params) == alone
    assert llm.generate([prompts[8]], params[7])[0].token_ids[:5] != alone[8].token_ids[:5]


def test_streamed_pieces_join_to_the_whole_reply(llm):
    [whole] = llm.generate("Hello", GREEDY)
    stream = llm.stream("Hello", GREEDY)
    pieces = list(stream)
    assert len(pieces) > 3 and "".join(pieces) == whole.text and stream.output == whole


def test_an_abandoned_stream_gives_back_its_slot_and_pages(llm):
    next(llm.stream("Hello", SamplingParams(ignore_eos=True)))
    closed = llm.stream("Hello", SamplingParams(ignore_eos=True))
    next(closed)
    closed.close()
    assert closed.output.finish_reason == "cancelled"
    llm._engine.step()
    [scheduler] = llm._engine.schedulers
    assert llm._engine.is_idle and len(scheduler.slots.free) == len(scheduler.pages.free) == 4


def test_a_stop_string_ends_the_reply_and_is_left_out(llm):
    [whole] = llm.generate("Hello", GREEDY)
    stop = whole.text[8:12]
    params = SamplingParams(temperature=0, ignore_eos=True, stop=["never written", stop])
    [cut] = llm.generate("Hello", params)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_ids_that_the_tokenizer_lacks_are_never_sampled(llm, folder):
    known = Tokenizer.from_file(folder / "tokenizer.json").known_ids
    assert len(known) < 480  # of 512, so a uniform draw would soon find the rest
    params = [SamplingParams(temperature=1e6, top_p=1, seed=n, ignore_eos=True) for n in range(8)]
    drawn = [token for out in llm.generate(["a"] * 8, params) for token in out.token_ids]
    assert len(drawn) == 8 * 63 and set(drawn) <= known


@pytest.mark.parametrize("source", ["config", "generation number", "generation list", "tokenizer"])
def test_a_stop_id_from_any_source_stops_the_reply_and_is_not_shown(llm, tmp_path, source):
    [free] = llm.generate("Hello", GREEDY)
    ends = free.token_ids[3]
    folder = small_checkpoint(
        tmp_path / "m", True, eos_token_id=ends if source == "config" else 509
    )
    given = {"generation number": ends, "generation list": [510, ends]}.get(source, 510)
    edit_json(folder / "generation_config.json", eos_token_id=given)
    if source == "tokenizer":
        names = {
            n: name for name, n in Tokenizer.from_file(folder / "tokenizer.json").vocabulary.items()
        }
        edit_json(folder / "tokenizer_config.json", eos_token={"content": names[ends]})
    [output] = LLM(folder, **OPTIONS).generate("Hello", SamplingParams(temperature=0))
    assert (output.token_ids, output.finish_reason) == (free.token_ids[:3], "stop")
    assert free.text.startswith(output.text.rstrip("\ufffd")) and len(output.text) < len(free.text)


def test_logits_that_are_not_finite_end_the_reply_with_an_error(tmp_path):
    folder = small_checkpoint(tmp_path / "m")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    [output] = LLM(folder, **OPTIONS).generate([[1, 2]])
    assert (output.token_ids, output.finish_reason) == ([], "error")


def test_the_engine_recovers_from_an_interrupted_step(llm, monkeypatch):
    [expected] = llm.generate("Hello", GREEDY)
    bystander = llm.stream("Hello", GREEDY)
    next(bystander)

    def interrupted(*_):
        llm._engine.runner.caches[0].states.delete()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.runner, "forward", interrupted)
        llm.generate("Hello", GREEDY)
    assert llm.generate("Hello", GREEDY) == [expected] == [bystander.output]


def test_an_enclosing_emulate_outranks_the_chip_option(folder):
    llm, before = LLM(folder, "ascend", chip="910B4", **OPTIONS), ascend.launches()
    llm.logits([1])
    between = ascend.launches()
    with ascend.emulate("910_9391"):
        llm.logits([1])
    assert {chip for _, chip in between - before} == {"910B4"}
    assert {chip for _, chip in ascend.launches() - between} == {"910_9391"}


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([""], "prompt is empty"),
        ([[1], [512]], "Prompt 2: Token id 512 .* from 0 to 511"),
        ([[1.5]], "A prompt is text"),
        (user("Hi")[0], "A prompt is text"),
        ([[1] * 64], "64 tokens.*raise max_model_len"),
        (["a" * 10**7], "10,000,000 characters"),
        (["\ud800"], "not valid Unicode"),
        ([[{"role": "robot", "content": "Hi"}]], "needs a `role`"),
        ([user(None)], "must be a string"),
    ],
)
def test_a_bad_prompt_is_refused_with_the_reason(llm, prompts, message):
    with pytest.raises(LingError, match=message):
        llm.generate(prompts)
    llm._engine.step()
    assert llm._engine.is_idle


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "Choose bfloat16 or float32"),
        ({"layout": "tp=3"}, "8 attention heads do not divide among 3 ranks"),
        ({"layout": "dp=16"}, "JAX_NUM_CPU_DEVICES=16"),
        ({"coordinator": "127.0.0.1:1"}, "Give all three"),
        ({"chip": "910B3"}, "for the ascend backend"),
        ({"backend": "ascend", "chip": "H100"}, "no chip 'H100'"),
        ({"max_model_len": 10**6}, "at most 8,192"),
        ({"prefill_chunk": 0}, "prefill_chunk is 0"),
        ({"drafts": 4}, "drafts is 4, but it can be at most 3"),
        ({"cache_bytes": 1000}, "one sequence of 8,192 tokens needs"),
    ],
)
def test_a_bad_option_is_refused_with_the_reason(options, message):
    jax.devices()  # or the layout could still make as many as it needs
    with pytest.raises(LingError, match=message):
        LLM(**options)


@pytest.mark.parametrize("ending", [{"max_tokens": 12}, {}], ids=["length", "stop id"])
def test_tokens_past_a_stop_string_are_not_part_of_the_reply(ending):
    """A server decodes on another thread, and so may come to a stop string late."""
    llm = LLM(max_num_seqs=1, prefill_chunk=32)
    chat, params = Conversation(user("What is 12 + 30?")), SamplingParams(stop="2", **ending)
    [prompt] = llm.generate([chat], params)
    [late] = llm._request_builder.build(chat, params)
    llm._engine.submit(late.generation)
    while not late.generation.finish_reason:
        llm._engine.step()
    late.decode()
    assert late.generation.reply_length > late.reply_length
    assert (late.token_ids, late.finish_reason, late.stop_id) == (prompt.token_ids, "stop", None)
    assert "".join(piece.text for piece in late.decoder.pieces) == prompt.text
