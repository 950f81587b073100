"""Pipeline stages give what one device gives, and each holds only its own part of the model."""

from collections import Counter
from dataclasses import replace
from random import Random

import jax
import numpy as np
import pytest
from flax import nnx

import ling_jax
from ling_jax import LLM, LingError, SamplingParams
from ling_jax.engine import micro_batches, programs
from ling_jax.engine.limits import Limits, fit_caches, size_caches
from ling_jax.engine.scheduler import Plan, Work
from ling_jax.engine.sequence import Sequence
from ling_jax.engine.stage import Stage
from ling_jax.exporter.model import Options
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import read_config
from sharding import ShardingError, parse_layout
from sharding.devices import abstract_mesh
from tests.engine.test_engine import set_drafts
from tests.model.test_families import Fixture, check_logits_and_greedy_tokens, load
from tests.support import DATA, small_checkpoint

slow = pytest.mark.slow


def described(name, layout):
    layout = parse_layout(layout)
    config = read_config(DATA / name / "config.json")
    return abstract_model(config, layout=layout, mesh=abstract_mesh(layout))


def bytes_on_each_device(arrays):
    held = Counter()
    for x in jax.tree.leaves(arrays):
        held.update({shard.device.id: shard.data.nbytes for shard in x.addressable_shards})
    return held


@slow
@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("flash-shaped", "cpu", "pp=2,tp=2,ep=2"),
        ("kimi_k3_vision", "cpu", "pp=3,stages=2+5+2"),  # both cuts are inside residual blocks
        ("qwen3", "ascend", "pp=2"),  # its head is its embedding
    ],
)
def test_stages_give_the_golden_logits_and_greedy_tokens(name, backend, layout):
    fixture = Fixture(name, tolerance=5e-4 if "k3" in name else 2e-4)
    check_logits_and_greedy_tokens(load(fixture, backend, layout, prefill_chunk=32), fixture)


@slow
def test_micro_batches_with_drafts_and_cached_prefixes_give_each_prompt_its_own_reply(
    tmp_path, monkeypatch
):
    """Each decode pass has padding rows, which must spare the other's replay buffers."""
    monkeypatch.setattr(micro_batches, "SMALLEST_PIECE", 16)
    folder = small_checkpoint(tmp_path / "model", num_nextn_predict_layers=1)
    options = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 12, "prefill_chunk": 64}
    shared = Random(0).choices(range(512), k=140)
    prompts = [[1, 2, 3], [4], list(range(50)), [9] * 7, shared, [*shared[:135], 5], [8, 8]]
    params = [SamplingParams(temperature=0, max_tokens=30 - n) for n in range(7)]
    whole = LLM(folder, "cpu", **options)
    split = LLM(folder, "cpu", layout="pp=2", drafts=2, prefix_caching=True, **options)
    for runner in (whole._engine.runner, split._engine.runner):  # for less compiling
        del runner._decode_shapes[:-1], runner._prefill_shapes[:-1]
    expected = whole.generate(prompts, params)

    split._engine.schedulers[0].slots.free.reverse()  # padding also prefers the lowest slots
    streams = list(map(split.stream, prompts, params))
    random = Random(1)
    while not split._engine.is_idle:
        for stream, reply in zip(streams, expected, strict=True):
            set_drafts(stream, reply, right=random.randint(0, 2))
        split._engine.step()
        youngest = streams[-1]._generation
        if youngest.reply_length >= 17 and not youngest.preemptions:  # it is read again in pieces
            while youngest.slot >= 0:
                split._engine.schedulers[0]._preempt()
    outputs = [stream.output for stream in streams]
    assert outputs == expected
    assert outputs[5].cached_tokens == 128
    assert all(0 < x.accepted_tokens < x.drafted_tokens for x in outputs)

    cut_before_its_last_token = Random(2).choices(range(512), k=17)
    replies = [llm.generate([cut_before_its_last_token], params[0]) for llm in (split, whole)]
    assert replies[0] == replies[1]


def test_every_micro_batch_is_started_before_any_is_waited_for(monkeypatch):
    llm = LLM(DATA / "llama3", "cpu", layout="pp=2", max_model_len=64, max_num_seqs=2)
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    streams = [llm.stream([token], greedy) for token in (1, 2)]
    llm._engine.step()

    events = []
    call, collect = Stage.call, llm._engine.runner.collect
    monkeypatch.setattr(Stage, "call", lambda x, *rest: events.append(x.number) or call(x, *rest))
    monkeypatch.setattr(
        llm._engine.runner, "collect", lambda x: events.append("wait") or collect(x)
    )
    llm._engine.step()
    assert events == [0, 1, 1, 0, 1, 1, "wait", "wait"]  # the last stage also draws the tokens
    assert [stream._generation.reply_length for stream in streams] == [2, 2]


@pytest.mark.parametrize("running", [4, 6, 7])
def test_padding_rows_find_slots_that_no_earlier_pass_has_even_when_all_are_taken(running):
    runner = LLM(DATA / "llama", layout="pp=3", max_model_len=64, max_num_seqs=7)._engine.runner
    rows = [Work(Sequence([1, 2], 1, 2, slot=slot, pages=[slot]), 1, 1) for slot in range(running)]
    ahead, free = [], set(range(7))
    for each in micro_batches.micro_batches(Plan(decode=rows), 3):
        slots = runner.pack([each.decode], True, ahead).rows.slots.tolist()
        assert len(set(slots)) == len(slots) and set(slots) <= free
        ahead.append([each.decode])
        free -= {work.sequence.slot for work in each.decode}


@pytest.mark.parametrize(("name", "copies"), [("llama", 1), ("llama3", 0)])
def test_each_stage_holds_its_own_weights_and_caches_and_a_tied_embedding_is_held_twice(
    name, copies
):
    whole, split = (LLM(DATA / name, "xla", layout=x, max_model_len=64) for x in (None, "pp=2"))
    model = whole._model
    half = len(model.layers) // 2

    def size(*parts):
        return sum(x.nbytes for x in jax.tree.leaves(parts))

    first, last = split._engine.runner.stages
    layers, embedding = list(model.layers), size(model.embed_tokens)
    head = size(model.norm, model.lm_head) + copies * embedding
    assert bytes_on_each_device(first.weights) == {0: embedding + size(layers[:half])}
    assert bytes_on_each_device(last.weights) == {1: size(layers[half:]) + head}
    caches = whole._engine.runner.caches
    assert bytes_on_each_device(first.caches) == {0: size(caches[:half])}
    assert bytes_on_each_device(last.caches) == {1: size(caches[half:])}


def test_the_caches_fill_the_fullest_stages_budget_and_pass_none():
    model = described("flash-shaped", "pp=2,stages=5+7")  # the first stage has no pages

    def stage_bytes(size):
        stages = model.cache_shapes_by_stage(size)
        return [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(own)) for own in stages]

    limits = Limits(1024, 64, 32, prefix_caching=True)
    budget = 3_000_000
    fullest = max(stage_bytes(size_caches(model, replace(limits, cache_bytes=budget))))
    assert 0.9 * budget < fullest <= budget
    first, last = stage_bytes(fit_caches(model, limits, 10_000_000, [8_500_000, 1_000_000]))
    assert first <= 500_000 < last <= 8_000_000


@slow
def test_a_loaded_model_has_the_logits_and_gradients_of_one_device():
    """The tied embedding's gradient has a term from each of the two stages."""
    ids = np.arange(6).reshape(2, 3)
    results = []
    for layout in (None, "pp=2"):
        model = ling_jax.load_model(DATA / "qwen3", layout=layout)
        loss, gradients = nnx.value_and_grad(lambda model: (model(ids) ** 2).mean())(model)
        results.append(jax.tree.leaves((loss, gradients)))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
    with pytest.raises(LingError, match="cannot be called under jit"):
        nnx.jit(lambda model: model(ids))(model)


@pytest.mark.parametrize("layout", ["pp=3", "pp=2,stages=1+2"])
def test_stages_that_do_not_match_the_layers_are_refused(layout):
    with pytest.raises(LingError, match="the model has 2 layers"):
        LLM(DATA / "llama3", layout=layout)


def test_what_needs_one_program_refuses_stages():
    with pytest.raises(LingError, match="pp=2 cannot be exported"):
        Options(parse_layout("pp=2"), None, None, None, 1, 32)
    with pytest.raises(ShardingError, match="each stage has its own"):
        programs.on_each_rank(described("llama3", "pp=2"), programs.forward)
