"""A connection from every process to process 0, which notices at once when one is gone.

jax.distributed notices too, but then aborts with a stack dump, and cannot say who never came.
The processes meet on the coordinator's port before JAX takes it over, and stay connected.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from sharding.errors import ShardingError

_MAX_LINE = 2**16
_HELLO_SECONDS = 2.0


class _Peer:
    """Messages are lines of JSON: a kind, and a value."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.connection, self._lines = connection, connection.makefile("rb")
        self._lock = threading.Lock()
        self.inbox: SimpleQueue[Any] = SimpleQueue()

    def send(self, kind: str, value: Any = None) -> None:
        with self._lock, suppress(OSError):  # whoever reads from it reports that it is gone
            self.connection.sendall(json.dumps([kind, value]).encode() + b"\n")

    def receive(self) -> tuple[str, Any]:
        try:
            kind, value = json.loads(self._lines.readline(_MAX_LINE))
        except TimeoutError:
            return "silent", None
        except (OSError, ValueError, TypeError):
            return "closed", None
        return kind, value


class Lifeline:
    def __init__(self, address: tuple[str, int], count: int, own: int, timeout: float) -> None:
        """Returns once all `count` processes have come. `own` is this one's id."""
        self._own, self._timeout = own, timeout
        self._peers = (
            _call(address, count, own, timeout) if own else _gather(address, count, timeout)
        )
        self.local_address: str = next(iter(self._peers.values())).connection.getsockname()[0]
        self.is_watching = True
        self._ending = threading.Lock()
        for number in self._peers:
            threading.Thread(target=self._watch, args=(number,), daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def compare(self, value: str) -> list[str]:
        """Every process's value, once each has given one."""
        if self._own:
            self._peers[0].send("value", value)
            return self._peers[0].inbox.get()
        values = [value, *(peer.inbox.get() for _, peer in sorted(self._peers.items()))]
        for peer in self._peers.values():
            peer.send("value", values)
        return values

    def end(self, reason: str, *, report: bool = True) -> NoReturn:
        """Ends every process. This one may be inside a collective, where nothing can be raised."""
        with self._ending:
            if report:
                print(f"error: {reason}", file=sys.stderr)
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            for peer in self._peers.values():
                peer.send("end", reason)
            os._exit(1)

    def _watch(self, number: int) -> None:
        peer = self._peers[number]
        kind, value = peer.receive()
        while kind in ("value", "beat"):
            if kind == "value":
                peer.inbox.put(value)
            kind, value = peer.receive()
        if self.is_watching:
            what = f"has not answered for {self._timeout:g} s" if kind == "silent" else "has died"
            self.end(value or f"Process {number} {what}. See its log, then start all again.")

    def _beat(self) -> None:
        while True:
            for peer in self._peers.values():
                peer.send("beat")
            time.sleep(min(1.0, self._timeout / 4))


def _gather(address: tuple[str, int], count: int, timeout: float) -> dict[int, _Peer]:
    deadline, peers = time.monotonic() + timeout, dict[int, _Peer]()

    def refuse(reason: str, waiting: Iterable[_Peer]) -> NoReturn:
        for peer in waiting:
            peer.send("end", reason)
        raise ShardingError(reason)

    with _listen(address) as listener:
        while len(peers) < count - 1:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                peer = _Peer(listener.accept()[0], _HELLO_SECONDS)
            except TimeoutError:
                missing = ", ".join(str(n) for n in range(1, count) if n not in peers)
                refuse(
                    f"Process {missing} of {count} did not join within {timeout:g} s. Start every "
                    "process with the same coordinator, or allow them longer.",
                    peers.values(),
                )
            kind, value = peer.receive()
            if kind != "hello":  # a port scan, or a health check
                continue
            if value not in ([n, count] for n in range(1, count) if n not in peers):
                refuse(
                    f"A process joined with the id and count {value}. Give all {count} the same "
                    "count, and each an id of its own.",
                    [*peers.values(), peer],
                )
            peer.connection.settimeout(timeout)
            peers[value[0]] = peer
    for peer in peers.values():
        peer.send("ready")
    return peers


def _listen(address: tuple[str, int]) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        raise ShardingError(
            f"Process 0 cannot listen on {address[0]}:{address[1]}: {error.strerror}. "
            "Give the coordinator an address of this host, and a free port."
        ) from None


def _call(address: tuple[str, int], count: int, own: int, timeout: float) -> dict[int, _Peer]:
    deadline = time.monotonic() + timeout
    absent = (
        f"Process 0 did not answer at {address[0]}:{address[1]} within {timeout:g} s. Start it "
        "with the same coordinator, or allow it longer."
    )
    while (left := deadline - time.monotonic()) > 0:
        try:
            peer = _Peer(socket.create_connection(address, left), timeout + _HELLO_SECONDS)
        except OSError:
            time.sleep(0.1)
            continue
        peer.send("hello", [own, count])
        kind, reason = peer.receive()
        if kind != "ready":
            raise ShardingError(reason or absent)
        peer.connection.settimeout(timeout)
        return {0: peer}
    raise ShardingError(absent)
