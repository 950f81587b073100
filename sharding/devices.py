"""Finds a layout's devices, making them on a CPU, and moves arrays between them and the host."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from sharding import hosts
from sharding.axes import MESH_AXES
from sharding.errors import ShardingError
from sharding.layout import Layout

MAX_HOST_DEVICES = 128  # each is a thread, and all must meet in every collective
_AUTO = (AxisType.Auto,) * len(MESH_AXES)
# XLA's CPU runtime aborts if a rank waits 40 s for another, and an emulated one may take longer.
_PATIENCE = {
    "xla_cpu_collective_call_warn_stuck_seconds": 3600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
    "xla_cpu_collective_timeout_seconds": 86400,
}


def make_mesh(layout: Layout) -> Mesh:
    """Takes the same number of devices from each process, in order."""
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
    return Mesh(np.reshape(owned, list(layout.mesh_shape.values())), MESH_AXES, _AUTO)


def single_device_mesh() -> Mesh:
    return Mesh(np.reshape(jax.local_devices()[:1], (1,) * len(MESH_AXES)), MESH_AXES, _AUTO)


def abstract_mesh(layout: Layout) -> AbstractMesh:
    """Enough to trace a program, with no devices."""
    return AbstractMesh(tuple(layout.mesh_shape.values()), MESH_AXES, _AUTO)


def jit_on(mesh: Mesh | AbstractMesh, function: Callable[..., Any], **options: Any) -> Any:
    is_shared_cpu = isinstance(mesh, Mesh) and mesh.size > 1 and jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options=_PATIENCE if is_shared_cpu else None, **options)


def to_host(x: jax.Array) -> np.ndarray:
    """The whole array. If other processes hold parts of it, all must call this."""
    if x.is_fully_addressable or x.is_fully_replicated:
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)


def _ask_for_host_devices(count: int) -> None:
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if count > max(jax.config.values["jax_num_cpu_devices"], int(flag[1]) if flag else 1):
        with suppress(RuntimeError):  # JAX has started, and its devices are settled
            jax.config.update("jax_num_cpu_devices", count)


def _how_to_get(count: int) -> str:
    if count > MAX_HOST_DEVICES:
        return f"A CPU stands in for at most {MAX_HOST_DEVICES}. Use several processes."
    if jax.default_backend() != "cpu":
        return "Use a smaller layout, or set JAX_PLATFORMS=cpu to try this one on the CPU."
    return (
        "It can make more on the CPU only before its first computation. Load this layout first, "
        f"or start Python with JAX_NUM_CPU_DEVICES={count} in the environment."
    )
