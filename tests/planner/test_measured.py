"""The planner against published measurements."""

import os
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import pytest

from ling_jax.planner import measured, serving
from ling_jax.planner.stacks import find_stack
from sharding import find_topology
from sharding.fitting import fit_mode


def test_whole_runs_are_planned_within_15_percent_at_the_median():
    errors = measured.median_errors(measured.compare_runs(), lambda row: row.kernel)
    assert {name: count for name, (count, _) in errors.items()} == {
        "time per token": 12,
        "first token": 17,
    }
    assert all(error <= 0.15 for _, error in errors.values())


def test_collectives_are_modelled_within_15_percent_at_the_median_of_each_source():
    rows = measured.compare_collectives()
    errors = measured.median_errors(rows, lambda row: serving.publisher(row.source))
    assert len(errors) == 4 and all(error <= 0.15 for _, error in errors.values())


def test_each_shipped_mode_is_the_fit_to_its_own_rows_alone():
    groups = defaultdict(list)
    for row in measured.published_collectives():
        groups[row.topology, row.mode].append(row.measurement)
    for (machine, name), rows in groups.items():
        topology = find_topology(machine)
        fitted = astuple(fit_mode(name, rows, topology))[1:-1]
        assert fitted == pytest.approx(astuple(topology.mode(name))[1:-1], rel=0.03)


def test_the_timing_models_collectives_are_modelled_and_the_fitted_ones_closely():
    rows = measured.compare_kernel_rows()
    assert [row.schedule for row in rows] == ["C1"] + ["C3"] * 4 + ["C4"] * 4
    assert all(abs(row.error) < (0.05 if row.fitted else 0.5) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["s040", "s019"])
def test_the_recorded_steps_are_what_the_compiler_gives_today(name):
    """If not, run `python scripts/fit_planner.py record`, and fit the stacks again."""
    if not (configs := os.environ.get("LING_FAMILY_CONFIGS")):
        pytest.skip("set LING_FAMILY_CONFIGS to a folder of the published models' configs")
    [run] = [run for run in serving.published_runs() if run.id == name]
    samples = serving.fresh_samples(run, Path(configs)), serving.recorded_samples()[name]
    fresh, recorded = (serving.predict(run, x, find_stack("ling-jax")) for x in samples)
    assert fresh == pytest.approx(recorded, rel=0.02)
