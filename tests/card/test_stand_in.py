"""The stand-in rejects what a card would, so that the tests which rest on it can fail."""

import ctypes
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_float, c_void_p
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import extend_chip
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.steps import Collective
from ascend_xla_backend.runtime.emulator.collectives import exchange
from tests.stand_in.raw import ON_DEVICE, TO_DEVICE, TO_HOST, Card, Kernel, call

X = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)
SIZE = X.nbytes
NEVER = 10**7  # milliseconds: queued work starts only when the host waits
HCCL_TYPES = {"i32": 2, "f16": 3, "f32": 4, "bf16": 11}


@pytest.fixture
def stand_in(stand_in):
    stand_in.restart()
    stand_in.configure(delay_ms=NEVER)
    yield stand_in
    stand_in.restart()


@pytest.fixture
def card(stand_in):
    return Card(stand_in)


@pytest.fixture(scope="module")
def double(module_stand_in, tmp_path_factory):
    def double(x_ref, y_ref):
        y_ref[...] = x_ref[...] + x_ref[...]

    function = pl.pallas_call(double, jax.ShapeDtypeStruct(X.shape, X.dtype), name="double")
    [program] = ascend.compile(function, X)
    return Kernel(program, tmp_path_factory.mktemp("double"))


def assert_misuse(stand_in, words):
    [misuse] = stand_in.take_misuses()
    assert words in misuse


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def capture(card, queue_work):
    card.do("aclmdlRICaptureBegin", card.stream, 0)
    queue_work()
    graph = c_void_p()
    card.do("aclmdlRICaptureEnd", card.stream, byref(graph))
    return graph


def build_child(stand_in, double, code):
    """Builds a plain program, with `x` and `y` on a device. Returns a function that runs it."""
    (double.folder / "child.cpp").write_text(f"""
        #include <acl/acl.h>
        #include "ascend_library.h"
        int main() {{
          void *stream, *arrays[2], *&x = arrays[0], *&y = arrays[1];
          aclInit(nullptr), aclrtSetDevice(0), aclrtCreateStream(&stream);
          aclrtMalloc(&x, {SIZE}, {{}}), aclrtMalloc(&y, {SIZE}, {{}});
          const AscendCall call{{stream, arrays}};
          {code}
        }}""")
    command = ["g++", "child.cpp", f"-I{stand_in.home}/include", f"{double.folder}/libkernel.so"]
    command += [f"-L{stand_in.home}/lib64", "-lascendcl"]
    subprocess.run(command, cwd=double.folder, check=True)
    return lambda: subprocess.run(double.folder / "a.out", env=stand_in.environment).returncode


def test_acl_is_initialised_once_and_each_thread_needs_a_context(stand_in, card):
    assert card.code("aclInit", None) == 100002
    assert card.code("aclrtSetDevice", 8) == 107001
    with ThreadPoolExecutor() as pool:
        assert pool.submit(card.code, "aclrtMalloc", byref(c_void_p()), 64, 0).result() == 107002
    assert_misuse(stand_in, "no context")


def test_memory_starts_as_garbage_and_runs_out(stand_in, card):
    stand_in.configure(memory_bytes=SIZE + 100)
    pointer = card.allocate(SIZE)
    assert np.isnan(card.get(pointer, X)).all()
    assert card.code("aclrtMalloc", byref(c_void_p()), 101, 0) == 207001
    assert stand_in.counters().live == {
        "live_allocations": 1,
        "live_bytes": SIZE,
        "live_streams": 1,
    }
    card.do("aclrtFree", pointer)
    card.allocate(101)


def test_the_host_crashes_on_a_device_pointer(stand_in, double):
    run = build_child(stand_in, double, "return *static_cast<char*>(x);")
    assert run() == -signal.SIGSEGV


def test_a_copy_checks_both_pointers(stand_in, card):
    pointer, freed, host = card.put(X), card.put(X), X.copy()
    card.do("aclrtFree", freed)
    foreign = Card(stand_in, 1).put(X)
    card.select()
    for destination, source, kind, words in [
        (host, X, TO_DEVICE, "the destination is host memory"),
        (pointer, pointer, TO_HOST, "must be host memory"),
        (host, foreign, TO_HOST, "the source is memory of device 1"),
        (freed, X, TO_DEVICE, "after it was freed"),
        (pointer + 64, X, TO_DEVICE, "64 bytes past the end"),
    ]:
        arguments = destination, SIZE, source, SIZE, kind
        assert card.code("aclrtMemcpy", *arguments) == 107000
        assert_misuse(stand_in, words)
        assert card.code("aclrtMemcpyAsync", *arguments, card.stream) == 107000
        assert_misuse(stand_in, words)
    assert card.code("aclrtMemcpy", pointer, SIZE - 1, X, SIZE, TO_DEVICE) == 100000
    assert_misuse(stand_in, "capacity")
    assert card.code("aclrtMemcpyAsync", pointer + 4, 4, pointer, 4, ON_DEVICE, card.stream)
    assert_misuse(stand_in, "aligned")
    assert card.code("aclrtFree", freed)
    assert_misuse(stand_in, "double free")


def test_a_short_array_faults_where_a_kernel_passes_its_end(stand_in, card, double):
    stand_in.configure(short_arrays=True)
    double.launch(card, card.put(X.ravel()[1:]), card.allocate(SIZE))
    assert card.wait() == 507015
    assert not stand_in.take_misuses()  # The launch was accepted, and the emulator found it.


@pytest.mark.parametrize("words", ["host memory", "device 1", "past the end", "freed"])
def test_a_kernel_faults_on_a_bad_array(stand_in, card, double, words):
    pointer = {
        "host memory": X.ctypes.data,
        "device 1": Card(stand_in, 1).put(X),
        "past the end": card.select() or card.put(X[1:]),
        "freed": card.put(X),
    }[words]
    double.launch(card, pointer, card.allocate(SIZE))
    if words == "freed":
        card.do("aclrtFree", pointer)
    assert card.wait() == 507015
    assert_misuse(stand_in, words)


def test_a_launch_is_asynchronous(stand_in, card, double):
    x, y = card.put(X), card.put(0 * X)
    double.launch(card, x, y)
    assert not card.get(y, X).any()
    assert card.code("aclrtDestroyStream", card.stream)
    assert_misuse(stand_in, "work left")
    assert card.wait() == 0
    np.testing.assert_array_equal(card.get(y, X), 2 * X)
    counters = stand_in.counters()
    assert (counters.launches, counters.synchronisations, counters.unlimited_waits) == (1, 1, 0)
    assert (counters.copies_to_device, counters.bytes_to_host) == (2, 2 * SIZE)


def test_a_stream_runs_even_if_nothing_waits(stand_in, card, double):
    stand_in.configure(delay_ms=1)
    double.launch(card, card.put(X), card.allocate(SIZE))
    wait_until(lambda: stand_in.counters().launches)


def test_an_event_holds_another_stream_back(stand_in, card, double):
    other, free = Card(stand_in), Card(stand_in)
    event = card.new("aclrtCreateEvent")
    stand_in.hang("double")
    double.launch(card, card.put(X), card.allocate(SIZE))
    card.do("aclrtRecordEvent", event, card.stream)
    card.do("aclrtStreamWaitEvent", other.stream, event)
    card.do("aclrtMemsetAsync", card.allocate(64), 64, 0, 64, free.stream)
    assert (free.wait(), other.wait(20)) == (0, 507046)
    assert card.code("aclrtSynchronizeEventWithTimeout", event, 20) == 507047
    assert card.code("aclrtEventElapsedTime", byref(c_float()), event, event)
    assert_misuse(stand_in, "has not happened")


def test_a_graph_records_work_and_replays_it_on_the_same_memory(stand_in, card, double):
    x, y = card.put(X), card.put(0 * X)
    graph = capture(card, lambda: double.launch(card, x, y))
    assert card.wait() == 0
    assert not card.get(y, X).any()
    for scale in (1, 3):
        card.do("aclrtMemcpy", x, SIZE, scale * X, SIZE, TO_DEVICE)
        card.do("aclmdlRIExecuteAsync", graph, card.stream)
        assert card.wait() == 0
        np.testing.assert_array_equal(card.get(y, X), 2 * scale * X)
    assert (stand_in.counters().replays, stand_in.counters().calls["LAUNCH"]) == (2, 1)

    card.do("aclrtFree", x)
    card.do("aclmdlRIExecuteAsync", graph, card.stream)
    assert card.code("aclmdlRIDestroy", graph) == 107037
    assert_misuse(stand_in, "unfinished")
    assert card.wait() == 507015
    assert_misuse(stand_in, "in a graph: `x` is used after it was freed")


def test_a_synchronous_call_spoils_a_capture(stand_in, card):
    x = card.put(X)
    for code, *refused in [
        (107027, "aclrtSynchronizeStream", card.stream),
        (107030, "aclrtMemcpy", x, SIZE, X, SIZE, TO_DEVICE),
        (107030, "aclrtMemset", x, SIZE, 0, SIZE),
        (107030, "aclrtMemcpyAsync", x, SIZE, X, SIZE, TO_DEVICE, card.stream),  # it is not pinned
    ]:
        card.do("aclmdlRICaptureBegin", card.stream, 0)
        assert card.code(*refused) == code
        assert_misuse(stand_in, "capture")
        assert card.code("aclmdlRICaptureEnd", card.stream, byref(c_void_p())) == 507903


def test_an_injected_failure_strikes_the_chosen_call(stand_in, card):
    stand_in.fail("aclrtMalloc", 207001, after=1, times=2)
    stand_in.fail("aclrtMalloc", 507000, device=1)
    codes = [card.code("aclrtMalloc", byref(c_void_p()), 64, 0) for _ in range(4)]
    assert codes == [0, 207001, 207001, 0]


def test_a_stalled_call_waits_until_the_faults_are_cleared(stand_in, card):
    stand_in.stall("aclrtSetDevice")
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(card.code, "aclrtSetDevice", 0)
        wait_until(lambda: stand_in.counters().faults_injected)
        assert not wait([stalled], timeout=0.02).done
        stand_in.clear_faults()
        assert stalled.result() == 0


def test_a_fault_stays_until_the_device_is_reset(stand_in, card, double):
    stand_in.fault("another kernel", 507015)
    stand_in.fault("doub", 507035)
    x = card.put(X)
    double.launch(card, x, card.allocate(SIZE))
    assert (card.wait(), card.wait(), Card(stand_in).wait()) == (507035, 507035, 507035)
    assert Card(stand_in, 1).wait() == 0
    card.do("aclrtResetDevice", 0)
    assert stand_in.counters().reclaimed == 4  # two arrays and two streams
    assert Card(stand_in).wait() == 0
    assert card.code("aclrtFree", x)
    assert_misuse(stand_in, "double free")


@pytest.mark.parametrize("end", ["aclrtStreamAbort", "aclrtDestroyStreamForce", "aclrtResetDevice"])
def test_a_hang_lasts_until_it_is_ended(stand_in, card, double, end):
    stand_in.hang()
    double.launch(card, card.put(X), card.allocate(SIZE))
    assert (card.wait(20), card.wait(20)) == (507046, 507046)
    card.do(end, 0 if end == "aclrtResetDevice" else card.stream)
    Card(stand_in).do("aclrtSynchronizeDeviceWithTimeout", 20_000)


def test_an_abort_fails_another_threads_wait(stand_in, card, double):
    stand_in.hang()
    double.launch(card, card.put(X), card.allocate(SIZE))
    with ThreadPoolExecutor(initializer=card.select) as pool:
        waiting = pool.submit(card.wait)
        wait_until(lambda: stand_in.counters().launches)
        card.do("aclrtStreamAbort", card.stream)
        assert waiting.result() == 107023


def test_a_result_can_be_made_wrong(stand_in, card, double):
    stand_in.corrupt("double")
    y = card.allocate(SIZE)
    double.launch(card, card.put(X), y)
    assert card.wait() == 0
    assert np.count_nonzero(card.get(y, X) != 2 * X) == 16


def test_host_tensors_pass_as_a_cards_and_are_ready_at_once(stand_in, card, double):
    stand_in.configure(host_tensors=True)
    y = np.zeros_like(X)
    double.launch(card, X.ctypes.data, y.ctypes.data)
    np.testing.assert_array_equal(y, 2 * X)


def test_a_plain_program_meets_the_faults_and_leaves_its_counters(stand_in, double):
    run = build_child(
        stand_in,
        double,
        """float value = 21;
        aclrtMemcpy(x, 4, &value, 4, ACL_MEMCPY_HOST_TO_DEVICE);
        ascend_launch(0, &call);
        if (aclrtSynchronizeStream(stream)) return 1;
        aclrtMemcpy(&value, 4, y, 4, ACL_MEMCPY_DEVICE_TO_HOST);
        return value;""",
    )
    assert run() == 42
    [child] = stand_in.child_counters()
    assert (child.launches, child.unlimited_waits, child.live_bytes) == (1, 1, 2 * SIZE)
    stand_in.fault()
    assert run() == 1
    stand_in.clear_faults()
    stand_in.crash("double")
    assert run() == -signal.SIGSEGV


def test_the_compiler_checks_its_flags_and_can_be_broken(stand_in, double):
    def error_of(*variables):
        command = ["make", "-B", "-C", double.folder, "library", *variables]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode
        return run.stderr

    assert "-DMEMORY_BASE is missing" in error_of("DEVICE_FLAGS=--cce-aicore-arch=dav-c220")
    assert "give one of" in error_of("DEVICE_FLAGS=-DMEMORY_BASE")
    assert "unknown argument: --fast" in error_of("BISHENG_FLAGS=--fast")
    stand_in.break_compiler("no space left")
    assert "no space left" in error_of()
    assert len(stand_in.compilations()) == 4


def test_the_clock_follows_the_chosen_chip(stand_in, card, double):
    slower = extend_chip("slower", "910B3", {"launch_us": 9, "hbm_core_rate": 4})
    expected = ascend.profile(replace(double.program, chip=slower)).time_us
    assert expected > 1.5 * ascend.profile(double.program).time_us
    x, y = card.put(X), card.allocate(SIZE)

    def times(**clock):
        stand_in.use_clock(slower, **clock)
        return [card.time_us(lambda: double.launch(card, x, y)) for _ in range(4)]

    assert times(warm_l2=False) == pytest.approx(4 * [expected])
    cold, *warm = times()
    assert cold == pytest.approx(expected, rel=0.01)
    assert max(warm) < 0.95 * cold
    card.do("aclrtMemcpy", x, SIZE, X, SIZE, TO_DEVICE)
    assert card.time_us(lambda: double.launch(card, x, y)) > 1.05 * max(warm)
    noisy = times(warm_l2=False, noise=0.05, seed=1)
    assert noisy == pytest.approx(times(warm_l2=False, noise=0.05, seed=1))
    assert len(set(noisy)) == 4
    assert noisy == pytest.approx(4 * [expected], rel=0.2)


def test_an_idle_stream_waits_for_the_host_but_a_busy_one_does_not(stand_in, card, double):
    chip = extend_chip("slower", "910B3", {"launch_us": 100})
    stand_in.use_clock(chip, warm_l2=False)
    stand_in.configure(queueing_us=10)
    launch = partial(double.launch, card, card.put(X), card.allocate(SIZE))
    expected = ascend.profile(replace(double.program, chip=chip)).time_us
    assert card.time_us(launch) == pytest.approx(expected + 10)
    launch()
    assert card.time_us(launch) == pytest.approx(expected)


def on_ranks(stand_in, count, work, joining=None):
    """Returns what `work(card, communicator)` gives on each rank, in a thread of its own."""
    root = ctypes.create_string_buffer(4108)
    Card(stand_in)
    assert stand_in.hccl.HcclGetRootInfo(root) == 0

    def run(rank):
        card, communicator = Card(stand_in, rank), c_void_p()
        code = stand_in.hccl.HcclCommInitRootInfo(count, root, rank, byref(communicator))
        return code or work(card, communicator)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(joining or count)))


@pytest.mark.parametrize("dtype", HCCL_TYPES)
@pytest.mark.parametrize(
    ("kind", "reduction"),
    [
        ("all_reduce", "sum"),
        ("all_reduce", "max"),
        ("reduce_scatter", "sum"),
        ("reduce_scatter", "min"),
        ("all_gather", "sum"),
        ("all_to_all", "sum"),
    ],
)
def test_collectives_give_the_emulators_bits(stand_in, kind, reduction, dtype):
    values = (100 * np.random.default_rng(0).standard_normal((4, 64))).astype(NUMPY[dtype])
    sent = dict(enumerate(values.view(np.uint8)))
    expected = exchange(Collective(kind, dtype, ((0, 1, 2, 3),), None, None, reduction), sent)
    hccl, number = stand_in.hccl, HCCL_TYPES[dtype]
    operation = {"sum": 0, "max": 2, "min": 3}[reduction]

    def work(card, communicator):
        x, y = card.put(sent[card.device]), card.allocate(expected[0].nbytes)
        arguments = {
            "all_reduce": (hccl.HcclAllReduce, x, y, 64, number, operation),
            "reduce_scatter": (hccl.HcclReduceScatter, x, y, 16, number, operation),
            "all_gather": (hccl.HcclAllGather, x, y, 64, number),
            "all_to_all": (hccl.HcclAlltoAll, x, 16, number, y, 16, number),
        }[kind]
        assert (call(*arguments, communicator, card.stream), card.wait()) == (0, 0)
        return card.get(y, expected[0])

    np.testing.assert_array_equal(on_ranks(stand_in, 4, work), [expected[n] for n in range(4)])
    assert stand_in.counters().live_communicators == 4


@pytest.mark.parametrize("both_send_first", [False, True])
def test_a_transfer_waits_for_its_other_end(stand_in, both_send_first):
    def work(card, communicator):
        x, y = card.put(X + card.device), card.allocate(SIZE)
        calls = [(stand_in.hccl.HcclSend, x), (stand_in.hccl.HcclRecv, y)]
        for function, pointer in calls if both_send_first or card.device else reversed(calls):
            assert not call(
                function, pointer, X.size, 4, 1 - card.device, communicator, card.stream
            )
        return card.wait(50 if both_send_first else 20_000) or card.get(y, X)[0, 0]

    assert on_ranks(stand_in, 2, work) == ([507046, 507046] if both_send_first else [1, 0])


def test_ranks_must_agree_and_must_all_come(stand_in):
    def reduce(card, communicator, count):
        x = card.put(X)
        code = call(stand_in.hccl.HcclAllReduce, x, x, count, 4, 0, communicator, card.stream)
        return code or card.wait()

    assert on_ranks(stand_in, 2, lambda card, x: reduce(card, x, 8 + card.device)) == [507049] * 2
    assert "rank 1 is at an all-reduce of 9" in stand_in.take_misuses()[0]
    stand_in.restart()
    assert on_ranks(stand_in, 1, lambda card, x: reduce(card, x, X.size + 1)) == [2]
    assert_misuse(stand_in, "4 bytes past the end")

    def only_the_first(card, communicator):
        stand_in.configure(hccl_timeout_ms=20)
        return None if card.device else reduce(card, communicator, 8)

    assert on_ranks(stand_in, 2, only_the_first) == [507048, None]
    assert on_ranks(stand_in, 2, reduce, joining=1) == [9]
