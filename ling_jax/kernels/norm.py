"""Root-mean-square (RMS) normalisation on any backend."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ling_jax.kernels.backend import Backend
from ling_jax.kernels.dispatch import Implementations
from ling_jax.kernels.library import call


def rms_norm(x: Array, weight: Array, epsilon: float, backend: Backend) -> Array:
    """Normalises the last axis of x, and multiplies it by `weight`. The result is float32."""
    return _RMS_NORM.on(backend)(x.astype(jnp.float32), weight, epsilon)


def _normalise_with_xla(x: Array, weight: Array, epsilon: float) -> Array:
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * lax.rsqrt(mean_square + epsilon) * weight


def _normalise_natively(x: Array, weight: Array, epsilon: float) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    [y] = call("RmsNorm", [rows.shape], rows, weight, epsilon=np.float32(epsilon))
    return jnp.reshape(y, x.shape)


_RMS_NORM = Implementations(xla=_normalise_with_xla, cpu=_normalise_natively, pallas=None)
