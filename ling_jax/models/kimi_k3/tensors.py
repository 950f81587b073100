"""How Kimi K3's checkpoints differ from Kimi-Linear's."""

from typing import cast

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Shape
from ling_jax.models.kimi_linear.config import KimiConfig
from ling_jax.models.kimi_linear.tensors import KimiTensors

_VISION = ("vision_tower.", "mm_projector.")


class K3Tensors(KimiTensors):
    """The text model lies under `language_model`, beside a vision tower."""

    def name(self, path: AttributePath, model: CausalLM) -> str:
        return f"language_model.{super().name(path, model)}"

    def published_shape(self, path: AttributePath, shape: Shape, model: CausalLM) -> Shape:
        """`A_log` has a value for each head, and is then padded to a head's width."""
        if path[-1] != "A_log":
            return shape
        kda = cast(KimiConfig, model.config).kda
        return (max(kda.num_heads, kda.head_dim),)

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        return (*super().skipped_prefixes(model), *_VISION)
