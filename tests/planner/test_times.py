from dataclasses import replace

import pytest

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.models.ling3.config import Dsa
from ling_jax.planner.inputs import find_deployment
from ling_jax.planner.steps import Batch, Pass, arguments_of, compile_pass
from ling_jax.planner.timing import time_passes
from sharding import parse_layout

HIDDEN, K = 2560, 8


def flash(layout):
    """A KDA layer and an MLA layer, both with experts, at flash's widths."""
    deployment = find_deployment("flash", parse_layout(layout))
    config = replace(deployment.config, mla_layers=(False, True), first_k_dense_replace=0)
    return replace(deployment, config=config)


def timing(deployment, batch, overlap=False):
    return time_passes(deployment, {Pass(programs.forward, batch): 1}, overlap)


def decode(layout, overlap=False, rows=32):
    return timing(flash(layout), Batch(rows, 1, 200, 2, is_decode=True), overlap)


def test_collectives_have_the_bytes_that_the_shapes_imply():
    activations, step = 32 * HIDDEN * 2, decode("a3")
    assert [(x.place, x.kind, x.count, x.balanced_bytes) for x in step.collectives] == [
        ("embedding", "all-reduce", 1, activations),
        ("kda", "all-reduce", 1, activations),
        ("moe", "all-to-all", 2, 4 * K * (HIDDEN + 1) * 2),  # a rank's 4 tokens, with their experts
        ("moe", "all-to-all", 2, 4 * K * HIDDEN * 2),
        ("moe", "all-reduce", 2, activations),
        ("mla", "all-reduce", 1, activations),
        ("head", "all-gather", 1, 32 * 157184 * 4),
    ]
    for use in step.collectives:
        assert use.padded_bytes == use.balanced_bytes * (8 if use.kind == "all-to-all" else 1)
    spent = sum(x.count * x.time_us for x in step.collectives) / 1000
    assert step.parts_ms["communication"] == pytest.approx(spent)
    assert min(step.parts_ms.values()) > 0


def test_overlap_hides_the_exchange_behind_the_shared_expert_but_no_all_reduce():
    serial, overlapped = decode("a3"), decode("a3", overlap=True)
    exchanges = sum(x.count * x.time_us for x in serial.collectives if x.kind == "all-to-all")
    assert 0 < overlapped.hidden_ms <= exchanges / 1000
    assert overlapped.total_ms == pytest.approx(serial.total_ms - overlapped.hidden_ms)


def test_experts_take_no_less_than_reading_the_weights_of_those_chosen():
    touched = 64 * (1 - (63 / 64) ** 32)  # of a rank's experts, by its 32 choices
    least_ms = 2 * touched * 3 * 768 * HIDDEN * 2 / 1600e6
    assert 0.9 * least_ms < decode("a3").parts_ms["moe"] < 4 * least_ms


@pytest.mark.slow
def test_flashs_steps_are_clean_under_the_checker_and_decode_in_few_launches():
    deployment = find_deployment("flash", parse_layout("a2"))
    decoding = Pass(programs.forward, Batch(32, 1, 200, 2, is_decode=True))
    executable = compile_pass(deployment, decoding)
    assert len(executable.programs) <= 600 and len(executable.collectives) <= 90
    assert len(set(map(id, executable.programs))) < 50

    prefilling = Pass(programs.forward, Batch(1, 512, 0, 4, is_decode=False))
    for model, run in (deployment, decoding), (flash("a2"), prefilling):
        found = ascend.check(compile_pass(model, run), arguments_of(model, run))
        assert {x.severity for x in found} == {"unproved"}  # the routing is drawn

    # So many tokens reach every expert.
    least_ms = 2 * 64 * 3 * 768 * HIDDEN * 2 / 1600e6
    assert timing(flash("a2"), prefilling.batch).parts_ms["moe"] > least_ms


@pytest.mark.slow
def test_across_servers_the_hierarchical_all_reduce_is_quicker_for_large_messages():
    """For small ones, its three start-ups cost more than it saves."""
    flat, tiered = (
        decode(f"tp=16,ep=16,all_reduce={x}", rows=1024) for x in ("flat", "hierarchical")
    )
    steps = [(x.kind, x.ranks) for x in tiered.collectives if x.place == "kda"]
    assert steps == [("reduce-scatter", 8), ("all-reduce", 2), ("all-gather", 8)]
    assert tiered.parts_ms["communication"] < flat.parts_ms["communication"]


def test_cp_divides_long_attention_and_adds_three_collectives():
    batches = (Batch(1, 1, context - 1, 2**10, is_decode=True) for context in (2**10, 2**20))
    short, spread = (timing(flash("a2,cp=8"), batch) for batch in batches)
    assert [(x.kind, x.padded_bytes) for x in spread.collectives if x.place == "mla"] == [
        ("all-gather", 32 * 576 * 2),
        ("all-gather", 8 * 32 * 4),
        ("reduce-scatter", 32 * 512 * 2),
        ("all-reduce", HIDDEN * 2),
    ]
    read_ms = 2**20 * 576 * 2 / 1600e6  # on one rank, without cp
    assert read_ms / 8 < spread.parts_ms["mla"] - short.parts_ms["mla"] < read_ms / 2


@pytest.mark.slow
def test_sp_divides_a_prompts_work():
    batch = Batch(1, 4096, 0, 32, is_decode=False)
    whole, split = (timing(flash(x), batch) for x in ("tp=2,ep=2", "sp=4,tp=2,ep=8"))
    assert all(0.2 < split.parts_ms[x] / whole.parts_ms[x] < 0.6 for x in ("kda", "mla", "moe"))


@pytest.mark.slow
def test_sparse_prefill_counts_every_turn_of_its_loop():
    deployment = flash("a2,cp=8")
    sparse = replace(deployment, config=replace(deployment.config, dsa=Dsa((1,), 32, 128, 256, 1)))
    prefill = timing(sparse, Batch(1, 384, 8192, 9, False))
    assert (3, 8 * 2 * 128 * 256 * 4) in [(x.count, x.padded_bytes) for x in prefill.collectives]
    spent = sum(x.count * x.time_us for x in prefill.collectives) / 1000
    assert prefill.parts_ms["communication"] == pytest.approx(spent)
