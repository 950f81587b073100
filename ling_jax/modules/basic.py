"""Parameters, projections and norms. Modules are built as shapes, and filled in by a loader."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from ling_jax.kernels.operations import Operations
from ling_jax.kernels.weight import Weight
from sharding.axes import named_sharding

Axis = tuple[str | None, int]  # a logical name and a size


class Matrix(nnx.Param[Weight]):
    """A parameter that holds a `Weight`, in whichever format the checkpoint suits."""


class IndexedMatrix(Matrix):
    """A matrix that is read in slices: by token, by expert or by head."""


def matrix(*axes: Axis, kind: type[Matrix] = Matrix) -> Matrix:
    names, shape = zip(*axes, strict=True)
    return kind(Weight(jax.ShapeDtypeStruct(shape, jnp.float32), axes=names))


def float32_parameter(*axes: Axis) -> nnx.Param[Any]:
    """A small parameter that is never rounded."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=names)


def cache_array(ops: Operations, dtype: DTypeLike, *axes: Axis) -> Any:
    names, shape = zip(*axes, strict=True)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=named_sharding(ops.mesh, names))


class Linear(nnx.Module):
    def __init__(
        self,
        ops: Operations,
        inputs: Axis,
        outputs: Axis,
        bias: bool = False,
        kind: type[Matrix] = Matrix,
    ) -> None:
        self.ops = ops
        self.weight = matrix(outputs, inputs, kind=kind)
        self.bias = float32_parameter(outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = self.ops.add_terms(self.term(x), self.weight.get_value().axes[1])
        return y if self.bias is None else y + self.bias[...]

    def term(self, x: Array) -> Array:
        """The product over this rank's inputs alone, without the bias."""
        return self.ops.project(x, self.weight.get_value())


def project_together(x: Array, *layers: Linear) -> list[Array]:
    """For layers that all read the whole of x. A backend may then make one pass of them."""
    products = layers[0].ops.project_all(x, [layer.weight.get_value() for layer in layers])
    pairs = zip(products, layers, strict=True)
    return [y if layer.bias is None else y + layer.bias[...] for y, layer in pairs]


class Embedding(nnx.Module):
    def __init__(self, ops: Operations, vocab_size: int, hidden_size: int) -> None:
        self.ops = ops
        self.weight = matrix(("vocab", vocab_size), ("embed", hidden_size), kind=IndexedMatrix)

    def __call__(self, token_ids: Array) -> Array:
        return self.ops.embed(token_ids, self.weight.get_value())


class RMSNorm(nnx.Module):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight = float32_parameter(axis)
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * lax.rsqrt(mean_square + self.epsilon) * self.weight[...]


class LayerNorm(RMSNorm):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        super().__init__(axis, epsilon)
        self.bias = float32_parameter(axis)

    def __call__(self, x: Array) -> Array:
        return super().__call__(x - x.mean(axis=-1, keepdims=True)) + self.bias[...]
