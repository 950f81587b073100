"""Ling's operations, each with its reference, XLA and Pallas forms."""

from ling_jax.kernels.delta_rule.api import kda
from ling_jax.kernels.delta_rule.schedule import KdaSchedule

__all__ = ["KdaSchedule", "kda"]
