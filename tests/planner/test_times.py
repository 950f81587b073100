from dataclasses import replace
from itertools import count

import jax
import jax.numpy as jnp
import pytest

from ling_jax.engine import programs
from ling_jax.models.ling3.config import Dsa
from ling_jax.planner import launches, tracing
from ling_jax.planner.graph import Value, flatten
from ling_jax.planner.inputs import find_deployment
from ling_jax.planner.measured import compare_collectives
from ling_jax.planner.tasks import find_tasks, peak_activations
from ling_jax.planner.timing import Pass, overlapped_us, time_passes
from ling_jax.planner.tracing import Batch
from sharding import Layout, parse_layout

HIDDEN, K = 2560, 8


def flash(layout):
    """A KDA layer and an MLA layer, both with experts, at flash's widths."""
    deployment = find_deployment("flash", parse_layout(layout))
    config = replace(deployment.config, mla_layers=(False, True), first_k_dense_replace=0)
    return replace(deployment, config=config)


def decode(layout, overlap=False, rows=32):
    passes = [Pass(programs.forward, Batch(rows, 1, 200, 2, is_decode=True))]
    return time_passes(flash(layout), passes, overlap)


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


def test_a_schedule_may_be_stored_while_a_step_is_timed(monkeypatch):
    undisturbed = decode("a3")
    revisions = count()
    monkeypatch.setattr(tracing, "revision", lambda stores: next(revisions))
    assert decode("a3") == undisturbed


def test_experts_take_no_less_than_reading_the_weights_of_those_chosen():
    touched = 64 * (1 - (63 / 64) ** 32)  # of a rank's experts, by its 32 choices
    least_ms = 2 * touched * 3 * 768 * HIDDEN * 2 / 1600e6
    assert 0.9 * least_ms < decode("a3").parts_ms["moe"] < 4 * least_ms


@pytest.mark.slow
def test_across_servers_the_hierarchical_all_reduce_is_quicker():
    flat, tiered = (
        decode(f"tp=16,ep=16,all_reduce={x}", rows=256) for x in ("flat", "hierarchical")
    )
    steps = [(x.kind, x.ranks) for x in tiered.collectives if x.place == "kda"]
    assert steps == [("reduce-scatter", 8), ("all-reduce", 2), ("all-gather", 8)]
    assert tiered.parts_ms["communication"] < flat.parts_ms["communication"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch", [Batch(32, 1, 40000, 320, True), Batch(1, 5120, 9000, 320, False)]
)
def test_long_attention_timed_on_samples_is_close_to_timing_it_whole(batch, monkeypatch):
    sampled = time_passes(flash("a2"), [Pass(programs.forward, batch)], False).parts_ms["mla"]
    monkeypatch.setattr(launches, "MAX_ATTENTION_STEPS", 10**9)
    whole = time_passes(flash("a2"), [Pass(programs.forward, batch)], False).parts_ms["mla"]
    assert sampled != whole and sampled == pytest.approx(whole, rel=0.1)


@pytest.mark.slow
def test_a_long_chunk_timed_on_a_shorter_one_is_close_to_timing_it_whole(monkeypatch):
    passes = [Pass(programs.forward, Batch(1, 16384, 0, 128, is_decode=False))]
    sampled = time_passes(flash("dp=8,ep=8"), passes, False).parts_ms
    monkeypatch.setattr(launches, "MAX_RANK_TOKENS", 10**9)
    whole = time_passes(flash("dp=8,ep=8"), passes, False).parts_ms
    assert sampled != whole and sampled == pytest.approx(whole, rel=0.1)


def tasks_of(function, *sizes):
    shapes = (jax.ShapeDtypeStruct((size,), jnp.float32) for size in sizes)
    jaxpr = jax.make_jaxpr(function, axis_env=[("tp_rest", 2)])(*shapes)
    nodes, results = flatten(jaxpr, [Value(4 * size, "activation") for size in sizes])
    return find_tasks(nodes, results, Layout(tp=2)), results


def test_glue_is_fused_up_to_a_value_that_is_used_twice():
    def glue(x, y):
        twice = jnp.exp(x * 2) + y
        return twice / twice.sum()

    tasks, results = tasks_of(glue, 100, 100)
    assert [task.traffic for task in tasks] == [1200, 404, 804]
    assert peak_activations(tasks, results) == 1200


def test_a_collective_overlaps_only_work_that_does_not_need_it():
    def step(x, y):
        return jnp.sort(jax.lax.psum(x, "tp_rest")), jnp.sort(y)

    (collective, dependent, free), _ = tasks_of(step, 8, 8)
    assert overlapped_us({collective: 10, dependent: 3, free: 4}) == 13
    assert overlapped_us({collective: 10, dependent: 3, free: 12}) == 15


def test_every_measured_collective_is_modelled_and_the_fitted_ones_closely():
    rows = compare_collectives()
    assert [row.schedule for row in rows] == ["C1"] + ["C3"] * 4 + ["C4"] * 4
    assert all(abs(row.error) < (0.05 if row.fitted else 0.5) for row in rows)


def test_cp_divides_long_attention_and_adds_three_collectives():
    passes = [Pass(programs.forward, Batch(1, 1, 2**18 - 1, 2**11, is_decode=True))]
    plain, spread = (time_passes(flash(x), passes, False) for x in ("a2", "a2,cp=8"))
    assert [(x.kind, x.padded_bytes) for x in spread.collectives if x.place == "mla"] == [
        ("all-gather", 32 * 576 * 2),
        ("all-gather", 8 * 32 * 4),
        ("reduce-scatter", 32 * 512 * 2),
        ("all-reduce", HIDDEN * 2),
    ]
    read_ms = 2**18 * 576 * 2 / 1600e6
    assert plain.parts_ms["mla"] - spread.parts_ms["mla"] > 0.75 * read_ms


@pytest.mark.slow
def test_sp_divides_a_prompts_work():
    passes = [Pass(programs.forward, Batch(1, 4096, 0, 32, is_decode=False))]
    whole, split = (time_passes(flash(x), passes, False) for x in ("tp=2,ep=2", "sp=4,tp=2,ep=8"))
    assert all(0.2 < split.parts_ms[x] / whole.parts_ms[x] < 0.6 for x in ("kda", "mla", "moe"))


@pytest.mark.slow
def test_sparse_prefill_counts_every_turn_of_its_loop():
    deployment = flash("a2,cp=8")
    sparse = replace(deployment, config=replace(deployment.config, dsa=Dsa((1,), 32, 128, 256, 1)))
    prefill = time_passes(sparse, [Pass(programs.forward, Batch(1, 384, 8192, 9, False))], False)
    assert (3, 8 * 2 * 128 * 256 * 4) in [(x.count, x.padded_bytes) for x in prefill.collectives]
    spent = sum(x.count * x.time_us for x in prefill.collectives) / 1000
    assert prefill.parts_ms["communication"] == pytest.approx(spent)
