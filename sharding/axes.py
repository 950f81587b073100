"""The table from logical axes to mesh axes."""

from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

# Experts reuse the devices of dp and tp, so each of those degrees is two mesh axes: the part
# that ep takes, and the rest. The rest of dp holds copies of the experts, and the rest of tp
# splits each expert's width.
MESH_AXES = ("dp_rest", "dp_ep", "tp_ep", "tp_rest")
DP, TP, EP = ("dp_rest", "dp_ep"), ("tp_ep", "tp_rest"), ("dp_ep", "tp_ep")

RULES: dict[str | None, tuple[str, ...]] = {
    "tokens": DP,
    "slots": DP,
    "pages": DP,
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
