from functools import lru_cache

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, SamplingParams
from tests.support import BACKENDS, DATA

KERNELS = {"kda_chunked", "kda_recurrent", "mla_prefill", "mla_decode"}
KERNELS |= {"matmul", "experts_gate_up", "experts_down"}
# XLA takes longest to compile these: the interpreter's loops again for each call.
SLOW = {("flash-shaped", "pallas"), ("tiny-shaped", "pallas"), ("flash-shaped", "xla")}
SLOW |= {("flash-shaped", "ascend")}
RUNS = [
    pytest.param(name, backend, marks=[pytest.mark.slow] * ((name, backend) in SLOW))
    for name in ("flash-shaped", "tiny-shaped")
    for backend in BACKENDS
    if backend != "cpu"
]


@lru_cache(maxsize=4)  # a compiled step serves every instruction set
def load(name, backend, dtype, chunk):
    return LLM(DATA / name, backend, dtype, prefill_chunk=chunk)


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_float32_gives_the_golden_logits_and_greedy_tokens(name, backend):
    expected, before = np.load(DATA / name / "expected.npz"), ascend.launches()
    llm = load(name, backend, "float32", 75)
    ids = expected["input_ids"]
    logits = llm.logits(ids)
    assert logits.dtype == np.float32
    assert np.abs(logits - expected["logits"]).max() < 2e-4
    if "mtp_logits" in expected:
        assert np.abs(llm.mtp_logits(ids) - expected["mtp_logits"]).max() < 2e-4

    [output] = llm.generate([ids], SamplingParams(temperature=0, max_tokens=24))
    assert (output.token_ids, output.finish_reason) == (expected["greedy_ids"].tolist(), "length")
    decoded = llm.logits([*ids, *output.token_ids[:-1]], decode_from=len(ids))
    assert np.abs(decoded[-24:] - expected["greedy_logits"]).max() < 2e-4

    emulated = {kernel for kernel, _ in ascend.launches() - before}
    assert emulated >= KERNELS if backend == "ascend" else not emulated


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_bfloat16_stays_close_to_the_golden_logits(name, backend):
    expected = np.load(DATA / name / "expected.npz")
    logits = load(name, backend, "bfloat16", 512).logits(expected["input_ids"])
    assert 1e-3 < np.abs(logits - expected["logits"]).mean() < 0.06


@pytest.mark.parametrize("name", ["flash-shaped", "tiny-shaped"])
def test_both_hold_on_each_instruction_set(name, instruction_set):
    test_float32_gives_the_golden_logits_and_greedy_tokens(name, "cpu")
    test_bfloat16_stays_close_to_the_golden_logits(name, "cpu")
