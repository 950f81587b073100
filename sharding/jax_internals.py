"""Everything private that this package needs from JAX."""

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def bind_cpu_collectives(address: str) -> None:
    """Left alone, gloo listens at whatever the host's name resolves to, reachable or not."""

    def make_client() -> object:
        client = distributed.global_state.client
        assert client is not None
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=client, hostname=address)
        return xla_bridge.make_cpu_client(collectives=gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
