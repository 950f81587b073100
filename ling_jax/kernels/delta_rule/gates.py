"""The laws that the delta rules' modules and their fused decode kernel must share."""

from typing import Literal

import jax
from jax import Array

L2_EPSILON = 1e-6  # added to the sum of squares of a query or a key

Activation = Literal["sigmoid", "silu"]  # of the output gate
ACTIVATIONS = {"sigmoid": jax.nn.sigmoid, "silu": jax.nn.silu}


def log_decay(a: Array, rate: Array, lower_bound: float | None) -> Array:
    """Computes the gate from its pre-activation, and its head's `rate`, which is exp(A_log)."""
    if lower_bound is None:
        return -rate * jax.nn.softplus(a)
    return lower_bound * jax.nn.sigmoid(rate * a)
