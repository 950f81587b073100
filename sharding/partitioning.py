"""A layout applied to one model: where its arrays lie, and what its ranks must exchange."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from sharding.collectives import Group
from sharding.devices import single_device_mesh, stage_mesh
from sharding.errors import ShardingError
from sharding.layout import Extent, Layout
from sharding.mesh_axes import MeshAxes, dividing_axes

Axes = Sequence[str | None]  # a logical name for each dimension of an array
_ONE_RANK = Layout()


class PartialSum(NamedTuple):
    """One rank's term of a sum, and the mesh axes along which the other terms lie."""

    term: Array
    mesh_axes: MeshAxes


@dataclass(frozen=True)
class Partitioning:
    """The mesh axes that split each logical axis of a model. By default there is one device.

    A module is written for one rank, on that rank's slices, and asks this object for every
    collective. Under the auto partitioner it is traced on whole arrays instead, so every group
    has one rank here, and `constrain` tells XLA where the activations should lie.

    Attributes:
        extents: The model's, which decide how far the axes that may replicate are split.
    """

    layout: Layout = _ONE_RANK
    mesh: Mesh | AbstractMesh | None = None
    extents: tuple[Extent, ...] = field(default=(), repr=False)

    @property
    def is_auto(self) -> bool:
        return self.layout.partitioner == "auto"

    @property
    def ranks(self) -> Layout:
        """The layout that the traced code sees, and whose collectives it must write."""
        return _ONE_RANK if self.is_auto else self.layout

    @cached_property
    def stages(self) -> tuple["Partitioning", ...]:
        """That of each pipeline stage, on the stage's own devices."""
        if self.layout.pp == 1:
            return (self,)
        meshes = (
            stage_mesh(self.mesh, stage) if isinstance(self.mesh, Mesh) else self.mesh
            for stage in range(self.layout.pp)
        )
        return tuple(Partitioning(self.layout.of_one_stage, mesh, self.extents) for mesh in meshes)

    def mesh_axes(self, axis: str | None) -> MeshAxes:
        """Returns the mesh axes that split a logical axis."""
        if axis == "page_tokens":  # under manual, each rank's part of a page is a page of its own
            return self.layout.degree_axes("cp") if self.is_auto else ()
        if axis == "pages" and self.is_auto:
            return self.layout.degree_axes("dp")
        mesh_axes = self.layout.mesh_axes(axis)
        counts = [x.count for x in self.extents if x.axis == axis and x.may_replicate]
        if counts:
            mesh_axes = dividing_axes(self.layout.mesh_shape, mesh_axes, math.gcd(*counts))
        if axis == "kv_heads":  # a rank must hold the key-value heads that its queries read
            return tuple(takewhile(mesh_axes.__contains__, self.mesh_axes("heads")))
        return mesh_axes

    def spec(self, axes: Axes) -> PartitionSpec:
        """Returns the spec of an array. Its pages lie along the mesh axes that are left over."""
        split_by = {axis: self.mesh_axes(axis) for axis in axes}
        if "pages" in axes and not self.is_auto:
            taken = {name for axis in axes if axis != "pages" for name in split_by[axis]}
            split_by["pages"] = tuple(name for name in split_by["pages"] if name not in taken)
        used = [name for axis in axes for name in split_by[axis]]
        if shared := {name for name in used if used.count(name) > 1}:
            first, second, *_ = (self._cause(axis) for axis in axes if shared & {*split_by[axis]})
            raise self._refusal(f"{first} and {second} split one array by the same ranks")
        return PartitionSpec(*(split_by[axis] or None for axis in axes))

    def sharding(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        """Returns the sharding of an array, or refuses a rule that does not divide it."""
        spec = self.spec(axes)
        for axis, size, ways in zip(axes, shape, self.ways(axes), strict=True):
            if size % ways:
                raise self._refusal(
                    f"{self._cause(axis)} splits a dimension of {size:,} among {ways} ranks"
                )
        return NamedSharding(self.mesh or single_device_mesh(), spec)

    def ways(self, axes: Axes) -> list[int]:
        """Returns the number of pieces into which each dimension of an array is cut."""
        parts = ((part,) if isinstance(part, str) else part or () for part in self.spec(axes))
        return [self.layout.size(part) for part in parts]

    def group(self, axis: str | None) -> Group:
        """Returns the ranks that hold the different pieces of a logical axis."""
        return Group(self.ranks, () if self.is_auto else self.mesh_axes(axis))

    def partial_sum(self, term: Array, *summed: str | None) -> PartialSum:
        """Marks a product that was summed over only this rank's part of some logical axes."""
        split_by = {name for axis in summed for name in self.group(axis).axes}
        # Ranks that hold different tokens have already combined their terms, as experts' do.
        return PartialSum(term, tuple(x for x in self.ranks.degree_axes("tp") if x in split_by))

    def all_reduce(self, *sums: PartialSum, wire: DTypeLike) -> Array:
        """Completes partial sums and adds them. Those along the same axes share a collective."""
        terms: dict[MeshAxes, Array] = {}
        for term, mesh_axes in sums:
            terms[mesh_axes] = terms[mesh_axes] + term if mesh_axes in terms else term
        totals = [
            Group(self.ranks, mesh_axes).all_reduce(term.astype(wire)).astype(jnp.float32)
            if mesh_axes
            else term
            for mesh_axes, term in terms.items()
        ]
        return sum(totals[1:], totals[0])

    def constrain(self, x: Array, axis: str | None, *, split_tokens: bool | None = None) -> Array:
        """Tells the auto partitioner how an activation [tokens, axis] is split within a replica.

        `split_tokens` says whether sp splits the tokens. None leaves that to XLA.
        """
        if not self.is_auto or self.mesh is None:
            return x
        tp, sp = self.layout.degree_axes("tp"), self.layout.degree_axes("sp")
        columns = tuple(name for name in self.mesh_axes(axis) if name in tp)
        tokens = {None: PartitionSpec.UNCONSTRAINED, True: sp or None, False: None}[split_tokens]
        spec = PartitionSpec(tokens, columns or None)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def _cause(self, axis: str | None) -> str:
        """Returns the setting of the layout that splits a logical axis."""
        if axis and axis in self.layout.rules:
            return self.layout.rules.setting(axis)
        return f"cp={self.layout.cp}" if axis == "page_tokens" else f"dp={self.layout.dp}"

    def _refusal(self, reason: str) -> ShardingError:
        return ShardingError(
            f"The layout {self.layout} cannot be used: {reason}. Set a rule to none."
        )
