"""Opens the server's socket, and runs the server until a signal stops it."""

import signal
import socket

import uvicorn

from ling_jax.errors import LingError
from ling_jax.server.app import create_app
from ling_jax.server.service import Service

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or a request could be lost


def reserve(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a taken port is found before the model has loaded."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except (OSError, TypeError) as error:
        bound.close()
        raise LingError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from None
    return bound


def listen(bound: socket.socket) -> str:
    """Starts listening, and returns the API's base URL."""
    host, port = bound.getsockname()[:2]
    try:
        bound.listen()
    except OSError as error:
        raise LingError(f"Port {port} was taken meanwhile ({error}). Choose another.") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def make_server(service: Service, grace_seconds: int | None = None) -> uvicorn.Server:
    """Returns a server that gives active requests `grace_seconds` to finish at shutdown."""
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=grace_seconds,
    )
    return uvicorn.Server(config)


def stop_on_signals(server: uvicorn.Server) -> None:
    """Makes SIGINT and SIGTERM end the server cleanly.

    uvicorn raises the signal again once it has drained, and the default handler would then kill
    the process.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)


def run(server: uvicorn.Server, service: Service, listening: socket.socket) -> None:
    """Serves until a signal arrives and the active requests have finished.

    If a card is lost it answers them with the reason, and raises that, so that a supervisor can
    start the server again.
    """

    def stop() -> None:
        server.should_exit = True

    service.worker.on_failure = stop
    service.worker.start()
    try:
        server.run([listening])
    finally:
        service.worker.stop()
    if service.engine.failure:
        raise service.engine.failure
