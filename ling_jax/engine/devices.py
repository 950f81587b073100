"""Where a model's steps run and its arrays live: on JAX's devices, or on the Ascend runtime."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.kernels.backend import Backend
from sharding.devices import to_host
from sharding.spmd import Function


class JaxDevices:
    """XLA compiles each step, and the host samples from whole logits."""

    shortlist_sizes: tuple[int, ...] = ()  # the counts of highest logits that a step can pick out

    def hold(self, weights: list[Array]) -> list[Array]:
        """Returns the weights as steps take them."""
        return weights

    def zeros(self, like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)

    def compile(self, step: Function, *arguments: object) -> None:
        """Compiles one of `programs.jit_on_each_rank`'s functions ahead of its first call."""
        cast(jax.stages.Wrapped, step).lower(*arguments).compile()

    def fetch(self, x: Array) -> np.ndarray:
        """Returns a step's result on the host."""
        return to_host(x)


class AscendRuntime(JaxDevices):
    """Each step is an Executable. Weights, caches and results stay on the runtime.

    Its `DeviceArray`s stand in for JAX's arrays, since the engine only passes them on.
    """

    shortlist_sizes = (1, 64)

    def hold(self, weights: list[Array]) -> list[Array]:
        return cast(list[Array], ascend.device_put(weights))

    def zeros(self, like: jax.ShapeDtypeStruct) -> Array:
        return cast(Array, ascend.DeviceArray.zeros(like))

    def compile(self, step: Function, *arguments: object) -> None:
        cast(ascend.Jitted, step).compile(*arguments)

    def fetch(self, x: Array) -> np.ndarray:
        return np.asarray(x)


def device_for(backend: Backend) -> JaxDevices:
    return AscendRuntime() if backend == "ascend" else JaxDevices()
