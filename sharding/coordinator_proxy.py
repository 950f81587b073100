"""A TCP proxy to JAX's coordinator that stays open when the coordinator's end closes.

JAX aborts a process as soon as its connection to the coordinator closes. Behind this proxy it sees
only silence, which leaves the heartbeat monitor time to report that process 0 has died.
"""

import socket
import threading
import time
from contextlib import suppress

from sharding.heartbeat import Address


def start_proxy(coordinator: Address) -> str:
    """Starts the proxy in a thread, and returns the loopback `host:port` at which it listens."""
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_serve, args=(listener, coordinator), daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _serve(listener: socket.socket, coordinator: Address) -> None:
    clients = []  # a socket closes when its last reference goes
    while True:
        client, _ = listener.accept()
        clients.append(client)
        upstream = _connect(coordinator)
        for ends in ((client, upstream), (upstream, client)):
            threading.Thread(target=_forward, args=ends, daemon=True).start()


def _connect(coordinator: Address) -> socket.socket:
    """Connects to the coordinator, retrying while process 0 hands its port over to JAX.

    There is no deadline, because the heartbeat monitor ends this process if process 0 dies.
    """
    while True:
        with suppress(OSError):
            return socket.create_connection(coordinator)
        time.sleep(0.05)


def _forward(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
