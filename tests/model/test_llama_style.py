"""Llama and Qwen3, against transformers."""

import json

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, LingError, SamplingParams
from ling_jax.models.registry import parse_config
from tests.support import BACKENDS, DATA, read_json

GREEDY = SamplingParams(temperature=0, max_tokens=24)
CHECKPOINTS = ["llama", "llama3", "qwen3", "qwen3_moe"]


def cases(settings, quick):
    """Every checkpoint under every setting. Compiling is slow, so only a few are quick tests."""
    return [
        pytest.param(name, x, marks=[pytest.mark.slow] * ((name, x) not in quick))
        for name in CHECKPOINTS
        for x in settings
    ]


def check_against_transformers(llm, name):
    expected = np.load(DATA / name / "expected.npz")
    ids = expected["input_ids"]
    assert np.abs(llm.logits(ids) - expected["logits"]).max() < 2e-4
    [output] = llm.generate([ids], GREEDY)
    assert output.token_ids == expected["greedy_ids"].tolist()
    decoded = llm.logits([*ids, *output.token_ids[:-1]], decode_from=len(ids))
    assert np.abs(decoded[-24:] - expected["greedy_logits"]).max() < 2e-4


def load(name, backend, layout=None, **options):
    return LLM(DATA / name, backend, "float32", layout, prefill_chunk=32, **options)


QUICK = {("llama", "ascend"), ("llama3", "xla"), ("qwen3", "cpu"), ("qwen3_moe", "cpu")}


@pytest.mark.parametrize(("name", "backend"), cases(BACKENDS, QUICK))
def test_float32_gives_transformers_logits_and_greedy_tokens(name, backend):
    before = ascend.launches()
    check_against_transformers(load(name, backend), name)
    emulated = {kernel for kernel, _ in ascend.launches() - before}
    assert ({"gqa_prefill", "gqa_decode", "matmul"} <= emulated) == (backend == "ascend")


@pytest.mark.parametrize(("name", "layout"), cases(["tp=2", "dp=2,tp=2"], {("llama3", "tp=2")}))
def test_a_layout_gives_the_same(name, layout):
    check_against_transformers(load(name, "xla", layout), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("llama", "cpu", "tp=3"),  # 9 and 3 heads divide
        ("llama", "xla", "sp=2,tp=2,cp=2"),
        ("llama", "ascend", "tp=2"),
        ("qwen3", "cpu", "tp=8"),  # 4 ranks share each key-value head
        ("qwen3", "xla", "tp=4,cp=2"),  # and here 2 spread its cache between them
        ("qwen3", "xla", "tp=2,rules.kv_heads=none"),
        ("qwen3_moe", "ascend", "dp=2,tp=2,ep=4"),
        ("qwen3_moe", "xla", "dp=2,tp=2,ep=4,partitioner=auto"),
    ],
)
def test_heads_are_split_as_far_as_they_divide(name, backend, layout):
    layout += ",rules.mlp=none" if "tp=3" in layout else ""
    check_against_transformers(load(name, backend, layout), name)


def test_a_cached_prefix_gives_the_same_reply_with_no_recurrent_state():
    expected = np.load(DATA / "llama" / "expected.npz")
    llm = load("llama", "cpu", prefix_caching=True)
    first, second = (llm.generate([expected["input_ids"]], GREEDY)[0] for _ in range(2))
    assert first.token_ids == second.token_ids == expected["greedy_ids"].tolist()
    assert (first.cached_tokens, second.cached_tokens >= 128) == (0, True)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"num_key_value_heads": 2}, "`num_key_value_heads` is 2.*divisor"),
        ("llama", {"hidden_act": "gelu"}, "`hidden_act`"),
        ("llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`"),
        ("llama", {"head_dim": 7}, "`head_dim` is 7"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "`rope_scaling`"),
        ("qwen3", {"use_sliding_window": True}, "sliding windows"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "`num_experts_per_tok` is 9"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "`mlp_only_layers`"),
        ("llama", {"architectures": ["MistralForCausalLM"]}, "runs only .*LlamaForCausalLM"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(name, changes, message):
    with pytest.raises(LingError, match=message):
        parse_config(read_json(DATA / name / "config.json") | changes)


def test_an_empty_rope_scaling_leaves_rope_parameters_in_force():
    raw = read_json(DATA / "llama3" / "config.json")
    assert parse_config(raw | {"rope_scaling": {}}).rope_scaling.factor == 8


def test_a_context_that_cannot_be_spread_over_the_heads_is_refused():
    with pytest.raises(LingError, match=r"cp=2 .* rules.heads=tp"):
        load("llama", "xla", "tp=2,cp=2")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "cpu", "ascend"])
def test_smollm2_answers_as_it_does_in_transformers(backend):
    try:
        llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", backend, "float32", max_model_len=256)
    except LingError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(f"SmolLM2 cannot be downloaded here: {error}")
    lines = (DATA / "smollm2.jsonl").read_text(encoding="utf-8").splitlines()
    chats = [json.loads(line) for line in lines]
    assert len(chats) == 5
    assert [llm.encode(x["messages"]) for x in chats] == [x["prompt_ids"] for x in chats]
    outputs = llm.generate([x["messages"] for x in chats], GREEDY)
    assert [x.token_ids for x in outputs] == [x["greedy_ids"] for x in chats]
    assert [x.text for x in outputs] == [x["text"] for x in chats]
