"""Every layout gives what one device gives."""

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, SamplingParams
from tests.model.test_golden import KERNELS
from tests.support import DATA, edit_tensors, small_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=24)
pytestmark = pytest.mark.slow  # each layout is compiled afresh


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("a2", "ascend"),
        ("a3", "ascend"),
        ("tp=8,topology=a3,all_reduce=hierarchical", "cpu"),
        ("dp=2,tp=4,ep=8", "xla"),
        ("dp=8,ep=8,exchange=all_to_all", "cpu"),
        ("dp=3,tp=2,ep=2", "cpu"),
        ("tp=8,cp=8", "cpu"),
        ("sp=4,cp=4", "xla"),
        ("sp=2,tp=4,cp=8", "ascend"),
    ],
)
def test_a_layout_gives_the_golden_logits_and_greedy_tokens(layout, backend):
    expected, before = np.load(DATA / "flash-shaped" / "expected.npz"), ascend.launches()
    llm = LLM(DATA / "flash-shaped", backend, "float32", layout, prefill_chunk=75)
    ids = expected["input_ids"]
    assert np.abs(llm.logits(ids) - expected["logits"]).max() < 2e-4
    if 2 in (llm.layout.dp, llm.layout.sp):
        assert np.abs(llm.mtp_logits(ids) - expected["mtp_logits"]).max() < 2e-4
    with ascend.emulate(llm.layout.topology.chip, shuffle=3):
        assert llm.generate([ids], GREEDY)[0].token_ids == expected["greedy_ids"].tolist()

    if backend == "ascend":
        launches = ascend.launches() - before
        assert {chip for _, chip in launches} == {llm.layout.topology.chip}
        assert len(launches) >= len(KERNELS) and all(n % 8 == 0 for n in launches.values())


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Every token goes to rank 5's two experts. With one device's logits."""
    folder = small_checkpoint(tmp_path_factory.mktemp("skewed") / "model", num_experts_per_tok=2)
    bias = np.isin(np.arange(16), (10, 11)).astype(np.float32) * 100
    edit_tensors(folder, lambda t: t.update({name: bias for name in t if "expert_bias" in name}))
    return folder, LLM(folder, "xla", "float32").logits(range(32))


@pytest.mark.parametrize("layout", ["a2", "a3"])
def test_every_token_may_go_to_one_ranks_experts(skewed, layout):
    folder, logits = skewed
    assert np.abs(LLM(folder, "xla", "float32", layout).logits(range(32)) - logits).max() < 2e-4


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_replicas_with_unequal_work_give_each_prompt_its_own_reply(backend, tmp_path):
    """With biases, which must be added once and not by every rank, and a tied output head."""
    folder = small_checkpoint(tmp_path / "model", use_qkv_bias=True, tie_word_embeddings=True)
    random = np.random.default_rng(0)
    prompts = [random.integers(512, size=length).tolist() for length in (40, 1, 9, 3, 33)]
    params = [SamplingParams(seed=n, temperature=8, max_tokens=n) for n in (3, 9, 2, 6, 4)]
    options = {"dtype": "float32", "max_num_seqs": 2, "prefill_chunk": 32}
    split = LLM(folder, backend, layout="dp=2,tp=4,ep=4,exchange=all_to_all", **options)
    assert split.generate(prompts, params) == LLM(folder, **options).generate(prompts, params)
