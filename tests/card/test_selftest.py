"""`selftest`: its ladder on the emulator, and its verdicts on the stand-in's faults."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.selftest import runner
from ascend_xla_backend.selftest.finding import CardFacts, Finding, Outcome, Stage
from ascend_xla_backend.selftest.ladder import LADDER, RUNGS, choose
from ascend_xla_backend.selftest.trial import Trial, draw_operands
from tests.release.support import run
from tests.stand_in import ALWAYS

CHIP = find_chip("910B3")
LIMITS = runner.Limits(runs=1, card_seconds=0.1, build_seconds=1)
# The first rung that may have each of these, since its failure is blamed on it.
FIRST_USES = {
    "TCVT": "conversions",
    "set_flag": "pipeline",
    "GETVALUE": "scalars",
    "TMATMUL": "cube",
    "signal_core": "flags",
    "TSTORE_SCALED": "scaled_store",
    "TCVT_UNPACK": "int4",
    "TSORT32": "sort",
    "TGATHER": "gather",
    "TSTORE_ADD": "atomic_add",
    "TPREFETCH": "prefetch",
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcomes(printed):
    return {line[:14].strip(): line[14:31].strip() for line in printed.split("\n\n")[0].split("\n")}


@pytest.mark.slow
def test_each_rung_is_safe_sets_all_its_results_and_adds_what_it_says():
    first_uses, codes = {}, {}
    for rung in LADDER[1:]:
        case = rung.make_case(CHIP)
        codes[rung.name] = case.code
        operands = draw_operands(case, 1)
        assert {x.severity for x in ascend.check(case.code, operands)} <= {"unproved"}, rung.name
        if rung.devices == 1:
            results = ascend.run(case.code, *operands, shuffle=0)
            assert all(np.isfinite(np.float64(x)).all() and x.any() for x in results), rung.name
        for program in getattr(case.code, "programs", [case.code]):
            for statement in walk(program.cube + program.vector):
                first_uses.setdefault(getattr(statement, "name", ""), rung.name)
    assert {name: first_uses[name] for name in FIRST_USES} == FIRST_USES
    assert not codes["cube"].vector
    assert (codes["flags"].groups, codes["groups"].groups) == (1, CHIP.groups)
    assert len(codes["function"].launches) > 2
    assert len({x.kind for x in codes["collectives"].collectives}) == 5


def test_a_rung_needs_only_earlier_ones():
    for number, rung in enumerate(LADDER):
        assert set(rung.needs) <= set(list(RUNGS)[:number])


def climb(monkeypatch, names, ends):
    """Climbs with each process's outcome taken in turn from `ends`."""
    ends = iter(ends)
    card = CardFacts(chip="910B3", cube_cores=20, devices=1)
    monkeypatch.setattr(
        runner,
        "run_rung",
        lambda rung, _: runner.Result(rung, Finding(outcome=next(ends), card=card)),
    )
    return {x.rung.name: x.finding for x in runner.climb(choose(names), LIMITS)}


def test_a_rung_is_skipped_if_it_rests_on_one_that_failed_or_lacks_devices(monkeypatch):
    names = ["cube", "groups", "sort", "collectives"]
    found = climb(monkeypatch, names, ["passed", "wrong result", "passed"])
    assert found["groups"].summary == "It needs cube, which failed."
    assert found["sort"].outcome == Outcome.PASSED
    assert found["collectives"].summary == "It needs 2 devices, and there is 1."


def test_a_card_that_a_fault_leaves_failing_is_not_blamed_on_later_rungs(monkeypatch):
    found = climb(monkeypatch, ["sort", "gather"], ["passed", "fault", "fault"])
    assert found["gather"].outcome == Outcome.SKIPPED and "Reset" in found["gather"].summary


def test_a_process_that_stops_answering_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 0.2)
    Finding(stage=Stage.RUNNING, run=3).write(tmp_path / "state")
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]) as process:
        finding = runner._watch(process, tmp_path / "state", LIMITS)
    assert process.returncode == -9
    assert finding.outcome == Outcome.HANG and finding.summary.endswith("in run 3.")


@pytest.mark.parametrize(
    "options, words",
    [
        ("cubes", "There is no rung 'cubes'. Choose from card, copy"),
        ("--timeout nan", "--timeout is nan."),
        ("copy", "CANN is not in"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(monkeypatch, tmp_path, options, words):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert words in run(f"ascend_xla_backend selftest {options}").status
    assert not list(tmp_path.iterdir())


def test_each_kind_of_failure_is_told_apart_and_the_rest_go_on(stand_in, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    stand_in.corrupt("conversions", after=1, times=1)
    stand_in.fault("reductions")
    stand_in.hang("cube")
    stand_in.crash("gather")
    names = "conversions,reductions,cube,int4,gather"
    ending = run(f"ascend_xla_backend selftest {names} --runs 3 --timeout 3 --out found")
    assert ending.status == 1
    assert outcomes(ending.printed) == {
        "card": "passed",
        "conversions": "wrong result",
        "reductions": "fault",
        "cube": "hang",
        "int4": "skipped",
        "gather": "crash",
    }
    report = Path("found/report.md").read_text()
    for words in (
        "910B3, with 20 cube cores",
        "1 of 3 runs were wrong. In run 2, `tcvt_1` differs",
        "At [0, 0] the card gives",
        "507015",
        "Segmentation fault",
        "bisheng -fPIC -shared -xcce",
        "selftest cube --runs 3 --timeout 3",
    ):
        assert words in report
    assert "a-secret" not in report
    assert "TMATMUL" in Path("found/cube/kernel.h").read_text()
    assert "already exists" in run("ascend_xla_backend selftest --out found").status


def test_a_compile_failure_is_reported_with_the_compilers_log(stand_in):
    stand_in.break_compiler("no member named 'TLOAD'")
    ending = run("ascend_xla_backend selftest copy sort --out found")
    expected = {"card": "passed", "copy": "compile failure", "sort": "skipped"}
    assert (ending.status, outcomes(ending.printed)) == (1, expected)
    log = Path("found/report.md").read_text().partition("The compiler's log")[2]
    assert "no member named 'TLOAD'" in log


def try_here(name):
    Trial(RUNGS[name], 1, Path("state")).perform()
    return Finding.read(Path("state"))


def test_the_graph_rung_passes_only_if_a_graph_is_replayed(stand_in):
    assert try_here("graph").outcome == Outcome.PASSED
    assert stand_in.counters().replays == 2
    stand_in.fail("aclmdlRICaptureBegin", 207000, times=ALWAYS)
    finding = try_here("graph")
    assert finding.outcome == Outcome.ERROR and "could not be captured" in finding.summary


def test_the_collectives_rung_compares_every_rank(stand_in):
    assert try_here("collectives").outcome == Outcome.PASSED
    stand_in.corrupt(device=1)
    assert any("of rank 1 differs" in line for line in try_here("collectives").details)
