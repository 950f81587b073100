import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip
from ascend_xla_backend.tuning import store, sweep
from ascend_xla_backend.tuning.verify import relative_error
from tests.backend.test_timing import counting
from tests.support import DATA, ROOT

X = jax.ShapeDtypeStruct((640, 128), "f")


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_SCHEDULES", str(tmp_path / "store" / "schedules.json"))


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows with each kernel that a sweep compiles."""
    calls, original = [], sweep.compile_call
    monkeypatch.setattr(sweep, "compile_call", lambda *x: calls.append(x) or original(*x))
    return calls


def exponential(x, rows, way="right"):
    assert len(x) % rows == 0, f"{rows} rows do not divide {len(x)}"
    function = {"right": jnp.exp, "wrong": lambda x: x, "illegal": jnp.cbrt}[way]
    block = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    return pl.pallas_call(
        lambda x_ref, y_ref: y_ref.set(function(x_ref[...])),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // rows,),
        in_specs=[block],
        out_specs=block,
    )(x)


def tune(function=exponential, **options):
    return ascend.tune(function, X, **{"reference": jnp.exp, "name": "exp", **options})


def test_the_fastest_schedule_that_is_legal_and_right_wins_and_is_found_again(capsys):
    tuning = tune(space={"rows": [640, 32, 1, 7], "way": ["wrong", "illegal", "right"]})
    times = {
        rows: ascend.profile(*ascend.compile(exponential, X, rows=rows)).time_us
        for rows in (640, 32, 1)
    }
    assert tuning.schedule == {"rows": min(times, key=times.get), "way": "right"}
    assert tuning.time_us == min(times.values()) and tuning.error < 1e-6
    reasons = {tuple(x.schedule.values()): x.reason for x in tuning.trials}
    assert "7 rows do not divide 640" in reasons[7, "right"]
    assert "cbrt" in reasons[32, "illegal"]
    assert "off the reference" in reasons[tuning.schedule["rows"], "wrong"]
    assert "12/12" in capsys.readouterr().err
    assert ascend.tuned("exp", {"arguments": "float32[640,128]"}) == tuning.schedule
    assert ascend.tuned("exp", {"arguments": "float32[64,128]"}) is None


def test_a_racing_schedule_does_not_win_even_if_its_numbers_are_right():
    def ones(x, semantics):
        return pl.pallas_call(
            lambda x_ref, y_ref: y_ref.set(jnp.ones_like(y_ref)),
            X,
            grid=(80,),
            out_specs=pl.BlockSpec((16, 128), lambda i: (jax.lax.rem(i * 7, 40) * (i < 79), 0)),
            compiler_params=jax.experimental.pallas.tpu.CompilerParams((semantics,)),
        )(x)

    tuning = tune(ones, space={"semantics": ["parallel", "arbitrary"]}, reference=jnp.ones_like)
    assert tuning.schedule == {"semantics": "arbitrary"} and "a race" in tuning.trials[1].reason


def test_if_none_works_nothing_is_stored():
    with pytest.raises(ascend.AscendError, match=r"(?s)No schedule of exp works.*off the refer"):
        tune(space=[{"rows": 32, "way": "wrong"}, {"rows": 7}])
    assert list(store.user_store().parent.iterdir()) == []


def interrupted(x, rows, way="right"):
    if rows == 64:
        raise KeyboardInterrupt
    return exponential(x, rows, way)


def test_an_interrupted_search_goes_on_in_another_process(compiled):
    code = (
        "from tests.backend.test_tuning import *; tune(interrupted, space={'rows': [16, 32, 64]})"
    )
    child = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "KeyboardInterrupt" in child.stderr and not store.user_store().exists()
    [journal] = store.user_store().parent.iterdir()
    journal.write_text(journal.read_text() + '\n["cut sho')
    resumed = tune(space={"rows": [16, 32, 64]})
    assert len(compiled) == 1 and not journal.exists()
    assert resumed == tune(space={"rows": [16, 32, 64]})


def test_a_kernel_that_was_edited_in_the_meantime_is_timed_again(compiled):
    with pytest.raises(KeyboardInterrupt):
        tune(lambda x, rows: interrupted(x, rows, "wrong"), space={"rows": [32, 64]})
    tune(space={"rows": [32]})
    assert len(compiled) == 2


def test_times_from_another_version_of_the_backend_are_not_reused(compiled, monkeypatch):
    for version in ("old", "old", "new"):
        monkeypatch.setattr(sweep, "backend_version", lambda version=version: version)
        with pytest.raises(KeyboardInterrupt):
            tune(interrupted, space={"rows": [32, 64]})
    assert len(compiled) == 2


def test_a_schedule_that_is_stored_reaches_a_shape_that_was_already_traced():
    @jax.jit
    def rows():
        return (ascend.tuned("k", {"tokens": 8, "dtype": "f"}) or {"rows": 0})["rows"]

    revisions = [store.revision(), store.revision()]
    assert rows() == 0
    save(8, "910B3", 16)
    assert rows() == 16
    assert revisions[0] == revisions[1] != store.revision()


def test_schedules_that_give_one_kernel_are_timed_once(compiled):
    tune(lambda x, rows: exponential(x, min(rows, 32)), space={"rows": [32, 64, 128]})
    assert len(compiled) == 1


def test_integer_arguments_steer_the_kernel():
    def times(count):
        function, reference = (lambda *x, unused: counting(*x)), lambda n, x: x * 1.5 ** int(n[0])
        options = {"space": {"unused": [0]}, "reference": reference, "progress": False}
        return ascend.tune(function, np.array([count], "i"), X, **options).time_us

    assert times(20) > 2 * times(1)


@pytest.mark.parametrize(
    ("space", "fault"),
    [
        ({"rows": 32}, "Give a list of options"),
        ({"rows": []}, "from 1 to 10,000 schedules"),
        (dict.fromkeys("abcd", range(10**9)), "from 1 to 10,000 schedules"),
        ({"rows": [jnp.exp]}, "cannot be stored"),
        ([32, 64], "not a dict"),
    ],
)
def test_a_bad_space_is_refused(space, fault):
    with pytest.raises(ascend.AscendError, match=fault):
        tune(space=space)


def test_errors_count_a_lost_nan_and_a_wrong_integer():
    assert relative_error(np.array([1, np.nan, 4.1]), np.array([1, np.nan, 4])) == pytest.approx(
        0.025
    )
    assert relative_error(np.array([1, np.nan]), np.array([1.0, 2])) == np.inf
    assert relative_error(np.array([10**6]), np.array([10**6 + 2])) == np.inf


def save(tokens, chip, rows, path=None):
    entry = store.Entry("k", {"tokens": tokens, "dtype": "f"}, chip, {"rows": rows}, 1.0)
    store.save(entry, path or store.user_store())


def test_the_nearest_shape_and_chip_win_and_then_the_users_own(tmp_path):
    def rows(tokens, chip, near=("tokens",)):
        shape, stores = {"dtype": "f", "tokens": tokens}, [tmp_path / "more.json"]
        return (ascend.tuned("k", shape, chip, near=near, stores=stores) or {}).get("rows")

    for entry in ((32, "910B3", 1), (4096, "910B3", 2), (4096, "910B2", 3)):
        save(*entry, tmp_path / "more.json")
    assert [rows(n, "910B3") for n in (15, 16, 1024, 2048, 10**6)] == [None, 1, 1, 2, 2]
    assert [rows(n, "910B3", {"tokens": (0.5, 99)}) for n in (1, 512, 10**6)] == [1, 2, None]
    assert rows(512, "910B3", near=()) is None
    assert (rows(4096, "910_9382"), rows(4096, "910B4")) == (3, 2)
    assert rows(4096, extend_chip("small", "910B3", {"ub_kib": 64})) is None
    save(4096, "910B3", 5)
    save(4096, "910B3", (6, 7))
    assert (rows(4096, "910B3"), rows(32, "910B3")) == ((6, 7), 1)


@pytest.mark.parametrize(
    ("key", "changes", "is_found"),
    [
        ("910B3 groups=4", {"groups": 4, "launch_us": 1.2}, True),  # as version 1 shipped it
        ("910B3 groups=4 launch_us=0.9", {"groups": 4, "launch_us": 0.9}, True),  # as it is now
        ("910B3 groups=4", {"groups": 4, "launch_us": 3}, False),
        ("910B3 groups=4 launch_us=3.0", {"groups": 4}, False),
        ("910B2 groups=4", {"groups": 4}, False),
    ],
)
def test_a_chips_schedules_outlive_a_refit_of_its_base(key, changes, is_found):
    save(32, key, 7)
    found = ascend.tuned("k", {"dtype": "f", "tokens": 32}, extend_chip("own", "910B3", changes))
    assert found == ({"rows": 7} if is_found else None)


def test_a_store_keeps_its_mode_and_the_keys_that_are_not_known(tmp_path):
    path, shape = tmp_path / "s.json", {"tokens": 1, "dtype": "f"}
    entry = {
        "kernel": "k",
        "shape": shape,
        "chip": "910B3",
        "schedule": {},
        "time_us": 2,
        "by": "x",
    }
    path.write_text(json.dumps({"format": "1", "schedules": [entry], "note": ["mine"]}))
    path.chmod(0o640)
    save(2, "910B3", 8, path)
    content = json.loads(path.read_text())
    assert (content["format"], content["note"], content["schedules"][0]) == (1, ["mine"], entry)
    assert len(store.read_store(path)) == 2 and path.stat().st_mode & 0o777 == 0o640


def test_searches_that_end_together_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: save(n, "910B3", n), range(40)))
    assert len(store.read_store(store.user_store())) == 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_store_of_format_1_stays_readable(encoding, tmp_path):
    text = (DATA / "schedules.format1.json").read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "s.json").write_bytes(text.encode(encoding))
    found = ascend.tuned("layer", {"tokens": 64}, "910B3", stores=[tmp_path / "s.json"])
    assert found == {"block": (64, 128), "form": "staged"}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("{", "is not a file of tuned schedules"),
        ("[]", "is not a file of tuned schedules"),
        ('{"format": 1, "schedules": [{}]}', "it lacks 'shape'"),
        ('{"format": "one"}', "its format is 'one'"),
        ('{"format": 2}', "Upgrade ling-jax"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_at_once_and_kept(text, fault, tmp_path, compiled):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ascend.AscendError, match=fault):
        tune(space={"rows": [32]}, store=tmp_path / "s.json")
    assert (tmp_path / "s.json").read_text() == text and not compiled


def test_the_command(run):
    target = "tests.backend.test_tuning:exponential f32[640,128] --reference jax.numpy:exp"
    result = json.loads(run(f"tune {target} --try rows=7,32 --set way=right --json").out)
    assert result["schedule"] == {"rows": 32} and result["trials"][1]["time_us"] is None
    assert '"kernel": "exponential"' in Path(os.environ["ASCEND_SCHEDULES"]).read_text()
    assert "is not NAME=A,B,C" in run(f"tune {target} --try 32").error
    assert "both --set and --try" in run(f"tune {target} --try rows=32 --set rows=8").error
    assert "gives `way` twice" in run(f"tune {target} --try rows=32 --set way=a --set way=b").error


def scaled(x, rows, factor=1, way="right"):
    return exponential(x, rows, way) * factor


def scaled_reference(x, factor=1):
    return jnp.exp(x) * factor


def test_fixed_keywords_reach_the_reference_and_the_key_and_repeated_options_add_up(run):
    target = f"{__name__}:scaled f32[640,128] --reference {__name__}:scaled_reference"
    result = run(f"tune {target} --try rows=32 --try rows=7 --set factor=3 --set way=right --json")
    assert len(json.loads(result.out)["trials"]) == 2
    shape = {"arguments": "float32[640,128]", "factor": 3, "way": "right"}
    assert ascend.tuned("scaled", shape) == {"rows": 32}
    assert ascend.tuned("scaled", shape | {"factor": 1}) is None
