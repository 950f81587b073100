"""Models on the stand-in's cards: generating, serving, their memory and their failures."""

import gc
import subprocess
import sys
import weakref

import httpx
import jax
import numpy as np
import pytest
from serving_client import running_server

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.acl.card import close_card
from ling_jax import LLM, LingError, SamplingParams
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.engine import devices
from ling_jax.llm.prompts import Conversation
from tests.support import DATA, ROOT, user

QUESTION = "What is 12 + 30?"
ANSWER = "12 + 30 = 42"
# The demo's steps have the same shapes in every test, so that each is compiled and built once.
ONE_AT_A_TIME = "--device", "npu", "--max-num-seqs", 1
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(autouse=True)
def nothing_leaks(stand_in):
    yield
    close_card()
    for counters in (stand_in.counters(), *stand_in.child_counters()):
        assert not counters.live
        assert counters.reclaimed == counters.unlimited_waits == 0


def ask(server, **more):
    body = {"messages": user(QUESTION), **more}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=600, trust_env=False)


def small_model(**options):
    return LLM(DATA / "llama", dtype="float32", device="npu", max_num_seqs=1, **options)


@pytest.mark.parametrize(("layout", "ranks"), [("tp=1", 1), ("a2", 8)])
def test_the_demo_generates_and_a_decode_step_moves_only_its_batch_and_token(
    stand_in, layout, ranks
):
    llm = LLM(layout=layout, device="npu", max_num_seqs=1)
    engine = llm._engine
    emulated = ascend.launches()
    stream = llm.stream(Conversation(user(QUESTION)))
    for _ in range(6):
        engine.step()

    before = stand_in.counters()
    steps = 4
    for _ in range(steps):
        engine.step()
    spent = stand_in.counters() - before
    assert spent.allocations == spent.calls["LAUNCH"] == spent.calls["aclmdlRICaptureBegin"] == 0
    assert spent.replays == steps * ranks * 2  # the model, and the drawing of its token
    # A token, and its row's start, length, position, slot and pages. Back comes a token.
    pages = -(-engine.limits.max_model_len // engine.runner._size.page_size)
    assert spent.bytes_to_device == steps * ranks * 4 * (5 + pages)
    assert spent.bytes_to_host == steps * llm.layout.dp * 4

    assert stream.output.content == ANSWER
    assert stand_in.counters().open_devices == ranks
    assert ascend.launches() == emulated


@pytest.mark.parametrize("layout", ["tp=1", "a2"])
def test_the_server_answers_and_then_reports_a_fault_and_exits(stand_in, layout):
    options = *ONE_AT_A_TIME, "--layout", layout, "--no-enable-prefix-caching"
    stand_in.fault("kda_chunked", 507015, after=5, device=0)  # a prompt runs it in five layers
    with running_server(*options) as server:
        assert ask(server).json()["choices"][0]["message"]["content"] == ANSWER
        failed = ask(server)
        assert failed.status_code == 500
        assert failed.json()["error"]["message"].startswith("A kernel faulted on device 0")
        assert server.process.wait(60) == 1
        server.log.extend(server.process.stderr)  # whatever its reader has yet to take
    log = "".join(server.log)
    assert "error: A kernel faulted on device 0" in log and "Traceback" not in log


def test_the_command_generates_and_ends_a_hang_with_a_message(stand_in, monkeypatch):
    monkeypatch.setenv("ASCEND_NPU_TIMEOUT", "5")
    stand_in.hang("kda_recurrent", after=5 * 8)
    command = [sys.executable, "-m", "ling_jax.generate", "--device", "npu", QUESTION]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert run.returncode == 1
    assert "Thinking: Ones" in run.stderr and "Traceback" not in run.stderr
    assert run.stderr.splitlines()[-1].startswith("error: Device 0 timed out while running forward")
    assert len(stand_in.child_counters()) == 1


def test_the_weights_leave_the_host_and_the_card_is_freed_with_the_model(stand_in, monkeypatch):
    on_host = []
    weights_of = devices.weights_of

    def spy(model):
        on_host.extend(map(weakref.ref, weights_of(model)))
        return weights_of(model)

    monkeypatch.setattr(devices, "weights_of", spy)
    llm = small_model()
    gc.collect()
    assert on_host and not any(weight() is not None for weight in on_host)
    prompt = list(range(1, 20))
    on_emulator = LLM(DATA / "llama", "ascend", "float32", max_num_seqs=1)
    np.testing.assert_array_equal(llm.logits(prompt), on_emulator.logits(prompt))

    del llm
    ascend.card_memory()
    assert stand_in.counters().live == {"live_streams": 1}


def test_pipeline_stages_take_a_card_each(stand_in):
    llm = LLM(DATA / "qwen3", dtype="float32", layout="pp=2", device="npu", max_num_seqs=1)
    expected = np.load(DATA / "qwen3" / "expected.npz")
    assert np.abs(llm.logits(expected["input_ids"][:20]) - expected["logits"][:20]).max() < 2e-4
    for number, stage in enumerate(llm._engine.runner.stages):
        arrays = jax.tree.leaves((stage.weights, stage.caches))
        assert {x.memory.allocation.devices[0].number for x in arrays} == {number}


def test_caches_shrink_to_fit_the_card_or_the_model_is_refused_unread(stand_in):
    def caches(llm):
        return sum(x.nbytes for x in jax.tree.leaves(llm._engine.runner.caches))

    roomy = small_model(prefix_caching=True)
    weights = rank_bytes(devices.weights_of(roomy._model))
    wanted = caches(roomy)
    del roomy
    stand_in.configure(memory_bytes=weights + wanted // 2)
    assert wanted // 4 < caches(small_model(prefix_caching=True)) < wanted // 2

    before = stand_in.counters()
    with pytest.raises(LingError, match=r"MiB is free\. Lower max_model_len or cache_bytes"):
        small_model(prefix_caching=True, cache_bytes=wanted)
    stand_in.configure(memory_bytes=weights // 2)
    with pytest.raises(LingError, match=r"MiB is free\. Quantise it, spread it over more cards"):
        small_model()
    stand_in.configure(devices=1)
    close_card()
    with pytest.raises(ascend.DeviceError, match="2 ranks need a device each"):
        small_model(layout="tp=2")
    assert (stand_in.counters() - before).allocations == 0


def test_a_model_outlives_a_lack_of_memory_but_not_a_fault(stand_in):
    llm = small_model()
    stand_in.fail("aclrtMalloc", 207001, after=3)
    with pytest.raises(ascend.DeviceError, match="ran out of memory"):
        llm.generate([[1, 2, 3]], GREEDY)
    assert len(llm.generate([[1, 2, 3]], GREEDY)[0].token_ids) == 4

    stand_in.fault()
    for _ in range(2):
        with pytest.raises(ascend.DeviceLost, match="A kernel faulted"):
            llm.generate([[1, 2, 3]], GREEDY)
    assert not stand_in.counters().live
