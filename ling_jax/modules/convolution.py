"""The short convolution that the delta rules put before their queries, keys and values."""

from functools import partial

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from ling_jax.kernels import sequence_parallel
from ling_jax.kernels.convolution import convolve
from ling_jax.kernels.rows import Rows
from ling_jax.modules.base import Module
from ling_jax.modules.parameters import fan_in_uniform, float32_parameter


class ShortConvolution(Module):
    """A causal depthwise convolution over the last `width` tokens, followed by SiLU."""

    def __init__(
        self, channels: int, width: int, *, axis: str | None = None, rngs: nnx.Rngs
    ) -> None:
        axes = (axis, channels), (None, 1), (None, width)
        self.weight = float32_parameter(*axes, initialiser=fan_in_uniform(width), rngs=rngs)

    @property
    def taps(self) -> Array:
        """The weights as [width, channels]. The last tap meets the current token."""
        return rearrange(self.weight[...], "channel 1 tap -> tap channel")

    def __call__(self, x: Array) -> Array:
        """Convolves x [batch, time, channels] along time."""
        batch, time, channels = x.shape
        history = jnp.zeros((batch, self.weight.shape[-1] - 1, channels))
        tokens = jnp.asarray(x, jnp.float32).reshape(-1, channels)
        y, _ = self.forward(tokens, Rows.dense(batch, time), history)
        return y.reshape(x.shape)

    def forward(self, x: Array, rows: Rows, history: Array) -> tuple[Array, Array]:
        """Convolves x [tokens, channels], and updates `history` [slots, width - 1, channels]."""
        kernel = partial(convolve, backend=self.backend)
        return sequence_parallel.convolve(
            self.partitioning.ranks, kernel, x, self.taps, history, rows
        )
