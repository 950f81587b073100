"""The operations that modules call, each with a reference and an implementation per backend."""

from ling_jax.kernels.delta_rule.batch import gated_delta_rule, kda, lightning_attention
from ling_jax.kernels.delta_rule.schedule import KdaSchedule

__all__ = ["KdaSchedule", "gated_delta_rule", "kda", "lightning_attention"]
