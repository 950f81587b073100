"""A vision transformer for images of any size (NaViT; Dehghani et al., arXiv:2307.06304).

Every rank holds the whole tower, which is small beside a language model. A replica's ranks divide
an image's patches among them, and exchange only keys and values.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.kernels.dense.api import project
from ling_jax.kernels.full_attention.api import attend_fully
from ling_jax.kernels.rotary import rotate
from ling_jax.kernels.weight import Weight
from ling_jax.modules.base import ImageEncoder, Module, traced_once
from ling_jax.modules.basic import LayerNorm, Linear, RMSNorm
from ling_jax.modules.parameters import (
    UNQUANTISED,
    ZEROS,
    fan_in_uniform,
    float32_parameter,
)
from ling_jax.modules.step import Patches
from sharding.collectives import Group

ROPE_THETA = 10000.0


@dataclass(frozen=True, kw_only=True)
class TowerShape:
    """The dimensions of a vision tower, and the choices in which published towers differ.

    Attributes:
        merge_size: The side, in patches, of the block that becomes one token.
        frames: How many times the patch embedding sees a still image, if it was made for video.
        table_shape: The rows and columns of the learned position embedding.
        aligns_corners: The table's corner entries lie on an image's corner patches. Otherwise its
            edges lie on the image's edges.
        uses_layer_norm: The norms are LayerNorm, and not RMS.
        interleaves_rope: Adjacent channels pair up, and the pairs turn by column and by row in
            turn. Otherwise the halves pair up, and the first half of the pairs turns by row.
    """

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    head_dim: int
    patch_size: int
    merge_size: int
    frames: int | None
    table_shape: tuple[int, int]
    aligns_corners: bool
    uses_layer_norm: bool
    epsilon: float
    use_bias: bool
    interleaves_rope: bool

    @property
    def merged_size(self) -> int:
        """The width of a token's patches, side by side."""
        return self.hidden_size * self.merge_size**2


class VisionTower(ImageEncoder):
    """A vision transformer, and a projector that makes one token of each block of patches.

    Args:
        output_size: The language model's hidden size.
        projector_size: The width between the projector's two layers.
        output_epsilon: If given, an RMS norm follows the projector.
    """

    def __init__(
        self,
        shape: TowerShape,
        output_size: int,
        *,
        projector_size: int,
        output_epsilon: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.shape = shape
        self.patch_embed = PatchEmbedding(shape, rngs=rngs)
        self.pos_embed = PositionEmbedding(shape, rngs=rngs)
        self.blocks = nnx.List([VisionBlock(shape, rngs=rngs) for _ in range(shape.depth)])
        self.final_norm = _norm(shape, rngs)
        self.projector_in = _linear(shape, shape.merged_size, projector_size, rngs)
        self.projector_out = _linear(shape, projector_size, output_size, rngs)
        self.output_norm = (
            RMSNorm(output_size, epsilon=output_epsilon, rngs=rngs) if output_epsilon else None
        )

    def __call__(self, patches: Patches) -> Array:
        shape = self.shape
        ranks = _ranks_sharing_an_image(self)
        tokens = len(patches.values) // shape.merge_size**2

        def own(x: Array) -> Array:
            """Takes this rank's patches, which make whole tokens."""
            return ranks.local_shard(x.reshape(tokens, -1)).reshape(-1, x.shape[1])

        places = own(patches.places)
        x = self.patch_embed(own(patches.values)) + self.pos_embed(places, patches.grid)
        angles = self._angles(places)
        rotation = jnp.cos(angles), jnp.sin(angles)
        length = patches.grid[:1] * patches.grid[1:]
        for index, block in enumerate(self.blocks):
            with jax.named_scope(f"layer_{index}"):
                x = traced_once(block.__call__, x, rotation, length)

        merged = self.final_norm(x).reshape(-1, shape.merged_size)
        features = self.projector_out(jax.nn.gelu(self.projector_in(merged), approximate=False))
        if self.output_norm:
            features = self.output_norm(features)
        return ranks.all_gather(features)[:tokens]

    def _angles(self, places: Array) -> Array:
        """Returns the angle [patches, head_dim / 2] by which RoPE turns each pair of channels."""
        count = self.shape.head_dim // 4
        frequencies = ROPE_THETA ** (-np.arange(count) / count)
        by_row = np.stack([frequencies, np.zeros(count)]).astype(np.float32)
        by_column = by_row[::-1]
        if self.shape.interleaves_rope:
            by_row, by_column = by_column.T, by_row.T
        rows, columns = jnp.split(places.astype(jnp.float32), 2, axis=1)
        return rows * by_row.ravel() + columns * by_column.ravel()


class PatchEmbedding(Module):
    """Projects each patch. The weight has the shape of the convolution that was published."""

    def __init__(self, shape: TowerShape, *, rngs: nnx.Rngs) -> None:
        frames = (shape.frames,) if shape.frames else ()
        sizes = shape.hidden_size, 3, *frames, shape.patch_size, shape.patch_size
        outputs, *inputs = ((None, size) for size in sizes)
        initialiser = fan_in_uniform(math.prod(sizes[1:]))
        self.weight = float32_parameter(outputs, *inputs, initialiser=initialiser, rngs=rngs)
        self.bias = (
            float32_parameter(outputs, initialiser=ZEROS, rngs=rngs) if shape.use_bias else None
        )

    def __call__(self, values: Array) -> Array:
        """Maps [patches, 3 * patch_size²] to [patches, hidden]."""
        weight = self.weight[...]
        # Every frame of a still image is the same, so their weights are summed first.
        by_frame = weight.reshape(len(weight), 3, -1, values.shape[1] // 3)
        matrix = Weight(by_frame.sum(2).reshape(len(weight), -1), format="float32")
        x = project(values, matrix, self.dtype, self.backend)
        return x if self.bias is None else x + self.bias[...]


class PositionEmbedding(Module):
    """A learned table over a fixed grid, which is resized bilinearly to each image's."""

    def __init__(self, shape: TowerShape, *, rngs: nnx.Rngs) -> None:
        self.shape = shape
        axes = (None, math.prod(shape.table_shape)), (None, shape.hidden_size)
        initialiser = fan_in_uniform(shape.hidden_size)
        self.weight = float32_parameter(*axes, initialiser=initialiser, rngs=rngs)

    def __call__(self, places: Array, grid: Array) -> Array:
        """Maps places [patches, 2] in a grid [2] to embeddings [patches, hidden]."""
        table = self.weight[...]
        rows, columns = self.shape.table_shape
        terms = [
            table[row * columns + column] * (row_share * column_share)[:, None]
            for row, row_share in self._neighbours(places[:, 0], grid[0], rows)
            for column, column_share in self._neighbours(places[:, 1], grid[1], columns)
        ]
        return sum(terms[1:], terms[0])

    def _neighbours(self, index: Array, size: Array, entries: int) -> list[tuple[Array, Array]]:
        """Returns the two entries between which each patch lies on one axis, with their shares."""
        if self.shape.aligns_corners:
            place = index * (entries - 1) / jnp.maximum(size - 1, 1)
        else:
            place = (index + 0.5) * entries / jnp.maximum(size, 1) - 0.5
        place = jnp.clip(place, 0, entries - 1)
        before = place.astype(jnp.int32)
        after = jnp.minimum(before + 1, entries - 1)
        share = place - before
        return [(before, 1 - share), (after, share)]


class VisionBlock(Module):
    """Attention over a whole image and then an MLP, each behind a norm and added to its input."""

    def __init__(self, shape: TowerShape, *, rngs: nnx.Rngs) -> None:
        self.shape = shape
        hidden, width = shape.hidden_size, shape.num_heads * shape.head_dim
        self.attention_norm = _norm(shape, rngs)
        self.qkv = _linear(shape, hidden, 3 * width, rngs)
        self.attention_out = _linear(shape, width, hidden, rngs)
        self.mlp_norm = _norm(shape, rngs)
        self.mlp_in = _linear(shape, hidden, shape.intermediate_size, rngs)
        self.mlp_out = _linear(shape, shape.intermediate_size, hidden, rngs)

    def __call__(self, x: Array, rotation: tuple[Array, Array], length: Array) -> Array:
        """Maps this rank's patches x [patches, hidden] of an image that has `length` [1] in all."""
        x = x + self._attend(self.attention_norm(x), rotation, length)
        return x + self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(x)), approximate=True))

    def _attend(self, x: Array, rotation: tuple[Array, Array], length: Array) -> Array:
        shape = self.shape
        q, k, v = (
            rearrange(part, "t (head d) -> t head d", d=shape.head_dim)
            for part in jnp.split(self.qkv(x), 3, axis=1)
        )
        q = rotate(q, *rotation, shape.interleaves_rope, self.backend).astype(self.dtype)
        k = rotate(k, *rotation, shape.interleaves_rope, self.backend).astype(self.dtype)
        ranks = _ranks_sharing_an_image(self)
        k = ranks.all_gather(k)
        v = ranks.all_gather(v.astype(self.dtype))
        o = attend_fully(q, k, v, length, shape.head_dim**-0.5, self.backend)
        return self.attention_out(rearrange(o, "t head d -> t (head d)"))


def _ranks_sharing_an_image(module: Module) -> Group:
    layout = module.partitioning.ranks
    return Group(layout, (*layout.degree_axes("sp"), *layout.degree_axes("tp")))


def _linear(shape: TowerShape, inputs: int, outputs: int, rngs: nnx.Rngs) -> Linear:
    return Linear(inputs, outputs, use_bias=shape.use_bias, usage=UNQUANTISED, rngs=rngs)


def _norm(shape: TowerShape, rngs: nnx.Rngs) -> RMSNorm:
    kind = LayerNorm if shape.uses_layer_norm else RMSNorm
    return kind(shape.hidden_size, epsilon=shape.epsilon, rngs=rngs)
