"""Other families get plans and gap reports from the shared code."""

import json
from dataclasses import replace

import pytest

from ling_jax.cli.coverage import coverage
from ling_jax.cli.plan import plan
from ling_jax.planner.inputs import Workload, find_deployment
from ling_jax.planner.search.candidates import estimated_fit
from ling_jax.planner.servers import count_servers
from sharding import parse_layout
from tests.planner.support import command
from tests.support import DATA


@pytest.mark.slow
def test_kimi_k31_has_no_gap_and_is_planned_as_a_pipeline():
    options = DATA / "kimi_k31_composed", "--context", 64, "--concurrency", 1, "--json"
    reports = json.loads(command(coverage, *options, "--layout", "tp=2,ep=2"))
    assert len(reports) >= 2 and not any(report["gaps"] for report in reports)
    planned = json.loads(
        command(plan, *options, "--layout", "pp=2,tp=2,ep=2", "--batched-tokens", 64)
    )
    assert planned["memory"]["fits"] and planned["load"]["bubble_share"] > 0.3


def test_a_workload_that_does_not_fit_is_given_enough_servers():
    deployment = find_deployment("flash", parse_layout("a2"), None, None)
    workload = Workload(context=131072, concurrency=512, drafts=0)
    fewest = count_servers(deployment, workload, estimated_fit(deployment, workload)).fewest
    caches = 512 * 131072 * 8064
    assert fewest.servers >= (250e9 + caches) / (8 * 0.85 * 2**36) > 1
    smaller = replace(workload, batched_tokens=fewest.batched_tokens)
    assert estimated_fit(replace(deployment, layout=fewest.layout), smaller).fits
