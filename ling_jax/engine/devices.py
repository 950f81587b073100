"""Where a model's steps run and its arrays live: on JAX's devices, or on the Ascend runtime."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

import ascend_xla_backend as ascend
from ling_jax.engine.drawing import Method
from ling_jax.engine.programs import weights_of
from ling_jax.models.causal_lm import CausalLM
from sharding import Layout, hosts
from sharding.devices import to_host
from sharding.spmd import Function


class JaxDevices:
    """XLA compiles each step."""

    methods: tuple[Method, ...] = ("greedy", "top_k", "whole")  # by which it draws tokens
    is_asynchronous = True  # a call returns before its results are ready

    def context(self) -> AbstractContextManager[None]:
        """Returns the context in which steps are compiled and called."""
        return nullcontext()

    def from_device(self, first: int) -> "JaxDevices":
        """Returns the same for a pipeline stage that begins at this process's device `first`."""
        return self  # its arrays name their devices

    def card_bytes(self, layout: Layout) -> int | None:
        """Returns the memory that is free on each Ascend card, if the steps run on cards."""
        return None

    def hold(self, model: CausalLM) -> list[Array]:
        """Returns the model's weights as steps take them."""
        return weights_of(model)

    def put(self, x: np.ndarray, sharding: NamedSharding) -> Array:
        """Returns a host array that many steps can take with no further copy."""
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def zeros(self, like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)

    def compile(self, step: Function, *arguments: object) -> None:
        """Compiles one of `programs.jit_on_each_rank`'s functions ahead of its first call."""
        cast(jax.stages.Wrapped, step).lower(*arguments).compile()

    def fetch(self, x: Array) -> np.ndarray:
        """Returns a step's result on the host."""
        return to_host(x)

    def as_jax(self, x: Array, sharding: NamedSharding) -> Array:
        """Returns a step's result as a JAX array, which can be sent to other stages."""
        return x


@dataclass(frozen=True)
class AscendRuntime(JaxDevices):
    """Each step is an Executable. Weights, caches and results stay on the runtime.

    Its `DeviceArray`s stand in for JAX's arrays, since the engine only passes them on.
    """

    device: str  # "emulator" or "npu"
    chip: ascend.Chip
    first: int = 0  # the card of the first rank

    # The host would have to read each condition of the loop that draws from the whole vocabulary.
    methods = ("greedy", "top_k")
    is_asynchronous = False

    def context(self) -> AbstractContextManager[None]:
        """On the emulator, an enclosing `ascend.emulate` may name another chip."""
        enclosing = None if self.device == "npu" else ascend.current_chip()
        return ascend.on_device(self._name, enclosing or self.chip)

    def from_device(self, first: int) -> JaxDevices:
        return replace(self, first=first)

    def card_bytes(self, layout: Layout) -> int | None:
        if self.device != "npu":
            return None
        free = ascend.card_memory(layout.devices // hosts.count())
        if hosts.count() == 1:
            return free
        # Every process must size its caches alike. JAX's integers have 32 bits.
        return int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20

    def hold(self, model: CausalLM) -> list[Array]:
        """Once the weights are on a card, the model keeps only their shapes, to free the host."""
        weights: list[Array] = ascend.device_put(weights_of(model), self._name)
        if self.device == "npu":
            nnx.update(model, jax.tree.map(_shape_of, nnx.state(model)))
        return weights

    def put(self, x: np.ndarray, sharding: NamedSharding) -> Array:
        return cast(Array, ascend.device_put(super().put(x, sharding), self._name))

    def zeros(self, like: jax.ShapeDtypeStruct) -> Array:
        return cast(Array, ascend.DeviceArray.zeros(like, self._name))

    def compile(self, step: Function, *arguments: object) -> None:
        cast(ascend.Jitted, step).load(*arguments)

    def fetch(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def as_jax(self, x: Array, sharding: NamedSharding) -> Array:
        """It passes through the host."""
        return super().put(np.asarray(x), sharding)

    @property
    def _name(self) -> str:
        return f"npu:{self.first}" if self.device == "npu" else self.device


def _shape_of(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
