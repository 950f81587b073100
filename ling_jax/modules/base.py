"""The base classes of modules: what all have, the feed-forwards, and the token mixers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import ClassVar, Generic, TypeVar, TypeVarTuple, cast

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.errors import LingError
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.rows import Rows
from ling_jax.modules.cache import CacheSpecs, empty_local_caches
from ling_jax.modules.parameters import State
from ling_jax.modules.step import Patches, Step, dense_step
from sharding.layout import Extent
from sharding.partitioning import Partitioning

Cache = TypeVar("Cache")
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stream:
    """All that passes from one layer of a stack to the next. Each array is [tokens, hidden].

    Attributes:
        hidden: The residual sum.
        saved: What earlier layers have set aside for later ones, as attention residuals do.
    """

    hidden: Array
    saved: tuple[Array, ...] = ()


class Module(nnx.Module):
    """A Flax module whose operations can run on any backend, and under any layout.

    A new module runs in float32 on the xla backend and one device. `configure` changes that for a
    whole model. A module passes these attributes on to its operations, and never tests them.

    Attributes:
        backend: Chooses the implementation of each operation.
        dtype: The type of matmul operands, paged caches and partial sums. Results are float32.
        partitioning: Says how the logical axes are split, and runs the collectives.
        scope: The name under which profiles and plans report the module's time.
        experts_per_token: How many of its routed experts a token uses, if it has any.
        saved_arrays: How many arrays it adds to a `Stream`'s `saved`, as a layer of a stack.
    """

    backend: Backend = "xla"
    dtype: jnp.dtype = jnp.dtype("float32")
    partitioning: Partitioning = Partitioning()
    scope: str = "other"
    experts_per_token: int = 0
    saved_arrays: int = 0

    def extents(self) -> list[Extent]:
        """Lists the things that a layout must not cut through, such as this module's heads."""
        return []

    def check(self) -> None:
        """Refuses a backend or a layout on which this module cannot be computed exactly."""

    def _check_whole(self) -> None:
        if self.partitioning.ranks.stage_devices > 1:
            raise LingError(
                f"This {type(self).__name__} is one rank's part of a sharded model, so it cannot "
                "be called alone. Call the model, or load it with no layout."
            )


class FeedForward(Module):
    """A module that treats each token alone. A subclass implements `forward`."""

    def __call__(self, x: Array) -> Array:
        """Maps x [..., hidden] to float32 of the same shape."""
        self._check_whole()
        tokens = jnp.asarray(x, jnp.float32).reshape(-1, x.shape[-1])
        return self.forward(tokens, Rows.dense(1, len(tokens))).reshape(x.shape)

    def forward(self, x: Array, rows: Rows) -> Array:
        """Maps a ragged batch x [tokens, hidden] to its output. `rows` tells which are padding."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward.")


class ImageEncoder(Module):
    """A module that makes the features which replace the embeddings of an image's placeholders."""

    scope = "vision"

    def __call__(self, patches: Patches) -> Array:
        """Returns float32 [tokens, hidden], the same on each rank. Padding comes last."""
        raise NotImplementedError(f"{type(self).__name__} must implement __call__.")


class StatefulModule(Module, Generic[Cache]):
    """A module that mixes tokens, and so keeps a cache of what it has seen.

    A subclass implements `cache_spec` and `forward`. That one method serves prefill, decode and
    calls on a plain array.

    Attributes:
        splits_sequences: `forward` is exact when the sp ranks each hold a run of a row's tokens,
            and it spreads its pages over the cp ranks. Otherwise such layouts are refused.
    """

    splits_sequences: ClassVar[bool] = False

    def __call__(self, x: Array) -> Array:
        """Maps x [batch, time, hidden] to float32 of the same shape. Each row starts afresh."""
        if x.ndim != 3:
            raise LingError(f"{type(self).__name__} takes [batch, time, hidden], not {x.shape}.")
        self._check_whole()
        step, size = dense_step(jnp.zeros(x.shape[:2], jnp.int32), self.partitioning)
        cache = empty_local_caches(self.cache_spec(drafts=0), size, self.partitioning, self.backend)
        tokens = rearrange(jnp.asarray(x, jnp.float32), "batch time d -> (batch time) d")
        y, _ = self.forward(tokens, step, cache)
        return rearrange(y, "(batch time) d -> batch time d", batch=len(x))

    def cache_spec(self, drafts: int) -> CacheSpecs:
        """Declares the cache, as a pytree with `per_sequence` or `per_page` for each array.

        `drafts` is the most that a row of a speculative step can hold.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement cache_spec.")

    def forward(self, x: Array, step: Step, cache: Cache) -> tuple[Array, Cache]:
        """Maps a ragged batch x [tokens, hidden] to its output, and returns the updated cache."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward.")

    def advance(self, stream: Stream, step: Step, cache: Cache) -> tuple[Stream, Cache]:
        """Runs as a layer of a stack. Only a layer that uses `stream.saved` overrides this."""
        hidden, cache = self.forward(stream.hidden, step, cache)
        return replace(stream, hidden=hidden), cache

    def check(self) -> None:
        ranks = self.partitioning.ranks
        is_paged = any(spec.held == "per_page" for spec in jax.tree.leaves(self.cache_spec(0)))
        if not self.splits_sequences and (ranks.sp > 1 or (is_paged and ranks.cp > 1)):
            raise LingError(
                f"{type(self).__name__} cannot split a sequence among ranks, so the layout {ranks} "
                "cannot be used. Leave out sp and cp, or add partitioner=auto."
            )

    def commit(self, rows: Rows, cache: Cache) -> Cache:
        """Keeps the first `rows.lengths` tokens of the last speculative step, and drops the rest.

        Pages need nothing: entries past a row's end are never read, and will be overwritten.
        """
        return cache


def traced_once(method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Calls a module's bound method, so that equal modules share one trace and one lowering."""
    bound = cast(MethodType, method)
    return cast(Result, _call_method(bound.__func__, *nnx.split(bound.__self__), arguments))


@partial(jax.jit, static_argnums=(0, 1))
def _call_method(
    function: Callable[..., object],
    graph: nnx.GraphDef[Module],
    state: State,
    arguments: tuple[object, ...],
) -> object:
    return function(nnx.merge(graph, state), *arguments)


def modules_in(model: nnx.Module) -> Iterator[Module]:
    """Yields the model and its submodules, leaving out Flax's own."""
    return (node for _, node in nnx.iter_graph(model) if isinstance(node, Module))


def extents_of(model: nnx.Module) -> tuple[Extent, ...]:
    """Collects what a layout must not cut through, anywhere in a model."""
    found = {extent for module in modules_in(model) for extent in module.extents()}
    return tuple(sorted(found, key=lambda extent: (extent.axis, extent.things, extent.count)))


def configure(
    model: nnx.Module,
    backend: Backend = Module.backend,
    dtype: jnp.dtype = Module.dtype,
    partitioning: Partitioning = Module.partitioning,
) -> None:
    """Sets how every module of a model runs, and refuses what any of them cannot do."""
    modules = list(modules_in(model))
    for module in modules:
        module.backend = backend
        module.dtype = jnp.dtype(dtype)
        module.partitioning = partitioning
    for module in modules:
        module.check()
