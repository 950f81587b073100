"""Heartbeats between processes, so that losing one ends the others with a message and status 1.

`jax.distributed` has heartbeats of its own, but it reacts to a loss by aborting the survivors with
SIGABRT and a native stack dump, which Python cannot catch. It does the same when a process never
joins, without saying which one. Its recoverable mode still aborts when process 0 dies.
tests/layouts/test_hosts.py shows these aborts, and fails if JAX stops making them.

Every process keeps one TCP connection to process 0. The connections are made on the coordinator's
port before JAX takes that port over, so the user opens only one.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from sharding.errors import ShardingError

Address = tuple[str, int]

_MAX_MESSAGE_BYTES = 2**16
_MAX_DATA_BYTES = 2**18  # in one message, so that heartbeats pass between the pieces of more
_HANDSHAKE_SECONDS = 2.0


class _Message(NamedTuple):
    """One line of JSON on a connection.

    The kinds that are sent are `hello`, `ready`, `heartbeat`, `value`, `data` and `abort`. The line
    of `data` gives a length, and so many bytes follow it. A read that fails gives `timeout` or
    `closed`.
    """

    kind: str
    value: Any = None


class _Peer:
    """The connection to one other process."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.connection = connection
        self.values: SimpleQueue[Any] = SimpleQueue()  # received for `all_gather` and `broadcast`
        self._lines = connection.makefile("rb")
        self._send_lock = threading.Lock()

    def send(self, kind: str, value: Any = None, data: bytes = b"") -> None:
        """Sends a message. If the connection is broken, the thread that reads it reports that."""
        with self._send_lock:
            try:
                self.connection.sendall(json.dumps([kind, value]).encode() + b"\n" + data)
            except TimeoutError:  # part of it may have gone, so nothing more can be understood
                with suppress(OSError):
                    self.connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def receive(self) -> _Message:
        """Waits for the next message, until the connection's timeout."""
        try:
            kind, value = json.loads(self._lines.readline(_MAX_MESSAGE_BYTES))
            if kind == "data":
                return self._receive_data(value)
        except TimeoutError:
            return _Message("timeout")
        except (OSError, ValueError, TypeError):
            return _Message("closed")
        return _Message(kind, value)

    def _receive_data(self, length: int) -> _Message:
        data = self._lines.read(length) if 0 <= length <= _MAX_DATA_BYTES else b""
        return _Message("value", data) if len(data) == length else _Message("closed")


class HeartbeatMonitor:
    """Connects this process to the others, and aborts the run if one dies or stops answering.

    The constructor returns once every process has joined, or raises after `timeout` seconds.

    Attributes:
        before_exit: Is given the reason for an abort, on any thread, and must soon return.
    """

    def __init__(
        self, address: Address, num_processes: int, process_id: int, timeout: float
    ) -> None:
        self._process_id = process_id
        self._timeout = timeout
        if process_id == 0:
            self._peers = _accept_peers(address, num_processes, timeout)
        else:
            self._peers = {0: _connect_to_coordinator(address, num_processes, process_id, timeout)}
        self.before_exit: Callable[[str], None] = lambda reason: None
        self._is_monitoring = True
        self._abort_lock = threading.Lock()
        for peer_id in self._peers:
            threading.Thread(target=self._monitor, args=(peer_id,), daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    @property
    def local_address(self) -> str:
        """The IP address at which the other processes reach this one."""
        peer = next(iter(self._peers.values()))
        return peer.connection.getsockname()[0]

    def all_gather(self, value: str) -> list[str]:
        """Waits until every process has given a value, and returns them in order of process id."""
        if self._process_id != 0:
            self._peers[0].send("value", value)
            return self._peers[0].values.get()
        values = [value, *(peer.values.get() for _, peer in sorted(self._peers.items()))]
        for peer in self._peers.values():
            peer.send("value", values)
        return values

    def broadcast(self, data: bytes) -> bytes:
        """Returns process 0's data in every process. Only the others wait."""
        if self._process_id != 0:
            pieces = [self._peers[0].values.get()]
            while len(pieces[-1]) == _MAX_DATA_BYTES:
                pieces.append(self._peers[0].values.get())
            return b"".join(pieces)
        for start in range(0, len(data) + 1, _MAX_DATA_BYTES):  # the last piece is never full
            piece = data[start : start + _MAX_DATA_BYTES]
            for peer in self._peers.values():
                peer.send("data", len(piece), piece)
        return data

    def stop(self) -> None:
        """Stops treating a closed connection as a failure, once all have agreed to exit."""
        self._is_monitoring = False

    def abort(self, reason: str, *, report: bool = True) -> NoReturn:
        """Ends every process with status 1. The others print `reason`; this one does if `report`.

        It exits directly, because the main thread may be blocked in a collective, where no
        exception can reach it.
        """
        with self._abort_lock:
            if report:
                print(f"error: {reason}", file=sys.stderr)
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            for peer in self._peers.values():
                peer.send("abort", reason)
            self.before_exit(reason)
            os._exit(1)

    def _monitor(self, peer_id: int) -> None:
        """Reads one peer's messages until it fails or aborts, and then aborts the run."""
        peer = self._peers[peer_id]
        while (message := peer.receive()).kind in ("value", "heartbeat"):
            if message.kind == "value":
                peer.values.put(message.value)
        if not self._is_monitoring:
            return
        is_silent = message.kind == "timeout"
        failure = f"has not answered for {self._timeout:g} s" if is_silent else "has died"
        self.abort(
            message.value or f"Process {peer_id} {failure}. See its log, then start all again."
        )

    def _send_heartbeats(self) -> None:
        while True:
            for peer in self._peers.values():
                peer.send("heartbeat")
            time.sleep(min(1.0, self._timeout / 4))


def _accept_peers(address: Address, num_processes: int, timeout: float) -> dict[int, _Peer]:
    """Waits in process 0 for all the others, and returns their connections by process id."""
    deadline = time.monotonic() + timeout
    peers: dict[int, _Peer] = {}
    with _listen(address) as listener:
        while missing := [n for n in range(1, num_processes) if n not in peers]:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                _refuse(
                    f"Process {', '.join(map(str, missing))} of {num_processes} did not join "
                    f"within {timeout:g} s. Start every process with the same coordinator, or "
                    "allow them longer.",
                    peers.values(),
                )
            peer = _Peer(connection, _HANDSHAKE_SECONDS)
            hello = peer.receive()
            if hello.kind != "hello":  # it was a port scan or a health check
                continue
            if hello.value not in ([n, num_processes] for n in missing):
                _refuse(
                    f"A process joined with the id and count {hello.value}. Give all "
                    f"{num_processes} the same count, and each an id of its own.",
                    [*peers.values(), peer],
                )
            connection.settimeout(timeout)
            peer_id, _ = hello.value
            peers[peer_id] = peer
    for peer in peers.values():
        peer.send("ready")
    return peers


def _refuse(reason: str, waiting: Iterable[_Peer]) -> NoReturn:
    """Raises an error in process 0, and in every process that is waiting for it."""
    for peer in waiting:
        peer.send("abort", reason)
    raise ShardingError(reason)


def _listen(address: Address) -> socket.socket:
    host, port = address
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        raise ShardingError(
            f"Process 0 cannot listen on {host}:{port}: {error.strerror}. "
            "Give the coordinator an address of this host, and a free port."
        ) from None


def _connect_to_coordinator(
    address: Address, num_processes: int, process_id: int, timeout: float
) -> _Peer:
    """Connects to process 0, retrying until it listens, and waits until all have joined."""
    host, port = address
    deadline = time.monotonic() + timeout
    no_answer = (
        f"Process 0 did not answer at {host}:{port} within {timeout:g} s. Start it "
        "with the same coordinator, or allow it longer."
    )
    while (remaining := deadline - time.monotonic()) > 0:
        try:
            peer = _Peer(socket.create_connection(address, remaining), timeout + _HANDSHAKE_SECONDS)
        except OSError:
            time.sleep(0.1)
            continue
        peer.send("hello", [process_id, num_processes])
        reply = peer.receive()
        if reply.kind != "ready":
            raise ShardingError(reply.value or no_answer)
        peer.connection.settimeout(timeout)
        return peer
    raise ShardingError(no_answer)
