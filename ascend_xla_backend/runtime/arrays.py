"""Arrays that stay in the runtime's memory between calls, and how the ranks divide an array."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import Shaped
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.storage import from_stored, is_recoded, stored_type, to_stored
from ascend_xla_backend.runtime.host import HostMemory, as_bytes, from_every_process
from ascend_xla_backend.runtime.protocol import Memory, Runtime
from ascend_xla_backend.runtime.selection import find_runtime


@dataclass(frozen=True)
class Placement:
    """How an array is divided among the ranks, which are a mesh's devices in row-major order."""

    mesh: Mesh | AbstractMesh | None = None  # None stands for one rank
    axes: tuple[tuple[str, ...], ...] = ()  # the mesh axes that split each leading dimension

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh | None, spec: PartitionSpec | None = None) -> "Placement":
        """Returns the placement that a spec describes. With no spec, each rank has the whole."""
        if mesh is None or mesh.size == 1:
            return cls()
        entries = [x if isinstance(x, tuple) else (x,) for x in spec or ()]
        axes = [tuple(name for name in x if name and mesh.shape[name] > 1) for x in entries]
        while axes and not axes[-1]:
            axes.pop()
        return cls(mesh, tuple(axes))

    @property
    def ranks(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def sharding(self) -> NamedSharding:
        """The same in JAX's terms, for a placement on a mesh."""
        assert self.mesh
        return NamedSharding(self.mesh, PartitionSpec(*(x or None for x in self.axes)))

    @cached_property
    def explicit_sharding(self) -> NamedSharding | None:
        """The sharding that is part of an array's type, as it is only on a mesh's explicit axes."""
        return self.sharding if self.mesh and AxisType.Explicit in self.mesh.axis_types else None

    @property
    def local_ranks(self) -> list[int]:
        """The ranks that this process runs."""
        if not isinstance(self.mesh, Mesh):
            return list(range(self.ranks))
        process = jax.process_index()
        return [n for n, x in enumerate(self.mesh.devices.flat) if x.process_index == process]

    def part(self, shape: tuple[int, ...], rank: int) -> tuple[slice, ...]:
        """Returns the index of a rank's part of an array."""
        return _part(self, shape, rank)

    def part_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        leading = [index.stop for index in self.part(shape, 0)]
        return (*leading, *shape[len(leading) :])


@lru_cache(maxsize=4096)
def _part(placement: Placement, shape: tuple[int, ...], rank: int) -> tuple[slice, ...]:
    sizes = dict(placement.mesh.shape) if placement.mesh else {}
    place = dict(zip(sizes, np.unravel_index(rank, tuple(sizes.values())), strict=True))
    index = []
    for length, names in zip(shape, placement.axes, strict=False):
        number = 0
        for name in names:
            number = number * sizes[name] + int(place[name])
        step = length // prod(sizes[name] for name in names)
        index.append(slice(number * step, (number + 1) * step))
    return tuple(index)


class DeviceArray:
    """An array in the memory of the ranks that run Executables. `np.asarray` reads it back."""

    def __init__(self, like: Shaped, placement: Placement, memory: Memory) -> None:
        self.shape = tuple(like.shape)
        self.dtype = like.dtype
        self.placement = placement
        self._memory: Memory | None = memory

    @classmethod
    def put(cls, x: "ArrayLike | DeviceArray", placement: Placement) -> "DeviceArray":
        """Returns an array divided among the ranks. What already lies that way is not copied."""
        if isinstance(x, DeviceArray):
            return x if x.placement == placement else cls.put(x.to_jax(), placement)
        if isinstance(x, jax.Array) and placement.mesh and placement_of(x) == placement:
            assert isinstance(placement.mesh, Mesh)
            ranks = {device: rank for rank, device in enumerate(placement.mesh.devices.flat)}
            parts = {ranks[shard.device]: _bytes(shard.data) for shard in x.addressable_shards}
            return cls(x, placement, HostMemory(parts, is_borrowed=True))
        if not isinstance(x, jax.Array):
            x = np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x)))
        whole = x if is_recoded(x) else np.asarray(x)
        indices = {rank: placement.part(x.shape, rank) for rank in placement.local_ranks}
        parts = {rank: _bytes(whole[index]) for rank, index in indices.items()}
        return cls(x, placement, HostMemory(parts, is_borrowed=True))

    @classmethod
    def zeros(cls, like: jax.ShapeDtypeStruct, device: str | None = None) -> "DeviceArray":
        """Returns zeros of a type, divided as its sharding says. `device` is as for `on_device`."""
        placement = placement_of(like)
        dtype, shape = stored_type(like)
        size = prod(placement.part_shape(shape)) * NUMPY[dtype].itemsize
        return cls(like, placement, find_runtime(device).zeros(size, placement.local_ranks))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            raise AscendError("This array was donated to an earlier call.", fix="Use its result.")
        return self._memory

    def held_by(self, runtime: Runtime) -> "DeviceArray":
        """Returns the array in a runtime's memory: this one, if it is there already."""
        memory = runtime.hold(self.memory, self.placement.local_ranks)
        return self if memory is self.memory else DeviceArray(self, self.placement, memory)

    def donate(self) -> None:
        """Gives up the array to a call that has its `memory`."""
        self._memory = None

    def to_jax(self) -> jax.Array:
        """Returns a copy. If other processes hold parts of the array, all must call this."""
        if is_recoded(self):
            return from_stored(jax.numpy.asarray(self._whole()), self)
        whole = np.asarray(self)
        if not isinstance(self.placement.mesh, Mesh):
            return jax.device_put(whole)
        sharding = self.placement.sharding
        return jax.make_array_from_callback(self.shape, sharding, lambda index: whole[index])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        whole = np.asarray(self.to_jax()) if is_recoded(self) else self._whole().view(self.dtype)
        return np.asarray(whole, dtype)

    def _whole(self) -> np.ndarray:
        """Joins the parts, in the type and shape in which the array is stored."""
        dtype, shape = stored_type(self)
        placement = self.placement
        local = placement.local_ranks
        is_spread = bool(placement.axes) and len(local) < placement.ranks
        ranks = range(placement.ranks) if is_spread else local
        firsts = {str(placement.part(shape, rank)): rank for rank in reversed(ranks)}.values()
        parts = self.memory.read(local if is_spread else firsts)
        if is_spread:
            parts = from_every_process(parts)
        whole = np.empty(shape, NUMPY[dtype])
        part_shape = placement.part_shape(shape)
        for rank in firsts:
            whole[placement.part(shape, rank)] = parts[rank].view(whole.dtype).reshape(part_shape)
        return whole

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)}>"


def placement_of(x: object) -> Placement:
    """Returns how an array is divided now. One that is on no mesh is whole on one rank."""
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return Placement.of(sharding.mesh, sharding.spec)
    return x.placement if isinstance(x, DeviceArray) else Placement()


def _bytes(x: jax.Array | np.ndarray) -> np.ndarray:
    return as_bytes(to_stored(jax.numpy.asarray(x)) if is_recoded(x) else x)
