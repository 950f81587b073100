"""Each gate fails, and stops the build."""

import re
from pathlib import Path

import ascend_xla_backend as ascend
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.frontend import interpreter
from ascend_xla_backend.operators import accuracy
from ascend_xla_backend.operators.stages import construct, tune
from tests.operators.support import assert_stopped, write_request


def test_specify_stops_a_function_that_does_not_fit_its_shapes(build):
    write_request("return x @ x")
    outcome = build()
    assert outcome.error["line"] == 5 and "(4,) and (2,)" in str(outcome.error)
    assert_stopped(outcome, "specify", "request")


def test_specify_stops_what_is_too_large_to_verify(build):
    write_request("return (x @ x.T).sum()", shape=(10**5, 1))
    assert_stopped(build(), "specify", "limit")


def test_reference_stops_a_range_that_makes_nan(build):
    write_request("y = x + 1", "y = jnp.log(y)", "return y * 2")
    outcome = build()
    assert_stopped(outcome, "reference", "not_a_number")
    assert outcome.error["line"] == 6 and "`log`" in outcome.error["message"]


def test_reference_stops_a_result_that_its_type_cannot_hold(build):
    write_request("return jnp.exp(x)", dtype="f16", span=(15, 20))
    assert_stopped(build(), "reference", "overflow")


def test_design_stops_a_primitive_that_cannot_be_tiled(build):
    write_request("return jax.lax.lgamma(x)")
    outcome = build()
    assert_stopped(outcome, "design", "unsupported")
    assert outcome.error["line"] == 5


def test_design_stops_a_block_that_is_over_the_buffers_budget(build):
    Path("small.toml").write_text("ub_kib = 2\nub_reserved_kib = 0")
    write_request("return jnp.flip(x, 1)", more='chip = "small.toml"', shape=(1, 40_000))
    assert_stopped(build(), "design", "budget")


def test_construct_stops_what_the_compiler_refuses(build, monkeypatch):
    def refuse(*_, **__):
        raise AscendError("This rule takes nothing.", fix="Use another.")

    monkeypatch.setitem(interpreter._RULES, "rem", refuse)
    write_request("return x % 3")
    outcome = build()
    assert_stopped(outcome, "construct", "compile")
    assert outcome.error["line"] == 5


def test_construct_stops_a_program_with_a_race(build, monkeypatch):
    def without_a_flag(*arguments):
        [program] = accuracy.programs_of(*arguments)
        return [ascend.parse(re.sub(r".*_flag MTE2, V.*\n", "", str(program)))]

    monkeypatch.setattr(construct, "programs_of", without_a_flag)
    write_request("return x * 2")
    outcome = build()
    assert_stopped(outcome, "construct", "checker")
    assert outcome.error["details"] == {"diagnostic": "race"}


def test_verify_stops_a_loss_that_no_type_mends_and_names_its_line(build):
    write_request("y = x + 1e7", "y = y - 1e7", "return y * 2")
    outcome = build()
    assert_stopped(outcome, "verify", "accuracy")
    assert (outcome.error["line"], outcome.error["details"]["operation"]) == (6, "sub")


def test_verify_says_when_the_results_own_type_is_too_narrow(build):
    write_request("return x / 3", more="tolerance = 1e-5", dtype="bf16")
    outcome = build()
    assert_stopped(outcome, "verify", "accuracy")
    assert "Return a wider type" in outcome.error["fix"]


def test_verify_stops_results_that_depend_on_the_order_of_the_pipes(build, monkeypatch):
    real = accuracy.runner

    def runner(plan, schedule, shuffle=None):
        return lambda arrays: [x + (shuffle is not None) for x in real(plan, schedule)(arrays)]

    monkeypatch.setattr(accuracy, "runner", runner)
    write_request("return x * 2")
    assert_stopped(build(), "verify", "pipe_order")


def test_tune_stops_at_a_target_that_it_cannot_meet(build):
    write_request("return x * 2", more='cases = ["ties"]\ntarget_us = 0.01')
    outcome = build()
    assert_stopped(outcome, "tune", "too_slow")
    assert outcome.error["details"]["time_us"] > outcome.error["details"]["target_us"] == 0.01


def test_tune_passes_over_a_wrong_winner_and_never_tries_it_again(build, monkeypatch):
    tried = []
    monkeypatch.setattr(tune, "measure", lambda _, schedule, *__: tried.append(schedule) or {"": 1})
    monkeypatch.setattr(tune, "ranked", lambda trials: [*trials][::-1])
    write_request("return x * 2", more='cases = ["ties"]\ntarget_us = 0.01')
    first, second = build(), build()
    assert len(tried) == 3 and Path("out/log.md").read_text().count("is rejected") == 3
    assert first.error == second.error and first.error["details"]["schedule"] not in tried


def test_package_stops_a_function_that_differs_once_it_is_moved(build):
    write_request("return x * (3 if 'source' in __file__ else 2)")
    assert_stopped(build(), "package", "package")
