"""The table from logical axes to mesh axes."""

from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

# Experts reuse the devices of dp, sp and tp, so each of those degrees is two mesh axes: the part
# that ep takes, and the rest. The rest of dp and sp holds copies of the experts, and the rest of
# tp splits each expert's width.
DP, SP, TP = ("dp_rest", "dp_ep"), ("sp_rest", "sp_ep"), ("tp_ep", "tp_rest")
MESH_AXES, EP = (*DP, *SP, *TP), ("dp_ep", "sp_ep", "tp_ep")

RULES: dict[str | None, tuple[str, ...]] = {
    "tokens": DP,
    "slots": DP,
    "pages": MESH_AXES,  # each rank has its own: a copy of its replica's, or its part under cp
    "heads": TP,
    "mlp": TP,
    "vocab": TP,
    "experts": EP,
    "expert_mlp": ("tp_rest",),
    "embed": (),
    "latent": (),
    None: (),
}


def partition_spec(axes: Sequence[str | None]) -> PartitionSpec:
    """Of an array whose dimensions have these logical names."""
    return PartitionSpec(*(RULES[axis] or None for axis in axes))


def named_sharding(mesh: Mesh | AbstractMesh, axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(axes))
