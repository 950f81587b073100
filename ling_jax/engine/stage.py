"""One pipeline stage at work: its weights, its caches, and the programs compiled for them.

Without pipeline parallelism, the whole model is one stage.
"""

import time
from collections.abc import Hashable
from typing import Any, cast

import jax
import numpy as np
from jax import Array

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.engine.devices import JaxDevices
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.base import Stream
from ling_jax.modules.cache import Caches, CacheSize
from sharding import hosts, pipeline
from sharding.spmd import Function

Arguments = tuple[Any, ...]  # of a program, after the model and its caches


class Stage:
    """A stage that has devices in this process.

    Attributes:
        sharding: How its programs' arguments and results lie on its devices.
        compile_seconds: The time spent compiling, so that speeds can leave it out.
    """

    def __init__(self, number: int, model: CausalLM, size: CacheSize, device: JaxDevices) -> None:
        self.number = number
        self.sharding = model.partitioning.sharding(["tokens"], [0])
        self.compile_seconds = 0.0
        self.caches: Caches = ()
        self._model = model
        self._size = size
        self._device = device
        self._functions: dict[programs.StepFunction, Function] = {}
        self._compiled: set[Hashable] = set()
        self.weights = self._hold()

    def reset(self) -> None:
        """Replaces the caches with empty ones."""
        self.caches = ()  # freed first
        self.caches = jax.tree.map(self._device.zeros, self._model.cache_shapes(self._size))

    def compile(self, program: programs.StepFunction, arguments: Arguments) -> Function:
        """Compiles a program for arguments of these shapes, unless that has been done."""
        if program not in self._functions:
            drafts = self._size.drafts
            self._functions[program] = programs.jit_on_each_rank(self._model, program, drafts)
        key = _key(program, arguments)
        if key not in self._compiled:
            started = time.perf_counter()
            with self._device.context():
                self._prepare(program, arguments)
            with hosts.together():  # so every process counts the slowest one's time
                self.compile_seconds += time.perf_counter() - started
            self._compiled.add(key)
        return self._functions[program]

    def call(self, program: programs.StepFunction, arguments: Arguments) -> Any:
        """Starts a program. On JAX's devices, this does not wait for its results."""
        function = self.compile(program, arguments)
        with self._device.context():
            results, caches = function(*self._state(program), arguments)
        self.caches = caches or self.caches
        return results

    def executable(
        self, program: programs.StepFunction, arguments: Arguments
    ) -> "ascend.Executable":
        """Returns what `call` runs on the ascend backend."""
        function = cast("ascend.Jitted", self.compile(program, arguments))
        started = time.perf_counter()
        executable = function.compile(*self._state(program), arguments)
        self.compile_seconds += time.perf_counter() - started
        return executable

    def put(self, x: np.ndarray) -> Array:
        """Returns a host array as an argument that many calls can take with no further copy."""
        return self._device.put(x, self.sharding)

    def hand_over(self, stream: Stream, following: "Stage") -> Stream:
        """Returns one of this stage's results as an argument for another."""
        sent = jax.tree.map(self._as_jax, stream)
        return cast(
            Stream,
            jax.tree.map(lambda x: pipeline.move(x, self.sharding, following.sharding), sent),
        )

    def broadcast(self, x: Array) -> np.ndarray:
        """Returns a result on the host of every process, even one that only runs other stages."""
        return pipeline.to_every_host(self._as_jax(x), self.sharding)

    def _hold(self) -> list[Array]:
        return self._device.hold(self._model)

    def _state(self, program: programs.StepFunction) -> tuple[list[Array], Caches]:
        """Returns the weights and the caches that a program takes."""
        return ([], ()) if isinstance(program, programs.Standalone) else (self.weights, self.caches)

    def _prepare(self, program: programs.StepFunction, arguments: Arguments) -> None:
        self._device.compile(self._functions[program], *self._state(program), arguments)

    def _as_jax(self, x: Array) -> Array:
        return self._device.as_jax(x, self.sharding)


class RemoteStage(Stage):
    """A stage that other processes run. This one works out only the shapes of its results."""

    def __init__(self, number: int, model: CausalLM, size: CacheSize, device: JaxDevices) -> None:
        super().__init__(number, model, size, device)
        self._results: dict[Hashable, Any] = {}

    def reset(self) -> None:
        self.caches = self._model.cache_shapes(self._size)

    def call(self, program: programs.StepFunction, arguments: Arguments) -> Any:
        self.compile(program, arguments)
        return self._results[_key(program, arguments)]

    def put(self, x: np.ndarray) -> Array:
        return pipeline.held_elsewhere(jax.ShapeDtypeStruct(x.shape, x.dtype), self.sharding)

    def _hold(self) -> list[Array]:
        return programs.weights_of(self._model)

    def _prepare(self, program: programs.StepFunction, arguments: Arguments) -> None:
        function = programs.on_each_rank(self._model, program, self._size.drafts)
        shapes, _ = jax.eval_shape(function, *self._state(program), arguments)
        results = jax.tree.map(lambda x: pipeline.held_elsewhere(x, self.sharding), shapes)
        self._results[_key(program, arguments)] = results

    def _as_jax(self, x: Array) -> Array:
        return x


def start_stages(model: CausalLM, size: CacheSize, device: JaxDevices) -> list[Stage]:
    """Gives each of a model's stages its weights. Its `reset` then allocates its caches."""
    layout = model.partitioning.layout
    with hosts.together():  # the processes may have taken very different times to load
        pipeline.connect([each.sharding([], []) for each in model.partitioning.stages])
        # The last may copy the first's embedding, which a card would otherwise have taken away.
        parts = [model.stage(number) for number in range(layout.pp)]
    stages = []
    for number, part in enumerate(parts):
        is_here = bool(part.partitioning.sharding([], []).addressable_devices)
        first_device = number * layout.stage_devices % (layout.devices // jax.process_count())
        kind = Stage if is_here else RemoteStage
        stages.append(kind(number, part, size, device.from_device(first_device if is_here else 0)))
    return stages


def _key(program: programs.StepFunction, arguments: Arguments) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return program, structure, *(x.shape for x in leaves)
