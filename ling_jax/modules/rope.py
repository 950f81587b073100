"""Rotary position embedding (RoPE; Su et al., arXiv:2104.09864), and its long-context scalings."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.rotary import rotate


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al., arXiv:2309.00071), which slows only the pairs of long wavelength."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """Ramps up between the pairs that turn `beta_fast` and `beta_slow` times in the context."""
        width = 2 * len(frequencies)

        def pair_that_turns(turns: float) -> float:
            wavelengths = self.original_max_position_embeddings / (2 * math.pi * turns)
            return width * math.log(wavelengths) / (2 * math.log(theta))

        low = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(self.beta_slow)), width - 1)
        return np.clip((np.arange(len(frequencies)) - low) / max(high - low, 1e-3), 0, 1)

    @property
    def amplitude(self) -> float:
        """The factor on the rotated channels of both queries and keys."""
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.temperature(self.mscale) / self.temperature(self.mscale_all_dim)
        return self.temperature(1.0)

    @property
    def score_factor(self) -> float:
        """The factor that latent attention puts on its whole scores besides."""
        return self.temperature(self.mscale_all_dim) ** 2 if self.mscale_all_dim else 1.0

    def temperature(self, strength: float) -> float:
        """The factor that makes up for a longer context, with `strength` as its `mscale`."""
        return 1 + 0.1 * strength * math.log(self.factor)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's scaling, whose ramp is linear in the turns made over the original context."""

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        ramp = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        return np.clip(ramp, 0, 1)


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation (Chen et al., arXiv:2306.15595), which slows every pair alike."""

    factor: float

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.ones_like(frequencies)


Scaling = Yarn | Llama3Scaling | LinearScaling


@dataclass(frozen=True)
class Rope:
    """Rotates pairs of channels by angles in proportion to a token's position.

    Attributes:
        theta: The base of the frequencies. Pair j of `width` channels has theta^(-2j / width).
        scaling: Divides some or all of the frequencies by its factor.
        interleaved: Pairs are adjacent channels. Otherwise channel j pairs with j + width / 2.
        width: Only so many of a head's first channels are rotated. By default all are.
        axes: For each pair, the axis that turns it where positions have several (M-RoPE; Wang et
            al., arXiv:2409.12191).
    """

    theta: float = 10000.0
    scaling: Scaling | None = None
    interleaved: bool = False
    width: int | None = None
    axes: tuple[int, ...] | None = None

    def __call__(self, x: Array, positions: Array, backend: Backend = "xla") -> Array:
        """Rotates x [tokens, heads, channels] by `positions` [tokens], or [tokens, axes]."""
        if self.width and self.width < x.shape[-1]:
            rotated = self(x[..., : self.width], positions, backend)
            return jnp.concatenate([rotated, x[..., self.width :]], axis=-1)
        angle = self._angles(positions.astype(jnp.float32), self.frequencies(x.shape[-1]))
        amplitude = self.scaling.amplitude if isinstance(self.scaling, Yarn) else 1.0
        cos = jnp.cos(angle) * amplitude
        sin = jnp.sin(angle) * amplitude
        return rotate(x, cos, sin, self.interleaved, backend)

    def frequencies(self, width: int) -> np.ndarray:
        """Returns the angle by which each pair turns from one position to the next."""
        frequencies = self.theta ** (-2 * np.arange(width // 2) / width)
        if self.scaling:
            share = self.scaling.slowed_share(frequencies, self.theta)
            frequencies = frequencies * (1 - share + share / self.scaling.factor)
        return np.asarray(frequencies, np.float32)

    def _angles(self, positions: Array, frequencies: np.ndarray) -> Array:
        if positions.ndim == 1:
            return positions[:, None] * frequencies
        terms = [
            position[:, None] * np.where(np.equal(self.axes or 0, axis), frequencies, 0)
            for axis, position in enumerate(positions.T)
        ]
        return sum(terms[1:], terms[0])
