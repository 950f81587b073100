"""The table from logical axes to mesh axes."""

from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

MESH_AXES = ("dp", "sp", "tp")

# Requests split over dp, a prompt's tokens over sp and heads over tp. Experts and latent pages
# reuse those devices. None replicates.
RULES: dict[str, tuple[str, ...] | None] = {
    "tokens": ("dp", "sp"),
    "slots": ("dp",),
    "pages": ("dp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "experts": ("dp", "sp", "tp"),
    "embed": None,
    "latent": None,
    "expert_mlp": None,
}


def single_device_mesh() -> Mesh:
    """A mesh of the default device. Its axes are Auto, so XLA propagates shardings."""
    return jax.make_mesh(
        (1,) * len(MESH_AXES),
        MESH_AXES,
        axis_types=(AxisType.Auto,) * len(MESH_AXES),
        devices=jax.local_devices()[:1],
    )


def named_sharding(mesh: Mesh, axes: Sequence[str | None]) -> NamedSharding:
    """The sharding of an array whose dimensions have these logical names."""
    return NamedSharding(mesh, PartitionSpec(*(RULES[axis] if axis else None for axis in axes)))


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    """Names an activation's dimensions."""
    constrained: jax.Array = jax.lax.with_sharding_constraint(x, named_sharding(mesh, axes))
    return constrained
