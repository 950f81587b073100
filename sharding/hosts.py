"""Several processes as one machine. Each runs the same program, on the same inputs."""

import atexit
import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from sharding import jax_internals
from sharding.errors import ShardingError
from sharding.lifeline import Lifeline
from sharding.relay import start_relay
from sharding.topology import MAX_DEVICES

DEFAULT_TIMEOUT = 60
_DAY = 86400
_EXIT = "exit"


@dataclass
class _Run:
    options: tuple[str, int, int]
    lifeline: Lifeline
    failure: str | None = None


_run: _Run | None = None  # JAX, too, joins at most one in the life of a process


def join(
    coordinator: str, num_processes: int, process_id: int, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Starts `jax.distributed`. Call it before JAX computes anything.

    Args:
        coordinator: `host:port`, at which process 0 listens.
        timeout: The seconds to wait for a process that has not come, or has gone silent. After
            joining, the loss of any process ends the others with a message and status 1.
    """
    global _run
    address, options = _address(coordinator), (coordinator, num_processes, process_id)
    _check_numbers(num_processes, process_id, timeout)
    if num_processes == 1 or (_run and _run.options == options):
        return
    if jax.distributed.is_initialized() or jax_internals.has_started():
        raise ShardingError(
            "JAX has already started in this process, so it cannot join others. "
            "Join them before any other use of JAX."
        )
    _run = _Run(options, Lifeline(address, num_processes, process_id, timeout))
    atexit.register(_leave, _run)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        start_relay(address) if process_id else coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=int(2 * timeout) + 10,  # the lifeline speaks first
    )
    jax_internals.bind_cpu_collectives(_run.lifeline.local_address)


def count() -> int:
    """The processes that `join` joined. Unlike `jax.process_count`, it does not start JAX."""
    return _run.options[1] if _run else 1


@contextmanager
def together(*work: object) -> Iterator[None]:
    """Checks that every process is about to do the same `work`: arrays, or values with a repr.

    Others would wait for ever for one that fails inside, so that ends the run.
    """
    if not _run:
        yield
        return
    if _run.failure:
        _run.lifeline.end(_run.failure)
    try:
        text = repr([x.tobytes() if isinstance(x, np.ndarray) else x for x in work])
        _agree(_run.lifeline, hashlib.sha256(text.encode()).hexdigest()[:16])
        yield
    except BaseException as error:
        if isinstance(error, jax.errors.JaxRuntimeError):
            time.sleep(1)  # if a peer's death broke a collective, the lifeline says so now
        _run.failure = f"Process {_run.options[2]} failed: {str(error)[:1000] or repr(error)}"
        raise


def shared_entropy() -> list[int]:
    """A random seed that is the same in every process."""
    words = np.frombuffer(secrets.token_bytes(16), np.uint32)
    if jax.process_count() > 1:
        words = multihost_utils.broadcast_one_to_all(words)
    return words.tolist()


def _agree(lifeline: Lifeline, value: str) -> None:
    values = lifeline.compare(value)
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
    if run.failure:  # which whoever caught it has reported
        run.lifeline.end(run.failure, report=False)
    try:
        _agree(run.lifeline, _EXIT)
    except ShardingError as error:
        run.lifeline.end(str(error))
    run.lifeline.is_watching = False


def _address(coordinator: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(coordinator))
    if not match or not 0 < int(match[3]) < 2**16:
        raise ShardingError(
            f"The coordinator is {coordinator!r:.60}. Give the host and port of process 0, "
            "such as 127.0.0.1:29500."
        )
    return match[1] or match[2], int(match[3])


def _check_numbers(processes: object, own: object, timeout: object) -> None:
    if not isinstance(processes, int) or not 1 <= processes <= MAX_DEVICES:
        raise ShardingError(f"num_processes is {processes!r}. Give 1 to {MAX_DEVICES}.")
    if not isinstance(own, int) or not 0 <= own < processes:
        raise ShardingError(f"process_id is {own!r}. Give 0 to {processes - 1}.")
    if not isinstance(timeout, int | float) or not 1 <= timeout <= _DAY:
        raise ShardingError(f"The peer timeout is {timeout!r}. Give 1 to {_DAY} seconds.")
