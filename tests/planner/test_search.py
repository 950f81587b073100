import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_jax.cli.search import search
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.search import sizing
from ling_jax.planner.search.candidates import Candidate
from ling_jax.planner.search.instance import Correction, Instance
from ling_jax.planner.search.sizing import Goal
from ling_jax.planner.traffic import LatencyLimits, Request, uniform
from sharding import Layout
from tests.planner.support import command
from tests.support import DATA, read_json


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 64))
def test_the_least_count_that_passes_is_found_from_any_guess(least, guess, most):
    tried = []
    found = sizing._least_passing(lambda n: tried.append(n) or n >= least, guess, most)
    assert found == min(least, most) and found in tried
    assert len(tried) == len(set(tried)) <= 2 * most.bit_length() + 1


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """One layer of Qwen3, so that it compiles quickly."""
    path = tmp_path_factory.mktemp("search") / "config.json"
    small = {"num_hidden_layers": 1, "layer_types": None, "max_position_embeddings": 8192}
    path.write_text(json.dumps(read_json(DATA / "qwen3" / "config.json") | small))
    return path


def instance_for(config, traffic):
    """Its steps are made slow, so that the host counts for little."""
    deployment = find_deployment(str(config), Layout(topology="a2x8"))
    workload = Workload(traffic.context, 16, 1024, drafts=0, prompt=traffic.typical_prompt)
    return Instance.estimated(Candidate(deployment, workload), traffic, Correction(500, 200))


@pytest.mark.parametrize("rate", [None, 20])
def test_the_copies_that_are_found_pass_and_one_fewer_do_not(config, rate):
    traffic = uniform(Request(1000, 20), 60, rate, count=200)
    instance = instance_for(config, traffic)
    limits = LatencyLimits(token_ms=instance.steady(6).token_ms)
    goal = Goal(traffic, limits, attainment=0.9)
    found = goal.confirm(goal.together(instance))
    [pool] = found.pools
    assert found.result.passes and found.cards == pool.copies > 1
    assert not instance.simulate(traffic.shared_among(pool.copies - 1), limits).passes()


def test_separate_pools_keep_prompts_out_of_the_tokens_and_pay_for_the_transfer(config):
    traffic = uniform(Request(1000, 20), 32, None, count=64)
    instance = instance_for(config, traffic)
    undisturbed_ms = instance.steady(16, prefills=False).token_ms
    goal = Goal(traffic, LatencyLimits(token_ms=1.05 * undisturbed_ms), attainment=0.9)
    apart = goal.confirm(goal.apart([instance]))
    prefill, decode = apart.pools
    assert apart.result.passes and decode.copies == 2
    assert apart.cards < goal.together(instance).cards
    requests_per_s = apart.result.output_tokens_per_s / 20
    assert prefill.copies >= math.ceil(requests_per_s * instance.prefill_ms / 1000)

    model = read_json(config)
    page_bytes = 128 * 2 * model["num_key_value_heads"] * model["head_dim"] * 2
    assert apart.transfer_ms == pytest.approx((41.8 + 10 + 8 * page_bytes / 20e3) / 1000)
    impatient = replace(goal, limits=LatencyLimits(first_token_ms=instance.prefill_ms))
    assert impatient.apart([instance]) is None


@pytest.mark.slow
def test_a_search_gives_an_answer_a_frontier_reasons_and_commands(config, tmp_path):
    options = [config, "--prompt", 32, "--output", 8, "--concurrency", 200, "--finalists", 1]
    options += ["--weights", "bfloat16", "--batched-tokens", 32, "--max-token-ms", 100]
    data = json.loads(command(search, *options, "--json", "--picture", tmp_path / "frontier.png"))
    answer = data["answer"]
    assert answer["simulated"]["within_limits"] >= 0.9 and answer["simulated"]["token_ms"] <= 100
    assert answer["cards"] == 7  # a step of 32 tokens holds at most 32 of the 200 clients
    for measure, is_falling in ("tokens_per_s_per_user", True), ("tokens_per_s_per_card", False):
        values = [point[measure] for point in data["frontier"]]
        assert len(values) > 2 and values == sorted(values, reverse=is_falling)
    reasons = {row["layout"]: row["reason"] for row in data["rejected"]}
    assert "more than the offer" in reasons["tp=2"]
    assert (tmp_path / "frontier.png").stat().st_size > 10_000
    assert "vllm serve" in command(search, *options).rpartition("Start 7 of these")[2]
    assert "Loosen the limits" in command(search, *options, "--max-token-ms", 0.001)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--attainment 90", "attainment is 90"),
        ("--finalists 0", "finalists is 0"),
        ("--picture out.txt", "not a picture's name"),
        ("--topology a4", "no topology 'a4'"),
        ("--prompt 8192", "the model takes 8,192"),
        ("--drafts 1", "has no MTP layer"),
    ],
)
def test_bad_input_is_refused_with_the_reason(config, arguments, message):
    assert message in command(search, config, *arguments.split())


def test_clients_that_find_no_room_fail_and_those_that_divide_unevenly_count_once(config):
    def result(clients, copies):
        traffic = uniform(Request(100, 20), clients, None, count=clients)
        goal = Goal(traffic, LatencyLimits(), attainment=0.9)
        instance = instance_for(config, traffic)
        on_offer = replace(instance.candidate.deployment, layout=Layout(topology="a2"))
        instance = replace(instance, candidate=replace(instance.candidate, deployment=on_offer))
        found = goal.confirm(goal.together(instance))
        assert found.cards == copies
        return found.result

    assert not result(200, 8).passes
    uneven, even = result(31, 2), result(32, 2)
    assert uneven.output_tokens_per_s == pytest.approx(31 / 32 * even.output_tokens_per_s)


def test_a_context_may_be_shorter_than_a_step_with_its_drafts():
    traffic = uniform(Request(1, 4), 1, None)
    deployment = find_deployment("tiny", Layout())
    candidate = Candidate(deployment, Workload(5, 1, 64, drafts=3, prompt=1))
    assert Instance.estimated(candidate, traffic, Correction()).steady(1).token_ms > 0
