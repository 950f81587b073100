"""Passes a connection on to the coordinator, but never the news that it has closed.

JAX aborts the moment that its coordinator dies, before the lifeline can say what happened.
"""

import socket
import threading
import time
from contextlib import suppress


def start_relay(target: tuple[str, int]) -> str:
    """Returns the loopback `host:port` that leads to `target`."""
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_serve, args=(listener, target), daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _serve(listener: socket.socket, target: tuple[str, int]) -> None:
    kept_open = []
    while True:
        near, far = listener.accept()[0], _connect(target)
        kept_open.append(near)
        for ends in ((near, far), (far, near)):
            threading.Thread(target=_copy, args=ends, daemon=True).start()


def _connect(target: tuple[str, int]) -> socket.socket:
    """Process 0 takes a moment to hand its port to JAX. If it dies, the lifeline ends the wait."""
    while True:
        with suppress(OSError):
            return socket.create_connection(target)
        time.sleep(0.05)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
