"""Carries arrays from one pipeline stage's devices to another's, and to every host.

Every process makes the same calls, even about a stage of which it has no device. It then holds an
array that has a shape and a sharding, but no data.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sharding.devices import compiler_options

_EACH_DEVICE = PartitionSpec(("stage", "rank"))


def held_elsewhere(like: Array | jax.ShapeDtypeStruct, sharding: NamedSharding) -> Array:
    """Returns an array on devices that all belong to other processes."""
    return jax.make_array_from_single_device_arrays(like.shape, sharding, [], dtype=like.dtype)


def move(x: Array, source: NamedSharding, target: NamedSharding) -> Array:
    """Copies each device's part of x to the device that has the same rank in another stage.

    Inside a process this does not wait for x. Between processes it returns when x has arrived, so
    that no later collective can overtake it on the same connection.
    """
    if isinstance(x, jax.ShapeDtypeStruct):
        return cast(Array, x.update(sharding=target))
    if source.is_fully_addressable and target.is_fully_addressable:
        return cast(Array, jax.device_put(x, target))
    if not (source.addressable_devices or target.addressable_devices):
        return held_elsewhere(x, target)

    meshes = cast(Mesh, source.mesh), cast(Mesh, target.mesh)
    both = Mesh(np.stack([mesh.devices.ravel() for mesh in meshes]), ("stage", "rank"))
    rows, *rest = source.shard_shape(x.shape)
    parts = [shard.data for shard in x.addressable_shards]
    parts += [jnp.zeros((rows, *rest), x.dtype, device=own) for own in target.addressable_devices]
    sent = jax.make_array_from_single_device_arrays(
        (both.size * rows, *rest), NamedSharding(both, _EACH_DEVICE), parts
    )
    shards = _send_on(both)(sent).block_until_ready().addressable_shards
    received = [shard.data for shard in shards if shard.device in target.addressable_devices]
    return jax.make_array_from_single_device_arrays(x.shape, target, received, dtype=x.dtype)


def connect(stages: Sequence[NamedSharding]) -> None:
    """Opens the connection from each stage to the next, given an unsplit sharding on each.

    The processes must call this at about the same time. Gloo allows only 30 s for a first
    connection, and in a step one stage may wait longer than that for another.
    """
    for source, target in pairwise(stages):
        parts = [jnp.zeros(1, device=own) for own in source.addressable_devices]
        nothing = jax.make_array_from_single_device_arrays((1,), source, parts, dtype=jnp.float32)
        move(nothing, source, target)


def to_every_host(x: Array, sharding: NamedSharding) -> np.ndarray:
    """Returns one stage's array, whole, in every process."""
    own = {shard.device: shard.data for shard in x.addressable_shards}
    indices = sharding.devices_indices_map(x.shape)
    senders = {repr(index): device for device, index in indices.items()}  # one for each part
    blank = np.zeros(sharding.shard_shape(x.shape), x.dtype)
    whole = np.empty(x.shape, x.dtype)
    for device in senders.values():
        part = np.asarray(own.get(device, blank))
        whole[indices[device]] = multihost_utils.broadcast_one_to_all(part, device in own)
    return whole


@cache
def _send_on(both: Mesh) -> Callable[[Array], Array]:
    """Returns the collective in which each rank of a first stage sends to its peer in a second."""
    send = partial(lax.ppermute, axis_name="stage", perm=[(0, 1)])
    on_each = jax.shard_map(send, mesh=both, in_specs=_EACH_DEVICE, out_specs=_EACH_DEVICE)
    return jax.jit(on_each, compiler_options=compiler_options(both))
