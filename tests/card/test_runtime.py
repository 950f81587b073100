"""The ACL runtime on the stand-in: functions, single kernels, graphs, the cache and failures."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.acl import build, card
from ascend_xla_backend.runtime.acl.measure import measure_us
from tests.backend.support import as_kernel
from tests.stand_in import ALWAYS
from tests.support import ROOT

X = np.arange(64 * 32, dtype=np.float32).reshape(64, 32) / 64
DOUBLE = as_kernel(lambda x: 2 * x)


@pytest.fixture(autouse=True)
def nothing_leaks(stand_in):
    """Each test opens the card anew, and all that it took is given back, call by call."""
    yield
    card.close_card()
    counters = stand_in.counters()
    assert not counters.live
    assert counters.reclaimed == counters.unlimited_waits == counters.open_devices == 0


def accumulate(total, x):
    total = total + x
    return total, total * 2


def accumulator(**options):
    return ascend.jit(accumulate, donate_argnums=0, device="npu", **options)


def sum_in_pairs(devices=4):
    """Sums in two groups of ranks that are not neighbours, and gathers in the other two."""
    mesh = Mesh(np.reshape(jax.devices()[:devices], (2, -1)), ("a", "b"))

    def on_rank(x):
        return lax.all_gather(lax.psum(x, "a"), "b", tiled=True)

    function = jax.shard_map(
        on_rank, mesh=mesh, in_specs=P(("a", "b")), out_specs=P(), check_vma=False
    )
    return ascend.jit(function, device="npu")


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)


def settled(stand_in):
    """Returns the counters once all that was dropped has been freed."""
    ascend.card_memory(len(card.open_card()._devices))
    return stand_in.counters()


def test_a_steady_loop_replays_graphs_and_allocates_nothing(stand_in):
    step = accumulator(keep_on_device=True)
    total = ascend.DeviceArray.zeros(jax.ShapeDtypeStruct(X.shape, X.dtype), "npu")
    for _ in range(5):
        total = step(total, X)[0]
    before = stand_in.counters()
    for _ in range(3):
        total = step(total, X)[0]
    spent = stand_in.counters() - before
    assert (spent.allocations, spent.replays, spent.calls["LAUNCH"]) == (0, 3, 0)
    assert (spent.bytes_to_device, spent.bytes_to_host) == (3 * X.nbytes, 0)
    np.testing.assert_array_equal(total, 8 * X)

    del step, total
    assert settled(stand_in).live == {"live_streams": 1}


def test_results_that_are_still_held_are_not_overwritten():
    step = accumulator(keep_on_device=True)
    total = ascend.device_put(0 * X, "npu")
    held = {}
    for count in range(1, 13):
        total, doubled = step(total, X)
        if count not in (1, 2, 3, 7):  # so that graphs exist by the time that results are kept
            held[count] = doubled
        del doubled
    for count, doubled in held.items():
        np.testing.assert_array_equal(doubled, 2 * count * X)


def test_a_result_that_repeats_an_argument_or_a_constant_has_memory_of_its_own():
    def repeat(x):
        y = x + 1
        return x, y, y, X

    x = ascend.device_put(X, "npu")
    results = ascend.jit(repeat, device="npu", keep_on_device=True)(x)
    for result in results[:2]:
        accumulator()(result, X)  # which overwrites it
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(results[2], X + 1)
    np.testing.assert_array_equal(results[3], X)
    np.testing.assert_array_equal(ascend.jit(jnp.negative)(x), -X)  # on the emulator


def test_a_loop_between_kernels_is_never_captured(stand_in):
    def repeat(x, times):
        return lax.fori_loop(0, times, lambda _, x: DOUBLE(x), x)

    step = ascend.jit(repeat, device="npu")
    for times in (3, 0, 2):
        np.testing.assert_array_equal(step(X, times), X * 2**times)
    assert stand_in.counters().calls["aclmdlRICaptureBegin"] == 0


def test_each_rank_has_a_device_and_each_group_a_communicator(stand_in):
    step = sum_in_pairs()
    for scale in (1, 2, 3):
        np.testing.assert_array_equal(step(scale * X), scale * (X[:32] + X[32:]))
    counters = stand_in.counters()
    assert (counters.open_devices, counters.live_communicators, counters.replays) == (4, 8, 8)


def test_kernels_run_on_the_card_and_never_on_the_emulator(stand_in):
    [program] = ascend.compile(DOUBLE, X)
    emulated = ascend.launches()
    with ascend.on_device("npu"):
        np.testing.assert_array_equal(DOUBLE(X), 2 * X)
        np.testing.assert_array_equal(jax.jit(lambda x: DOUBLE(x + 1) + 1)(X), 2 * X + 3)
        np.testing.assert_array_equal(ascend.run(program, X)[0], 2 * X)
        np.testing.assert_array_equal(ascend.jit(accumulate, donate_argnums=0)(X, X)[0], 2 * X)
    np.testing.assert_array_equal(ascend.run(program, X, device="npu")[0], 2 * X)
    assert stand_in.counters().launches >= 5
    assert ascend.launches() == emulated


def test_a_kernel_under_shard_map_runs_on_the_card(stand_in):
    mesh = Mesh(np.array(jax.devices()[:2]), ("a",))
    halves = jax.shard_map(DOUBLE, mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=False)
    with ascend.on_device("npu"):
        np.testing.assert_array_equal(jax.jit(halves)(np.vstack([X, -X])), 2 * np.vstack([X, -X]))
    assert stand_in.counters().launches == 2


def test_times_come_from_the_devices_clock(stand_in):
    [program] = ascend.compile(DOUBLE, X)
    stand_in.configure(queueing_us=15)  # which must not count
    stand_in.use_clock("910B3", warm_l2=False)
    times = measure_us(program, [X], repeats=3)
    assert times == pytest.approx([ascend.profile(program).time_us] * 3, rel=0.01)


@pytest.mark.parametrize("call", ["aclmdlRICaptureBegin", "aclmdlRICaptureEnd", None])
def test_without_graphs_kernels_are_launched_one_by_one(stand_in, caplog, monkeypatch, call):
    if call:
        stand_in.fail(call, 207000, times=ALWAYS if call.endswith("Begin") else 1)
    else:
        monkeypatch.setenv("ASCEND_NPU_GRAPHS", "0")
    for step in [accumulator(), accumulator()][: 1 if call == "aclmdlRICaptureEnd" else 2]:
        for _ in range(4):
            np.testing.assert_array_equal(step(X, X)[1], 4 * X)
    warnings = [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING]
    assert len(warnings) == bool(call)
    assert all(f"{call} returned 207000" in x and "one by one" in x for x in warnings)
    assert stand_in.counters().replays == 0


def test_the_cards_own_chip_is_the_default_and_no_other_is_taken(stand_in, tmp_path):
    stand_in.configure(soc="Ascend910B2", cube_cores=24)
    assert accumulator().compile(X, X).chip.name == "910B2"
    with ascend.emulate("910B1"):
        assert accumulator().compile(X, X).chip.name == "910B2"
    (tmp_path / "fitted.toml").write_text('extends = "910B2"\nlaunch_us = 3')
    assert accumulator(target=tmp_path / "fitted.toml").compile(X, X).chip.name == "fitted"
    with pytest.raises(
        ascend.DeviceError, match=r"for the 910B3, but the card's chip is the 910B2"
    ):
        accumulator(target="910B3")(X, X)
    with pytest.raises(ascend.DeviceError, match="Compile for the 910B2"):
        ascend.run(*ascend.compile(DOUBLE, X), X, device="npu")
    with pytest.raises(ascend.AscendError, match="Only the emulator can shuffle"):
        ascend.run(*ascend.compile(DOUBLE, X), X, device="npu", shuffle=1)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"devices": 0}, r"No Ascend card can be used: CANN finds no device\. Check .*npu-smi"),
        ({"devices": 2}, r"4 ranks need a device each, but CANN finds 2\. Use a smaller layout"),
        ({"soc": "Ascend310P3"}, r"Ascend310P3, which is not an Ascend A2 or A3\. Use one of 910B"),
        ({"cube_cores": 10}, r"20 cube cores, but this device offers 10\. .*`groups = 10`"),
        ({"memory_bytes": 1024}, r"out of memory while allocating [\d,]+ bytes .* Stop other"),
    ],
)
def test_a_machine_that_will_not_do_is_refused(stand_in, machine, message):
    stand_in.configure(**machine)
    with pytest.raises(ascend.DeviceError, match=message):
        sum_in_pairs()(X)


def test_running_out_of_memory_loses_nothing_and_leaks_nothing(stand_in):
    step = sum_in_pairs()
    kept = ascend.device_put(X, "npu")
    step(X)
    before = settled(stand_in).live
    stand_in.fail("aclrtMalloc", 207001, after=1, device=2)
    with pytest.raises(ascend.DeviceError, match="Device 2 ran out of memory") as caught:
        sum_in_pairs()(X)
    assert not isinstance(caught.value, ascend.DeviceLost)
    del caught
    assert settled(stand_in).live == before
    np.testing.assert_array_equal(step(kept), X[:32] + X[32:])


@pytest.mark.parametrize(
    ("inject", "message"),
    [
        (
            lambda x: x.fault(code=507015, device=1),
            r"kernel faulted on device 1 .*507015.*selftest",
        ),
        (
            lambda x: x.fault(code=507035, device=3),
            r"kernel faulted on device 3 .*507035.*reset it",
        ),
        (lambda x: x.fault(code=507014, device=0), r"Device 0 timed out while running .*507014"),
        (lambda x: x.hang(device=2), r"timed out while running .*507046.*raise ASCEND_NPU_TIMEOUT"),
        (lambda x: x.fail("HcclAllReduce", 5, device=1), r"HcclAllReduce returned 5.*connected"),
    ],
    ids=["cube", "vector", "core time-out", "hang", "collective"],
)
def test_a_fault_gives_its_message_and_frees_every_device(stand_in, monkeypatch, inject, message):
    monkeypatch.setenv("ASCEND_NPU_TIMEOUT", "3" if "507046" in message else "100")
    step = sum_in_pairs()
    kept = ascend.device_put(X, "npu")
    step.load(X)
    inject(stand_in)
    with pytest.raises(ascend.DeviceLost, match=message):
        step(X)
    assert not stand_in.counters().live
    with pytest.raises(ascend.DeviceLost, match=r"What was on the card is lost\..* again"):
        np.asarray(kept)
    np.testing.assert_array_equal(step(X), X[:32] + X[32:])


def test_ranks_that_never_connect_are_given_up(stand_in, monkeypatch):
    monkeypatch.setenv("ASCEND_NPU_TIMEOUT", "2")
    stand_in.stall("HcclCommInitRootInfo", device=3)
    with pytest.raises(ascend.DeviceLost, match=r"timed out while connecting .* in 2 s"):
        sum_in_pairs()(X)
    stand_in.clear_faults()
    [driver] = card._PROCESS.drivers.values()
    assert driver.unfinished and not wait(driver.unfinished, timeout=60).not_done


def test_a_process_ends_although_the_driver_is_stuck(stand_in, monkeypatch):
    monkeypatch.setenv("ASCEND_NPU_TIMEOUT", "2")
    stand_in.stall("aclrtMemcpy")
    code = """
import sys, numpy, ascend_xla_backend as ascend
try:
    ascend.device_put(numpy.arange(3), "npu")
except ascend.DeviceLost as error:
    sys.exit(error.problem)
"""
    run = run_python(code)
    assert run.returncode == 1
    assert run.stderr.startswith("Device 0 timed out while copying an array from the host")


def test_the_failure_of_any_call_is_reported(stand_in):
    """Each of the functions that a run calls is made to fail in turn."""

    def session():
        step = sum_in_pairs()
        for _ in range(2):
            step(X)
        ascend.DeviceArray.zeros(jax.ShapeDtypeStruct((4,), X.dtype), "npu")
        measure_us(program, [X], repeats=1)
        ascend.card_memory()

    [program] = ascend.compile(DOUBLE, X)
    session()
    called = set(stand_in.counters().calls)
    # Clean-ups are logged, a failed capture has a test of its own, and the rest return no code.
    others = ("Free", "Destroy", "Capture", "LAUNCH", "SocName", "ErrMsg")
    checked = [name for name in sorted(called) if not any(x in name for x in others)]
    assert len(checked) >= 20
    for name in checked:
        card.close_card()
        assert not stand_in.counters().live, name
        code = 15 if name.startswith("Hccl") else 507899
        stand_in.fail(name, code, times=ALWAYS)
        with pytest.raises(ascend.DeviceError, match=f"{name} returned {code}"):
            session()
        stand_in.clear_faults()


def test_a_single_kernels_fault_is_a_device_error(stand_in):
    stand_in.fault()
    with pytest.raises(ascend.DeviceLost, match=r"^A kernel faulted"), ascend.on_device("npu"):
        np.asarray(DOUBLE(X))


def test_a_library_is_built_once_and_again_for_another_compiler(stand_in, monkeypatch, tmp_path):
    [program] = ascend.compile(DOUBLE, X)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        [first] = set(pool.map(build.build_library, [program] * 3))
    assert len(stand_in.compilations()) == 1

    headers = tmp_path / "newer" / "pto"
    headers.mkdir(parents=True)
    (headers / "pto-inst.hpp").touch()
    monkeypatch.setenv("PTO_INCLUDE", str(headers.parent))
    monkeypatch.setattr(build, "MAX_CACHE_BYTES", 1000)
    second = build.build_library(program)
    assert len(stand_in.compilations()) == 2
    assert list(first.parent.glob("*.so")) == [second] != [first]


def test_a_build_that_fails_or_is_slow_leaves_no_library(stand_in, monkeypatch, tmp_path):
    [program] = ascend.compile(DOUBLE, X)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stand_in.break_compiler("no such intrinsic")
    with pytest.raises(ascend.DeviceError, match=r"could not build .*no such intrinsic") as caught:
        build.build_library(program)
    [log] = tmp_path.rglob("*.log")
    assert str(log) in str(caught.value) and "bisheng -fPIC" in log.read_text()

    stand_in.clear_faults()
    monkeypatch.setenv("ASCEND_NPU_BUILD_TIMEOUT", "0.01")
    with pytest.raises(ascend.DeviceError, match=r"did not finish .* ASCEND_NPU_BUILD_TIMEOUT"):
        build.build_library(program)
    assert not list(tmp_path.rglob("*.so"))


def test_acl_is_left_to_the_library_that_initialised_it(stand_in):
    code = """
import atexit, ctypes, numpy, ascend_xla_backend as ascend
acl = ctypes.CDLL("libascendcl.so")
memory = ctypes.c_void_p()
assert not (acl.aclInit(None) or acl.aclrtSetDevice(0))
assert not acl.aclrtMalloc(ctypes.byref(memory), 8, 0)
atexit.register(lambda: print(acl.aclrtFree(memory), acl.aclFinalize()))
print(numpy.asarray(ascend.device_put(numpy.arange(3), "npu")))
"""
    run = run_python(code)
    assert (run.stdout, run.stderr) == ("[0 1 2]\n0 0\n", "")
    [child] = stand_in.child_counters()
    assert not child.live and child.reclaimed == 0
