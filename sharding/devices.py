"""Finds a layout's devices, making them on a CPU, and moves arrays between them and the host."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from sharding import hosts
from sharding.errors import ShardingError
from sharding.layout import Layout

MAX_HOST_DEVICES = 128  # each is a thread, and all must meet in every collective
# XLA's CPU runtime aborts if a rank waits 40 s for another, and an emulated one may take longer.
_COLLECTIVE_TIMEOUTS = {
    "xla_cpu_collective_call_warn_stuck_seconds": 3600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
    "xla_cpu_collective_timeout_seconds": 86400,
}


def make_mesh(layout: Layout) -> Mesh:
    """Returns the layout's mesh, with the same number of devices from each process, in order.

    If there are several pipeline stages, they lie along an axis that comes before the others.
    """
    each = -(-layout.devices // hosts.count())
    if 1 < each <= MAX_HOST_DEVICES:
        _ask_for_host_devices(each)
    processes = jax.process_count()
    each, left_over = divmod(layout.devices, processes)
    if left_over:
        raise ShardingError(
            f"The {layout.devices} devices of the layout {layout} do not divide among "
            f"{processes} processes. Change the layout, or the number of processes."
        )
    owned = [[x for x in jax.devices() if x.process_index == n][:each] for n in range(processes)]
    if (found := min(map(len, owned))) < each:
        raise ShardingError(
            f"The layout {layout} needs {each} devices in a process, and JAX has {found}. "
            + _how_to_get(each)
        )
    return _mesh(owned, layout)


def stage_mesh(mesh: Mesh, stage: int) -> Mesh:
    """Returns one pipeline stage's part of a mesh that has several."""
    return Mesh(mesh.devices[stage], mesh.axis_names[1:], mesh.axis_types[1:])


def single_device_mesh() -> Mesh:
    return _mesh(jax.local_devices()[:1], Layout())


def abstract_mesh(layout: Layout) -> AbstractMesh:
    """Returns a stage's mesh with no devices, which is enough to trace a program."""
    shape = layout.mesh_shape
    return AbstractMesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape))


def compiler_options(mesh: Mesh | AbstractMesh | None) -> dict[str, int] | None:
    """Returns the XLA options for a program that runs on this mesh."""
    is_shared_cpu = isinstance(mesh, Mesh) and mesh.size > 1 and jax.default_backend() == "cpu"
    return _COLLECTIVE_TIMEOUTS if is_shared_cpu else None


def to_host(x: jax.Array) -> np.ndarray:
    """Returns the whole array. If other processes hold parts of it, all must call this."""
    if x.is_fully_addressable or x.is_fully_replicated:
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)


def _mesh(devices: Sequence[jax.Device] | Sequence[Sequence[jax.Device]], layout: Layout) -> Mesh:
    shape = {"pp": layout.pp, **layout.mesh_shape} if layout.pp > 1 else layout.mesh_shape
    grid = np.reshape(devices, tuple(shape.values()))
    return Mesh(grid, tuple(shape), (AxisType.Auto,) * len(shape))


def _ask_for_host_devices(count: int) -> None:
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if count > max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 1):
        with suppress(RuntimeError):  # JAX has started, and its devices are fixed
            jax.config.update("jax_num_cpu_devices", count)


def _how_to_get(count: int) -> str:
    if count > MAX_HOST_DEVICES:
        return f"A CPU stands in for at most {MAX_HOST_DEVICES}. Use several processes."
    if jax.default_backend() != "cpu":
        return "Use a smaller layout, or set JAX_PLATFORMS=cpu to try this one on the CPU."
    return (
        "It can make more on the CPU only before its first computation. Start Python with "
        f"JAX_NUM_CPU_DEVICES={count} in the environment, or load this layout first."
    )
