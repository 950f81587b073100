"""Cache arrays, each of which declares whether it is held per sequence or per page.

That declaration is all that the engine and the planner know of a layer. Sizing, allocating and
copying caches are tree maps over it.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.weight import from_storage, storage_dtype
from ling_jax.modules.parameters import Axis
from sharding.partitioning import Partitioning

PAGE_SIZE = 128  # the tokens in one rank's part of a page

# What an array holds, for a plan's account of memory: a recurrent state, a convolution's history,
# attention's keys and values, an indexer's keys, or the inputs of a speculative step.
Content = Literal["state", "history", "keys", "index", "replay"]
CacheSpecs = Any  # a pytree of CacheSpec
Caches = Any  # the same pytree, with an array for each
Leaf = TypeVar("Leaf")  # of a cache's dataclass: an array, or its CacheSpec


@dataclass(frozen=True)
class CacheSize:
    """The caches of one data-parallel replica, whose steps number slots and pages from 0."""

    slots: int
    pages: int
    page_size: int = PAGE_SIZE  # in tokens, of which each cp rank holds an equal run
    drafts: int = 0  # the most in a row of a speculative step


@dataclass(frozen=True)
class CacheSpec:
    """One cache array: [slots, *entry] or [pages, entries in a page, *entry]."""

    held: Literal["per_sequence", "per_page"]
    entry: tuple[Axis, ...]
    dtype: jnp.dtype
    content: Content
    tokens_per_entry: int = 1

    @property
    def axes(self) -> tuple[str | None, ...]:
        leading = ("slots",) if self.held == "per_sequence" else ("pages", "page_tokens")
        return (*leading, *(name for name, _ in self.entry))

    def whole(self, size: CacheSize, partitioning: Partitioning) -> jax.ShapeDtypeStruct:
        """Returns the shape and sharding of the array over the whole mesh."""
        count, *rest = self._leading(size, partitioning)
        copies = partitioning.ways(self.axes)[0]
        shape = (count * copies, *rest, *(length for _, length in self.entry))
        sharding = partitioning.sharding(self.axes, shape)
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding)

    def local_shape(self, size: CacheSize, partitioning: Partitioning) -> tuple[int, ...]:
        """Returns the shape that a module's `forward` sees."""
        entry = (length // partitioning.group(name).size for name, length in self.entry)
        return (*self._leading(size, partitioning), *entry)

    def _leading(self, size: CacheSize, partitioning: Partitioning) -> tuple[int, ...]:
        if self.held == "per_sequence":
            return (size.slots,)
        return size.pages, size.page_size // partitioning.ranks.cp // self.tokens_per_entry


def per_sequence(
    *entry: Axis, dtype: DTypeLike = jnp.float32, content: Content = "state"
) -> CacheSpec:
    """Declares an array with an entry for each running sequence, such as a recurrent state."""
    return CacheSpec("per_sequence", entry, storage_dtype(dtype), content)


def per_page(
    *entry: Axis, dtype: DTypeLike, content: Content = "keys", tokens_per_entry: int = 1
) -> CacheSpec:
    """Declares an array with an entry for each token, or each block of tokens, in pages."""
    return CacheSpec("per_page", entry, storage_dtype(dtype), content, tokens_per_entry)


def cache_shapes(specs: CacheSpecs, size: CacheSize, partitioning: Partitioning) -> Caches:
    return jax.tree.map(lambda spec: spec.whole(size, partitioning), specs)


def empty_local_caches(
    specs: CacheSpecs, size: CacheSize, partitioning: Partitioning, backend: Backend
) -> Caches:
    """Makes one rank's caches inside a traced function, for a call that keeps none.

    No gradient passes through bits, so on the xla backend bfloat16 is held as itself.
    """

    def empty(spec: CacheSpec) -> Array:
        zeros = jnp.zeros(spec.local_shape(size, partitioning), spec.dtype)
        return from_storage(zeros) if backend == "xla" else zeros

    return jax.tree.map(empty, specs)
