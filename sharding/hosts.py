"""Joins several processes into one JAX run, in which each makes the same calls (SPMD)."""

import atexit
import hashlib
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from sharding import jax_internals
from sharding.coordinator_proxy import start_proxy
from sharding.errors import ShardingError
from sharding.heartbeat import Address, HeartbeatMonitor
from sharding.topology import MAX_DEVICES

DEFAULT_TIMEOUT = 60
_MAX_TIMEOUT = 86400
_EXIT = "exit"  # what a process that is exiting gives in place of a digest of its work


@dataclass
class _Run:
    """The run that this process has joined."""

    coordinator: str
    num_processes: int
    process_id: int
    monitor: HeartbeatMonitor
    failure: str | None = None  # set once this process has failed inside `together`
    is_led: bool = False  # process 0 alone decides the work


_run: _Run | None = None  # like JAX, a process joins at most one run in its life


def join(
    coordinator: str, num_processes: int, process_id: int, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Starts `jax.distributed`. Call it before JAX computes anything.

    Args:
        coordinator: The `host:port` at which process 0 listens.
        timeout: The seconds to wait for a process that has not joined or has stopped answering.
            After joining, the loss of any process ends the others with a message and status 1.
    """
    global _run
    address = _parse_address(coordinator)
    _check_numbers(num_processes, process_id, timeout)
    if num_processes == 1:
        return
    options = coordinator, num_processes, process_id
    if _run and options == (_run.coordinator, _run.num_processes, _run.process_id):
        return
    if jax.distributed.is_initialized() or jax_internals.has_started():
        raise ShardingError(
            "JAX has already started in this process, so it cannot join others. "
            "Join them before any other use of JAX."
        )
    monitor = HeartbeatMonitor(address, num_processes, process_id, timeout)
    _run = _Run(coordinator, num_processes, process_id, monitor)
    atexit.register(_leave, _run)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        start_proxy(address) if process_id else coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=int(2 * timeout) + 10,  # so that ours expire first
    )
    jax_internals.bind_cpu_collectives(monitor.local_address)


def count() -> int:
    """Returns the number of processes. Unlike `jax.process_count`, it does not start JAX."""
    return _run.num_processes if _run else 1


@contextmanager
def together(*work: object) -> Iterator[None]:
    """Checks that every process is about to do the same `work`: arrays, or values with a repr.

    An exception inside the block ends the whole run, at this process's next `together` or at its
    exit. Otherwise the other processes would wait for ever in a collective.
    """
    if not _run:
        yield
        return
    if _run.failure:
        _run.monitor.abort(_run.failure)
    try:
        if not (work and _run.is_led):
            text = repr([x.tobytes() if isinstance(x, np.ndarray) else x for x in work])
            _require_agreement(_run.monitor, hashlib.sha256(text.encode()).hexdigest()[:16])
        yield
    except BaseException as error:
        if isinstance(error, jax.errors.JaxRuntimeError):
            time.sleep(1)  # if a peer's death broke a collective, the monitor reports it now
        _run.failure = f"Process {_run.process_id} failed: {str(error)[:1000] or repr(error)}"
        raise


@contextmanager
def led() -> Iterator[None]:
    """Lets process 0 decide the work, and `broadcast` it. `together` then has none to compare."""
    with together():
        if _run:
            _run.is_led = True
        yield
        if _run:
            _run.is_led = False


def broadcast(data: bytes = b"") -> bytes:
    """Returns process 0's data in every process. The others may wait for it for any time."""
    return _run.monitor.broadcast(data) if _run else data


def before_abort(callback: Callable[[str], None]) -> None:
    """Has `callback` told why, just before this process ends because the run has failed."""
    if _run:
        _run.monitor.before_exit = callback


def shared_entropy() -> list[int]:
    """Returns a random seed that is the same in every process."""
    words = np.frombuffer(secrets.token_bytes(16), np.uint32)
    if jax.process_count() > 1:
        words = multihost_utils.broadcast_one_to_all(words)
    return words.tolist()


def _require_agreement(monitor: HeartbeatMonitor, value: str) -> None:
    """Waits for every process, and raises unless they all gave the same value."""
    values = monitor.all_gather(value)
    if len(set(values)) == 1:
        return
    if _EXIT in values:
        raise ShardingError(f"Process {values.index(_EXIT)} ended before the others. See its log.")
    other = next(number for number, x in enumerate(values) if x != values[0])
    raise ShardingError(
        f"Processes 0 and {other} were asked for different work. Give every process the same "
        "model, layout, options and prompts."
    )


def _leave(run: _Run) -> None:
    """Waits at exit for the other processes, or ends them if this one has failed."""
    if run.failure:  # the code that caught the exception has reported it
        run.monitor.abort(run.failure, report=False)
    try:
        _require_agreement(run.monitor, _EXIT)
    except ShardingError as error:
        run.monitor.abort(str(error))
    run.monitor.stop()


def _parse_address(coordinator: object) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(coordinator))
    if not match or not 0 < int(match[3]) < 2**16:
        raise ShardingError(
            f"The coordinator is {coordinator!r:.60}. Give the host and port of process 0, "
            "such as 127.0.0.1:29500."
        )
    return match[1] or match[2], int(match[3])


def _check_numbers(num_processes: object, process_id: object, timeout: object) -> None:
    if not isinstance(num_processes, int) or not 1 <= num_processes <= MAX_DEVICES:
        raise ShardingError(f"num_processes is {num_processes!r}. Give 1 to {MAX_DEVICES}.")
    if not isinstance(process_id, int) or not 0 <= process_id < num_processes:
        raise ShardingError(f"process_id is {process_id!r}. Give 0 to {num_processes - 1}.")
    if not isinstance(timeout, int | float) or not 1 <= timeout <= _MAX_TIMEOUT:
        raise ShardingError(f"The peer timeout is {timeout!r}. Give 1 to {_MAX_TIMEOUT} seconds.")
