"""Projections, embeddings and norms."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ling_jax.kernels.dense.api import project, project_all, project_rounded
from ling_jax.kernels.norm import rms_norm
from ling_jax.modules.base import Module
from ling_jax.modules.parameters import (
    ONES,
    PROJECTION,
    SLICED,
    ZEROS,
    Uniform,
    Usage,
    fan_in_uniform,
    float32_parameter,
    matrix,
)
from sharding.layout import Extent
from sharding.partitioning import PartialSum

# The logits are more sensitive to rounding than any other product.
_TIED = Usage(indexed=True, narrowest="int8")


class Linear(Module):
    """A projection from [..., in_features] to float32 [..., out_features].

    Args:
        axes: The logical names of the input and the output. If a layout splits the output, each
            rank computes its own columns. If it splits the input, the ranks' sums are all-reduced.
        usage: How the matrix is read, if not only by this module.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        axes: tuple[str | None, str | None] = (None, None),
        use_bias: bool = False,
        usage: Usage = PROJECTION,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_axis, self.out_axis = axes
        inputs = self.in_axis, in_features
        outputs = self.out_axis, out_features
        self.weight = matrix(outputs, inputs, usage=usage, rngs=rngs)
        self.bias = float32_parameter(outputs, initialiser=ZEROS, rngs=rngs) if use_bias else None

    def __call__(self, x: Array) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        is_sent = self.partitioning.group(self.in_axis).size > 1  # and so rounded in any case
        multiply = project_rounded if is_sent else project
        product = multiply(tokens, self.weight.as_weight(), self.dtype, self.backend)
        partial_sum = self.partitioning.partial_sum(product, self.in_axis)
        y = self.partitioning.all_reduce(partial_sum, wire=self.dtype)
        return self.finish(y).reshape(*x.shape[:-1], -1)

    def partial_sum(self, x: Array) -> PartialSum:
        """Multiplies x [tokens, in] over this rank's inputs alone, without the bias."""
        product = project(x, self.weight.as_weight(), self.dtype, self.backend)
        return self.partitioning.partial_sum(product, self.in_axis)

    def finish(self, product: Array) -> Array:
        """Adds the bias to a complete product [tokens, out]."""
        y = product if self.bias is None else product + self.bias[...]
        return self.partitioning.constrain(y, self.out_axis)


def project_together(x: Array, *layers: Linear) -> list[Array]:
    """Applies several layers to the same x [tokens, in], which a backend may read only once."""
    first = layers[0]
    weights = [layer.weight.as_weight() for layer in layers]
    products = project_all(x, weights, first.dtype, first.backend)
    results = []
    for layer, product in zip(layers, products, strict=True):
        partial_sum = layer.partitioning.partial_sum(product, layer.in_axis)
        results.append(layer.finish(layer.partitioning.all_reduce(partial_sum, wire=layer.dtype)))
    return results


class Embedding(Module):
    """A table from token ids [...] to float32 [..., hidden_size].

    Args:
        is_tied: The table is also the output head, so `attend` will be called.
    """

    def __init__(
        self, vocab_size: int, hidden_size: int, *, is_tied: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.vocab_size = vocab_size
        self.weight = matrix(
            ("vocab", vocab_size),
            ("embed", hidden_size),
            usage=_TIED if is_tied else SLICED,
            # As an output head, a table of unit scale would start with very large logits.
            initialiser=fan_in_uniform(hidden_size) if is_tied else Uniform(-1.5, 1.5),
            rngs=rngs,
        )

    @jax.named_scope("embedding")
    def __call__(self, token_ids: Array) -> Array:
        table = self.weight.as_weight()
        owner, row = jnp.divmod(token_ids.reshape(-1), table.shape[0])
        is_own = owner == self.partitioning.group("vocab").index()
        own = jnp.where(is_own[:, None], table.take_rows(row).astype(jnp.float32), 0)
        partial_sum = self.partitioning.partial_sum(own, "vocab")
        embedded = self.partitioning.all_reduce(partial_sum, wire=self.dtype)
        return embedded.reshape(*token_ids.shape, -1)

    def attend(self, x: Array) -> Array:
        """Maps x [tokens, hidden_size] to the logits of this rank's part of the vocabulary."""
        return project(x, self.weight.as_weight(), self.dtype, self.backend)

    def extents(self) -> list[Extent]:
        return [Extent("vocab", self.vocab_size, "tokens of the vocabulary", may_replicate=True)]


class RMSNorm(Module):
    """Root-mean-square normalisation over the last axis (Zhang and Sennrich, arXiv:1910.07467)."""

    initialiser = ONES
    bias: nnx.Param[Array] | None = None  # a quantiser's smoothing may add one

    def __init__(self, features: int, *, epsilon: float = 1e-6, rngs: nnx.Rngs) -> None:
        self.epsilon = epsilon
        self.weight = float32_parameter((None, features), initialiser=self.initialiser, rngs=rngs)

    @property
    def gain(self) -> Array:
        """The factor on each normalised feature."""
        return self.weight[...]

    def __call__(self, x: Array) -> Array:
        y = rms_norm(x, self.gain, self.epsilon, self.backend)
        return y if self.bias is None else y + self.bias[...]


class ZeroCentredRMSNorm(RMSNorm):
    """An RMS norm that multiplies by `1 + weight`, so that weight decay pulls its gain to 1."""

    initialiser = ZEROS

    @property
    def gain(self) -> Array:
        return 1 + self.weight[...]


class LayerNorm(RMSNorm):
    """Layer normalisation over the last axis, with a bias."""

    def __init__(self, features: int, *, epsilon: float = 1e-6, rngs: nnx.Rngs) -> None:
        super().__init__(features, epsilon=epsilon, rngs=rngs)
        self.bias = float32_parameter((None, features), initialiser=ZEROS, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return super().__call__(x - x.mean(axis=-1, keepdims=True))
