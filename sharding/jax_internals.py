"""This module holds every use that this package makes of JAX's private interfaces."""

from jax._src import compilation_cache, distributed, xla_bridge
from jax._src.lib import _jax


def has_started() -> bool:
    """Returns whether JAX has made its devices, after which it cannot join other processes."""
    return xla_bridge.backends_are_initialized()


def is_whole_cache_entry(data: bytes) -> bool:
    """Returns whether an entry of JAX's persistent compilation cache decompresses."""
    try:
        compilation_cache.decompress_executable(data)
    except Exception:  # each library that JAX may have chosen has an error of its own
        return False
    return True


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo, which runs collectives between CPU processes, listen at `address`.

    By default it listens at whatever the host's name resolves to, which others may not reach.
    """

    def make_client() -> object:
        client = distributed.global_state.client
        assert client is not None
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=client, hostname=address)
        return xla_bridge.make_cpu_client(collectives=gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
