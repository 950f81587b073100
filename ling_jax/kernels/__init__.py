"""The operations that modules call, each with a reference and an implementation per backend."""

from ling_jax.kernels.delta_rule.api import kda
from ling_jax.kernels.delta_rule.schedule import KdaSchedule

__all__ = ["KdaSchedule", "kda"]
