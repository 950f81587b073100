"""Parameters that carry their logical axes and their initialiser."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from ling_jax.kernels.weight import Format, Weight
from sharding.partitioning import Partitioning

Axis = tuple[str | None, int]  # a logical name, or None for an axis that is never split, and a size
State = nnx.State[Any, Any]  # Flax gives a state's keys and leaves no narrower type
Width = Literal["int8", "int4", "w8a8"]


@dataclass(frozen=True)
class Uniform:
    """An initialiser that draws between two bounds, or gives a constant if the two are equal.

    It is data, so that a random checkpoint can be written without building the whole model.
    """

    start: float
    end: float

    def __call__(self, key: Array, shape: tuple[int, ...]) -> Array:
        if self.start == self.end:
            return jnp.full(shape, self.start, jnp.float32)
        return jax.random.uniform(key, shape, jnp.float32, *sorted((self.start, self.end)))


ZEROS = Uniform(0, 0)
ONES = Uniform(1, 1)


class _CountingStream(nnx.RngStream):
    """A stream of keys that keeps its count in Python."""

    drawn = 0

    def __call__(self) -> Array:
        self.drawn += 1
        return jax.random.fold_in(self.key[...], self.drawn)


def counting_rngs(rngs: nnx.Rngs) -> nnx.Rngs:
    """Returns keys for one model's parameters, all derived from one that `rngs` gives.

    Under a trace, each update of Flax's own counter takes time in proportion to the trace so far,
    so building a large model as shapes would take many times as long.
    """
    counting = nnx.Rngs()
    counting.default = _CountingStream(rngs.params(), tag="default")  # type: ignore[attr-defined]
    return counting


def fan_in_uniform(inputs: int) -> Uniform:
    return Uniform(-(inputs**-0.5), inputs**-0.5)


@dataclass(frozen=True)
class Usage:
    """How a module reads a matrix, which decides how a loader may hold it.

    Attributes:
        multiplied: The matmul kernels read it, so it may stay quantised and be put in panels.
        indexed: It is read in slices: by token, by expert or by head.
        narrowest: The narrowest width to which `quantize` takes it. None leaves it as it is.
    """

    multiplied: bool = True
    indexed: bool = False
    narrowest: Width | None = "int4"


PROJECTION = Usage()
UNQUANTISED = Usage(narrowest=None)  # for a small matrix on which much depends
SLICED = Usage(multiplied=False, indexed=True, narrowest=None)


class Matrix(nnx.Param[Any]):
    """A parameter that kernels multiply by.

    Its value is an ordinary array, as optimisers expect, unless a loader has packed it into a
    `Weight`: quantised, reordered for the cpu backend, or held as bits.
    """

    def as_weight(self) -> Weight:
        """Returns the matrix in the form that operations take."""
        value = self.get_value()
        if isinstance(value, Weight):
            return value
        held: Format = "float32" if value.dtype == jnp.float32 else "bfloat16"
        return Weight(value, format=held, axes=self.axes)


def matrix(
    *axes: Axis, rngs: nnx.Rngs, usage: Usage = PROJECTION, initialiser: Uniform | None = None
) -> Matrix:
    """Creates a matrix [out, in], or a stack of them."""
    names, shape = zip(*axes, strict=True)
    initialiser = initialiser or fan_in_uniform(shape[-1])
    values = initialiser(rngs.params(), shape)
    return Matrix(values, axes=names, usage=usage, initialiser=initialiser)


def float32_parameter(*axes: Axis, rngs: nnx.Rngs, initialiser: Uniform) -> nnx.Param[Array]:
    """Creates a small parameter, which is never rounded."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(initialiser(rngs.params(), shape), axes=names, initialiser=initialiser)


def axes_of(variable: nnx.Variable[Any]) -> tuple[str | None, ...]:
    """Returns a parameter's logical axes. One that names none, as Flax's own do, is replicated."""
    unnamed = [None] * len(variable.get_value().shape)
    return tuple(variable.get_metadata().get("axes", unnamed))


def weight_specs(state: State, partitioning: Partitioning) -> list[PartitionSpec]:
    """Returns the partition spec of each leaf of a model's state, in order."""
    variables = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [partitioning.spec(axes_of(x)) for x in variables for _ in jax.tree.leaves(x)]
