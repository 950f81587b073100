"""The collectives that a rank runs with the others along some mesh axes, under shard_map."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding.layout import Layout


@dataclass(frozen=True)
class Group:
    """The ranks along some mesh axes. A group of one communicates nothing, and needs no mesh.

    Arrays are split and joined along their first dimension, unless `axis` says otherwise.
    """

    layout: Layout
    axes: tuple[str, ...]
    run: int | None = None  # if given, each run of this many consecutive ranks is a group

    @property
    def size(self) -> int:
        return self.run or self._along_axes

    @property
    def _along_axes(self) -> int:
        return self.layout.size(self.axes)

    @property
    def _names(self) -> dict[str, Any]:
        """The keywords that name this group to JAX's collectives."""
        runs = np.arange(self._along_axes).reshape(-1, self.size).tolist()
        return {"axis_name": self.axes, "axis_index_groups": runs if len(runs) > 1 else None}

    @property
    def members(self) -> np.ndarray:
        """The devices of this group, and of each that runs beside it, as [groups, size]."""
        shape = self.layout.mesh_shape
        devices = np.arange(self.layout.stage_devices).reshape(*shape.values())
        own = [list(shape).index(axis) for axis in self.axes]
        return np.moveaxis(devices, own, range(-len(own), 0)).reshape(-1, self.size)

    @property
    def neighbours(self) -> int:
        """How many members in a row share a server or, if one server has all, a card."""
        for span in reversed(self.layout.topology.spans):
            units = self.members // span
            run = int((units[0] == units[0, 0]).sum())
            if run < self.size and self.size % run == 0:
                runs = units.reshape(-1, run)
                if (runs == runs[:, :1]).all():
                    return run
        return 1

    def index(self) -> Array | int:
        """Returns this rank's place in the group."""
        return lax.axis_index(self.axes) % self.size if self.size > 1 else 0

    def local_shard(self, x: Array, axis: int = 0) -> Array:
        """Returns this rank's part of an array that all hold, padded with zeros to divide it."""
        if self.size == 1:
            return x
        length = -(-x.shape[axis] // self.size)
        padded = _pad(x, length * self.size, axis)
        return lax.dynamic_slice_in_dim(padded, self.index() * length, length, axis)

    def all_gather(self, x: Array, axis: int = 0) -> Array:
        return lax.all_gather(x, axis=axis, tiled=True, **self._names) if self.size > 1 else x

    def reduce_scatter(self, x: Array, axis: int = 0) -> Array:
        if self.size == 1:
            return x
        return lax.psum_scatter(x, scatter_dimension=axis, tiled=True, **self._names)

    def all_to_all(self, x: Array) -> Array:
        if self.size == 1:
            return x
        return lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **self._names)

    def all_reduce(self, x: Array) -> Array:
        """Sums over the ranks, in one collective or hierarchically, as the layout says."""
        if self.size == 1:
            return x
        if self.layout.all_reduce == "flat" or self.neighbours == 1 or self.run:
            return lax.psum(x, **self._names)
        # Each neighbour takes one piece over the slow links, where all would take the whole.
        ranks = np.arange(self.size).reshape(-1, self.neighbours)
        inside = ranks.tolist()
        across = ranks.T.tolist()
        flat = _pad(x.reshape(-1), -(-x.size // self.neighbours) * self.neighbours)
        piece = lax.psum_scatter(flat, self.axes, axis_index_groups=inside, tiled=True)
        piece = lax.psum(piece, self.axes, axis_index_groups=across)
        flat = lax.all_gather(piece, self.axes, axis_index_groups=inside, tiled=True)
        return flat[: x.size].reshape(x.shape)


def _pad(x: Array, length: int, axis: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis])
    return jnp.pad(x, widths) if length > x.shape[axis] else x
