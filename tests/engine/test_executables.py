"""The ascend backend runs every step as an Executable."""

import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM, SamplingParams
from tests.engine.test_run_ahead import numbered
from tests.support import DATA

LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
PROMPT = list(range(1, 20))
SAMPLINGS = [
    SamplingParams(temperature=0, max_tokens=6),
    SamplingParams(temperature=3, top_k=20, top_p=0.9, max_tokens=6),
    SamplingParams(temperature=3, top_k=0, presence_penalty=1, seed=1, max_tokens=6),
]


@pytest.fixture(scope="module")
def llms():
    return {x: LLM(DATA / "llama", x, "float32", max_num_seqs=1) for x in ("xla", "ascend")}


def lowerings_in(action):
    """Counts the computations that are given to XLA, when it remembers none."""
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        action()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return events.count(LOWERING)


@pytest.mark.parametrize("params", SAMPLINGS, ids=["greedy", "top-k", "whole logits"])
def test_each_way_of_sampling_gives_xlas_tokens_in_shuffled_order(llms, params):
    before = ascend.launches()
    with ascend.emulate(shuffle=7):
        found = numbered(llms["ascend"], PROMPT, params, 1).output
    assert found.token_ids == numbered(llms["xla"], PROMPT, params, 1).output.token_ids
    picks = [name for name, _ in ascend.launches() - before if "argmax" in name or "top_k" in name]
    assert bool(picks) == (not params.presence_penalty)


def test_xla_is_given_nothing_of_a_step_and_the_caches_stay_where_they_are(llms):
    def addresses():
        caches = jax.tree.leaves(llms["ascend"]._engine.runner.caches)
        return [x.memory.parts[0].ctypes.data for x in caches]

    llms["ascend"].generate([PROMPT], SAMPLINGS[0])
    before = addresses()
    prompt = np.flip(PROMPT)
    assert lowerings_in(lambda: llms["ascend"].generate([prompt], SAMPLINGS[0])) == 0
    assert lowerings_in(lambda: llms["xla"].generate([prompt], SAMPLINGS[0])) > 0
    assert addresses() == before
