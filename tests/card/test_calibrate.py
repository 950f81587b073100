"""`calibrate`: its probes, its fit against the timing model, and both on the stand-in."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.calibration.constants import CLOCK, CONSTANTS, constants_in
from ascend_xla_backend.calibration.fit import with_figures
from ascend_xla_backend.calibration.result import calibrate
from ascend_xla_backend.calibration.suite import SETS, rows_of_set
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.program.encode import arrays_of
from ascend_xla_backend.timing.engine import ADDRESS_SPACE, L2Cache, Placement, Simulation
from ascend_xla_backend.validation.families import rebuild
from ascend_xla_backend.validation.predict import predict
from ascend_xla_backend.validation.rows import Row, format_rows
from tests.release.support import run, run_json

CHIP = find_chip("910B4")  # its L2 is the smallest, and so its streams are the shortest
INSEPARABLE = {"select_latency_cycles"} | {
    f"block_{name}_{part}" for name in ("add", "max") for part in ("cycles", "latency_cycles")
}
FAINT = {"spread_cycles", "merge_latency_cycles"}  # each is a tenth of its probes' time, or less


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def rows_of(*sets):
    return [row for name in sets for row in rows_of_set(name, CHIP)]


def timed(rows, changes, noise=0.0):
    """The rows with the times of a changed chip, each off by a random share."""
    chip = with_figures(CHIP, changes)
    random = np.random.default_rng(0)
    times = (predict(row, chip=chip).time_us * random.normal(1, noise) for row in rows)
    pairs = zip(rows, times, strict=True)
    return [replace(row, time_us=x, uncertainty_us=noise * x) for row, x in pairs]


@pytest.mark.slow
def test_every_probe_is_safe_to_run():
    for row in rows_of(*SETS):
        is_stream = row.id.startswith("hbm")
        count = 32 if "32 in flight" in row.schedule else 4 if "flight" in row.schedule else 2
        schedule = re.sub(r"\d+ times", f"{count} times", row.schedule)
        schedule = re.sub(r"\d+ tiles", "4 tiles", schedule) if is_stream else schedule
        assert ascend.check(rebuild(replace(row, schedule=schedule)).program) == [], row


@pytest.mark.slow
def test_a_probe_takes_as_long_on_a_warm_l2_and_rests_only_on_its_listed_constants():
    for row in rows_of(*SETS):
        program = rebuild(row).program
        simulation = Simulation(program, {})
        places = {x: n * ADDRESS_SPACE for n, x in enumerate(arrays_of(program))}
        placement = Placement(L2Cache(CHIP), places, ())
        cold, warm = (simulation.run(placement=placement).cycles for _ in range(2))
        assert warm == pytest.approx(cold, rel=0.02), row

        others = set(CONSTANTS) - constants_in(program) - {CLOCK}
        changed = with_figures(CHIP, {name: 1.25 * CHIP.figures()[name] for name in others})
        cycles = Simulation(replace(program, chip=changed), {}).run().cycles
        assert cycles == pytest.approx(cold, rel=0.01), row


@pytest.mark.slow
def test_the_fit_recovers_a_changed_chip_through_noise_and_invents_nothing():
    changes = {
        "clock_mhz": 1400,
        "launch_us": 3.0,
        "launch_group_us": 0.2,
        "launch_groups": 12,
        "hbm_efficiency": 0.6,
        "l2_group_rate": 90,
        "l2_read_rate": 140,
        "l2_sharing_cost": 0.45,
        "memory_latency_cycles": 300,
        "core_flag_cycles": 1200,
        "vector_interval_cycles": 10,
        "matmul_latency_cycles": 30,
        "issue_cycles": 5,
        "queue_depth": 32,
        "scalar_divide_cycles": 35,
        "sort_cycles": 9,
        "exp_latency_cycles": 50,
        "block_add_cycles": 3,
    }
    found = calibrate(timed(rows_of(*SETS), changes, noise=0.005), CHIP)
    assert INSEPARABLE <= set(found.undetermined) <= INSEPARABLE | FAINT
    truth = CHIP.figures() | changes | {"block_add_cycles": CHIP.figures()["block_add_cycles"]}
    assert found.chip.figures() == pytest.approx(truth, rel=0.1)
    assert (
        max(abs(x.after) for x in found.errors)
        < 0.03
        < np.median([-x.before for x in found.errors])
    )


def test_saved_rows_are_fitted_with_no_card_and_validate_reads_both_files():
    rows = timed(rows_of("launch"), {"launch_us": 2.5, "launch_groups": 4, "hbm_efficiency": 0.5})
    other = Row("add", "add", "910B4", "64x4096", "fp16", "V1; 2 cores; tile 4096", time_us=30)
    text = format_rows([*rows, other, replace(other, id="odd", kernel="odd")])
    Path("rows.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    Path("own.toml").write_text('extends = "910B4"\nhbm_gib = 16\nrow_cycles = 3')
    printed = run("ascend_xla_backend calibrate --from rows.csv --chip own.toml").printed
    assert "1 rows, not fitted" in printed and "odd was not used" in printed
    assert "hbm_efficiency" in printed.partition("do not determine")[2]
    fitted = {"launch_us": 2.5, "launch_groups": 4, "hbm_gib": 16, "row_cycles": 3}
    assert find_chip("calibrated.toml").changes() == pytest.approx(fitted, rel=0.01)

    predicted = run_json("ascend_xla_backend validate rows.csv --chip calibrated.toml")
    times = [x["predicted_us"] for x in predicted[: len(rows)]]
    assert times == pytest.approx([row.time_us for row in rows], rel=0.01)
    assert "is a 910B1" in run("ascend_xla_backend validate rows.csv --chip 910B1").printed
    assert "already exists" in run("ascend_xla_backend calibrate --from rows.csv").status


def test_a_row_that_is_far_off_is_named_and_does_not_move_the_fit():
    rows = timed(rows_of("launch"), {"launch_us": 2})
    rows[3] = replace(rows[3], time_us=3 * rows[3].time_us)
    Path("rows.csv").write_text(format_rows(rows))
    assert (
        "does not explain launch_4" in run("ascend_xla_backend calibrate --from rows.csv").printed
    )
    assert find_chip("calibrated.toml").speeds.launch_us == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    "options, words",
    [
        ("--from none.csv", "timed C1 rows, not 0"),
        ("--from mixed.csv", "several chips: 910B1, 910B4"),
        ("--from own.csv --chip 910B1", "it is for the 910B4"),
        ("--from own.csv --out chip.txt", "must end in .toml"),
        ("--only caches", "no set of kernels 'caches'"),
        ("", "CANN is not in"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(monkeypatch, tmp_path, options, words):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    row = Row("a", "empty", "910B4", "", "int32", "C1; 1 group", time_us=2)
    tables = {"none": [], "own": [row], "mixed": [row, replace(row, device="910B1")]}
    for name, rows in tables.items():
        Path(f"{name}.csv").write_text(format_rows(rows))
    assert words in run(f"ascend_xla_backend calibrate {options}").status
    assert len(list(tmp_path.iterdir())) == len(tables)


def test_the_constants_of_the_stand_ins_clock_are_recovered(stand_in):
    changes = {"hbm_efficiency": 0.55, "hbm_core_rate": 22, "hbm_write_cost": 1.4}
    stand_in.configure(soc="Ascend910B4", computes=False, queueing_us=15)
    stand_in.use_clock(with_figures(CHIP, changes), noise=0.02)
    ending = run("ascend_xla_backend calibrate --only hbm --repeats 9 --out card.toml --json")
    assert ending.status == 0 and "core_flag_cycles" in json.loads(ending.printed)["undetermined"]
    assert find_chip("card.toml").changes() == pytest.approx(changes, rel=0.05)

    stand_in.fault("stores")
    error = run("ascend_xla_backend calibrate --only hbm --repeats 1 --out cut.toml").status
    assert "stopped after hbm_2. A kernel faulted" in error and not Path("cut.toml").exists()
    assert len(run_json("ascend_xla_backend validate cut.csv")) == 2

    stand_in.break_compiler()  # what has been built is in the cache, and the rest is left out
    found = run_json("ascend_xla_backend calibrate --only hbm,permutation --repeats 1")
    assert (len(found["rows"]), len(found["unused"])) == (3, len(rows_of("permutation")))
