"""How results are compared: with Pallas's interpreter, and with the reference of a search."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.kernel.frontend import interpreter
from ascend_xla_backend.runtime.emulator import comparison
from ascend_xla_backend.tuning.verify import picks_among_ties, relative_error
from tests.backend.support import as_kernel, normal

X = normal(16, 128)


def findings(call):
    results = comparison.poisoned_results(call.program, call.operands)
    return comparison.compare_with_interpreter(call.program, call.operands, results)


@pytest.fixture
def wrong_exp(monkeypatch):
    monkeypatch.setitem(interpreter._RULES, "exp", interpreter._RULES["exp"])  # to restore it
    ascend.register_rule("exp")(lambda x, **_: 1 + x)


def test_check_and_export_refuse_a_kernel_that_a_wrong_rule_compiles(wrong_exp, run):
    Path("e.py").write_text(
        "from jax import lax\nfrom tests.backend.support import as_kernel\nf = as_kernel(lax.exp)\n"
    )
    result = run("check e.py:f f32[3,40] --json")
    [found] = json.loads(result.out)
    assert (result.error, found["kind"], found["severity"]) == (1, "mismatch", "error")
    assert "differs from Pallas's interpreter" in run("export e.py:f f32[3,40] --out out").error
    assert not Path("out").exists()


def test_an_element_that_only_the_interpreter_sets_is_a_mismatch():
    def half(x_ref, o_ref, i_ref):
        o_ref[:8] = x_ref[:8]
        i_ref[:8] = x_ref[:8].astype(jnp.int32)

    shapes = [jax.ShapeDtypeStruct(X.shape, dtype) for dtype in (jnp.float32, jnp.int32)]
    [call] = ascend.record(pl.pallas_call(half, shapes), X)
    assert findings(call) == []
    whole = replace(call.program, interpret=lambda _: [X, np.int32(X) + 5 * (X > -9)])
    assert [x.severity for x in findings(ascend.Call(whole, call.operands))] == ["error"] * 2


def chaotic(x):
    return lax.fori_loop(0, 60, lambda _, y: 3.99 * y * (1 - y), jax.nn.sigmoid(x))


def cancelling(x):
    return (jnp.exp(x) * jnp.exp(-x) - 1) * 1e7


def narrow_inside(x):
    y = x.astype(jnp.bfloat16)
    return ((y * y + 3 * y) - y * y - 3 * y).astype(jnp.float32)


def on_a_threshold(x):
    return jnp.where(jnp.log(jnp.exp(x)) > x, 100, 0)


@pytest.mark.parametrize("function", [chaotic, cancelling, narrow_inside, on_a_threshold])
def test_a_right_kernel_that_magnifies_rounding_is_not_a_mismatch(function):
    [call] = ascend.record(as_kernel(function), X)
    assert findings(call) == []


def test_a_few_wrong_elements_are_a_warning():
    [call] = ascend.record(as_kernel(lambda x: x), X)
    off = replace(call.program, interpret=lambda arrays: [arrays[0] + (X[2, 5] == X)])
    [found] = findings(ascend.Call(off, call.operands))
    assert found.severity == "warning" and "in 1 of 2,048 elements. At [2, 5]" in found.message


def test_an_export_says_when_it_could_not_compare(tmp_path, caplog, monkeypatch):
    def lacking(_):
        raise NotImplementedError("no rule for this")

    [program] = ascend.compile(as_kernel(jnp.abs), X)
    ascend.export(replace(program, interpret=lacking), tmp_path / "first")
    assert "it cannot run this kernel (NotImplementedError: no rule for this)" in caplog.text
    monkeypatch.setattr(comparison, "MAX_BYTES", X.nbytes)
    ascend.export(program, tmp_path / "second")
    assert "Try smaller shapes" in caplog.text


def test_integers_may_be_off_by_one_and_by_more_only_among_ties():
    expected = np.arange(1000)
    assert relative_error(expected + (expected == 7), expected) == 0.001
    assert relative_error(expected + 2 * (expected == 7), expected) == np.inf
    assert relative_error(expected + 2 * (expected == 7), expected, has_ties=True) == 0.001


@pytest.mark.parametrize(
    ("reference", "has_ties"),
    [
        (lambda x: x.argmax(), True),
        (lambda x: jnp.argsort(jnp.asarray(x)), True),
        (lambda x: lax.top_k(x, 2), True),
        (lambda x: jnp.sort(x.astype(jnp.int32)), False),
        (lambda x: jnp.round(x).astype(jnp.int8), False),
        (lambda x: np.rint(jnp.abs(x)), False),
    ],
)
def test_only_a_reference_that_ranks_floats_has_ties(reference, has_ties):
    assert picks_among_ties(reference, [jnp.asarray(X)]) == has_ties


def test_tune_accepts_a_quantiser_that_rounds_one_value_the_other_way(tmp_path):
    x = normal(128, 128)

    def quantise(x):
        return jnp.round(x * 20).astype(jnp.int8)

    def search(step):
        return ascend.tune(
            lambda x, unused: as_kernel(quantise)(x),
            x,
            space={"unused": [0]},
            reference=lambda x: quantise(x).at[0, 0].add(step),
            store=tmp_path / "store.json",
            progress=False,
        )

    assert search(1).error == 1 / x.size
    with pytest.raises(ascend.AscendError, match="off the reference by inf"):
        search(2)
