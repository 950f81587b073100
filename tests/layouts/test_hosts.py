"""Real processes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sharding import ShardingError, hosts
from sharding.heartbeat import HeartbeatMonitor
from tests.support import DATA, ROOT, small_checkpoint

slow = pytest.mark.slow
GOLDEN = """
import json, sys, jax, numpy as np
from ling_jax import LLM, SamplingParams

folder, backend, layout, coordinator, process = sys.argv[1:]
expected = np.load(f"{folder}/expected.npz")
llm = LLM(folder, backend, "float32", layout, prefill_chunk=75,
          coordinator=coordinator, num_processes=2, process_id=int(process))
ids = expected["input_ids"]
error = float(np.abs(llm.logits(ids) - expected["logits"]).max())
params = [SamplingParams(temperature=t, max_tokens=24) for t in (0, 1)]  # one on each replica
greedy, unseeded = (output.token_ids for output in llm.generate([ids] * 2, params))
print(json.dumps([jax.local_device_count(), error, greedy, unseeded]))
"""
BARE_JAX = """
import resource, sys, time, jax

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
coordinator, process, patience, mode = sys.argv[1:]
jax.config.update("jax_enable_recoverability", mode == "recoverable")
try:
    jax.distributed.initialize(
        coordinator, 2, int(process), cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator, initialization_timeout=int(patience),
        heartbeat_timeout_seconds=4)
    print("joined", flush=True)
    time.sleep(60)
except Exception as error:
    sys.exit(f"error: {error}")
"""


@pytest.fixture
def coordinator():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start():
    started = []

    def python(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, *map(str, arguments)]
        started.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return started[-1]

    yield python
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def generate(start, coordinator, tmp_path):
    folder = small_checkpoint(tmp_path / "model", with_tokenizer=True)

    def process(number, *options, prompt="1,2,3", timeout=60):
        group = "--coordinator", coordinator, "--num-processes", 2, "--process-id", number
        model = "--model", folder, "--layout", "tp=2", "--token-ids", prompt
        return start("-m", "ling_jax.generate", *group, "--peer-timeout", timeout, *model, *options)

    return process


def assert_ends_with(process, message):
    errors = process.communicate(timeout=90)[1]
    assert process.returncode == 1 and message in errors and "Traceback" not in errors, errors


@slow
@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("flash-shaped", "cpu", "dp=2,tp=4,ep=8,exchange=all_to_all"),
        ("llama", "ascend", "dp=2,tp=4"),
        ("qwen3_moe", "xla", "pp=2,dp=2,tp=2,ep=2"),
    ],
)
def test_two_processes_of_four_devices_give_the_golden_logits_and_tokens(
    start, coordinator, name, backend, layout
):
    model = DATA / name, backend, layout
    processes = [start("-c", GOLDEN, *model, coordinator, n) for n in range(2)]
    printed = [process.communicate(timeout=900) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], printed
    first, second = (json.loads(output.splitlines()[-1]) for output, _ in printed)
    devices, error, greedy, _ = first
    assert first == second and devices == 4 and error < 2e-4
    assert greedy == np.load(DATA / name / "expected.npz")["greedy_ids"].tolist()


@pytest.mark.parametrize(
    ("number", "message"), [(0, "Process 1 of 2 did not join"), (1, "Process 0 did not answer")]
)
def test_a_missing_process_is_named(coordinator, monkeypatch, number, message):
    monkeypatch.setattr(hosts.jax_internals, "has_started", lambda: False)
    with pytest.raises(ShardingError, match=f"{message}.* within 1 s"):
        hosts.join(coordinator, 2, number, timeout=1)


@slow
@pytest.mark.parametrize(
    ("victim", "blow", "message"),
    [
        (1, signal.SIGKILL, "error: Process 1 has died"),
        (0, signal.SIGKILL, "error: Process 0 has died"),
        (1, signal.SIGSTOP, "error: Process 1 has not answered for 8 s"),
    ],
)
def test_the_loss_of_a_process_ends_the_other_with_a_message(generate, victim, blow, message):
    processes = [generate(n, "--temperature", 0, "--max-tokens", 8000, timeout=8) for n in range(2)]
    assert os.read(processes[victim].stdout.fileno(), 1)  # it is in mid-reply
    time.sleep(0.5)
    processes[victim].send_signal(blow)
    assert_ends_with(processes[1 - victim], message)


def assert_aborts(process):
    errors = process.communicate(timeout=90)[1]
    advice = "JAX no longer aborts here, so its heartbeats may be able to replace ours."
    assert process.returncode == -signal.SIGABRT, f"{advice}\n{errors}"


@slow
@pytest.mark.parametrize(("victim", "mode"), [(0, "default"), (1, "default"), (0, "recoverable")])
def test_jax_alone_aborts_when_a_process_is_lost(start, coordinator, victim, mode):
    """This failure, which no `except` can catch, is why sharding/heartbeat.py exists."""
    processes = [start("-c", BARE_JAX, coordinator, n, 60, mode) for n in range(2)]
    assert [process.stdout.readline() for process in processes] == ["joined\n"] * 2
    processes[victim].kill()
    assert_aborts(processes[1 - victim])


@slow
def test_jax_alone_aborts_when_a_process_never_joins(start, coordinator):
    assert_aborts(start("-c", BARE_JAX, coordinator, 0, 1, "default"))


@slow
def test_processes_that_were_given_different_prompts_say_so(generate):
    for process in [generate(0), generate(1, prompt="1,2,4")]:
        assert_ends_with(process, "were asked for different work")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("localhost", 2, 0), "host and port"),
        (("127.0.0.1:99999", 2, 0), "host and port"),
        (("127.0.0.1:1", 2, 2), "process_id is 2. Give 0 to 1"),
        (("127.0.0.1:1", 0, 0), "num_processes is 0"),
        (("127.0.0.1:1", 2, 0, float("nan")), "peer timeout is nan"),
    ],
)
def test_bad_options_are_refused_before_any_connection(arguments, message):
    with pytest.raises(ShardingError, match=message):
        hosts.join(*arguments)


def test_a_broadcast_of_any_length_arrives_whole(coordinator):
    host, port = coordinator.split(":")
    with ThreadPoolExecutor() as pool:
        leader, follower = pool.map(lambda n: HeartbeatMonitor((host, int(port)), 2, n, 60), (0, 1))
    for monitor in (leader, follower):
        monitor.stop()  # so that it cannot end the tests' own process
    for length in (0, 5, 2**18, 2**20 + 1):
        data = np.random.default_rng(0).bytes(length)
        leader.broadcast(data)
        assert follower.broadcast(b"") == data
