"""What a shard_map and its collectives come to on one rank.

An Executable's collectives cut and join flat arrays. Any other axis is moved to the front first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, Mesh

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import JaxprLike
from ascend_xla_backend.jaxprs import equations
from ascend_xla_backend.program.steps import CollectiveKind, Reduction
from ascend_xla_backend.runtime.arrays import Placement

AnyMesh = Mesh | AbstractMesh
AxisNames = str | Sequence[str]
Groups = tuple[tuple[int, ...], ...]
Shape = tuple[int, ...]

_REDUCTIONS: dict[str, Reduction] = {
    "psum": "sum",
    "psum_invariant": "sum",
    "pmax": "max",
    "pmin": "min",
}
_GATHERS = ("all_gather", "all_gather_invariant")
PRIMITIVES = frozenset(
    [*_REDUCTIONS, *_GATHERS, "reduce_scatter", "all_to_all", "ppermute", "axis_index"]
)


@dataclass(frozen=True)
class Recipe:
    """A collective on flat arrays, with the axes that it cuts and joins in the user's array."""

    kind: CollectiveKind
    groups: Groups
    result_shape: Shape
    cut_axis: int | None = None
    joined_axis: int | None = None
    reduction: Reduction = "sum"

    def before(self, x: Array) -> Array:
        """Returns the array to send, with a first axis for the members if each gets a part."""
        if self.cut_axis is None:
            return x[None]
        axis = self.cut_axis
        members = len(self.groups[0])
        parts = x.reshape(*x.shape[:axis], members, x.shape[axis] // members, *x.shape[axis + 1 :])
        return jnp.moveaxis(parts, axis, 0)

    def received_shape(self, sent: Shape) -> Shape:
        return (1 if self.joined_axis is None else len(self.groups[0]), *sent[1:])

    def after(self, x: Array) -> Array:
        return jnp.moveaxis(x, 0, self.joined_axis or 0).reshape(self.result_shape)


def mesh_of(closed: JaxprLike) -> AnyMesh | None:
    """Returns the one mesh of a function's shard_maps, if it has any."""
    maps = [x.params for x, _ in equations(closed) if x.primitive.name == "shard_map"]
    meshes: list[AnyMesh] = [params["mesh"] for params in maps]
    for params, mesh in zip(maps, meshes, strict=True):
        manual = params.get("newly_manual_axes") or params["manual_axes"]
        if mesh.shape != meshes[0].shape or set(manual) != set(mesh.axis_names):
            raise AscendError(
                "Each shard_map of a function must be over all the axes of the same mesh.",
                fix="Use one shard_map, with explicit collectives.",
            )
    return meshes[0] if meshes else None


def recipe(equation: JaxprEqn, mesh: AnyMesh, shape: Shape, result_shape: Shape) -> Recipe:
    """Returns how to run a collective's equation on an operand of `shape`."""
    name = equation.primitive.name
    params = equation.params
    names = params["axes"] if name in _REDUCTIONS else params["axis_name"]
    groups = _groups(mesh, names, params.get("axis_index_groups"))
    if name in _REDUCTIONS:
        return Recipe("all_reduce", groups, result_shape, reduction=_REDUCTIONS[name])
    if name in _GATHERS:
        return Recipe("all_gather", groups, result_shape, None, params["all_gather_dimension"])
    if name == "reduce_scatter":
        return Recipe("reduce_scatter", groups, result_shape, params["scatter_dimension"])
    if name == "all_to_all":
        axes = params["split_axis"], params["concat_axis"]
        return Recipe("all_to_all", groups, result_shape, *axes)
    if any(list(group) != sorted(group) for group in groups):
        # Versions of JAX number the ranks of such a permutation differently, or refuse it.
        raise AscendError(
            f"a `ppermute` over {names} does not name its axes in the mesh's order.",
            fix=f"Order them as in {mesh.axis_names}, and number the pairs to match.",
        )
    pairs = ((group[sender], group[to]) for group in groups for sender, to in params["perm"])
    return Recipe("permute", tuple(pairs), result_shape)


def gathering(mesh: AnyMesh, names: AxisNames, axis: int, shape: Shape) -> Recipe:
    """Returns how to join the parts of an axis that these mesh axes split."""
    groups = _groups(mesh, names, None)
    whole = (*shape[:axis], shape[axis] * len(groups[0]), *shape[axis + 1 :])
    return Recipe("all_gather", groups, whole, None, axis)


def axis_index(mesh: AnyMesh, names: AxisNames, rank: Array) -> Array:
    """Returns a rank's place along some mesh axes, of which the first is the most significant."""
    index = jnp.int32(0)
    for name in _as_tuple(names):
        stride = prod(mesh.axis_sizes[mesh.axis_names.index(name) + 1 :])
        size = mesh.shape[name]
        if size > 1:
            index = index * size + lax.rem(lax.div(rank, stride), size)
    return index


def own_part(placement: Placement, rank: Array, x: Array) -> Array:
    """Returns a rank's part of an array that it holds whole."""
    mesh = placement.mesh
    assert mesh
    for axis, names in enumerate(placement.axes):
        length = x.shape[axis] // prod(mesh.shape[name] for name in names)
        x = lax.dynamic_slice_in_dim(x, axis_index(mesh, names, rank) * length, length, axis)
    return x


def _as_tuple(names: AxisNames) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _groups(mesh: AnyMesh, names: AxisNames, subgroups: Sequence[Sequence[int]] | None) -> Groups:
    """Returns the ranks of each group along some mesh axes, in the order of their `axis_index`."""
    if not set(_as_tuple(names)) <= set(mesh.axis_names):
        raise AscendError(f"a collective over {names} names an axis that is not the mesh's.")
    axes = [mesh.axis_names.index(name) for name in _as_tuple(names)]
    ranks = np.arange(mesh.size).reshape(mesh.axis_sizes)
    members = prod(mesh.axis_sizes[axis] for axis in axes)
    groups = np.moveaxis(ranks, axes, range(-len(axes), 0)).reshape(-1, members)
    if subgroups is not None:
        groups = groups[:, np.array(subgroups)].reshape(-1, len(subgroups[0]))
    return tuple(map(tuple, groups.tolist()))
