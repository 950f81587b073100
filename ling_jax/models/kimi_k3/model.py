"""Kimi's layer stack, with K3's vision tower."""

from flax import nnx

from ling_jax.models.kimi_k3.config import K3Config
from ling_jax.models.kimi_linear.model import Kimi
from ling_jax.modules.vision import VisionTower


class KimiK3(Kimi):
    """Images change only the embeddings, since the text model has no positions."""

    def __init__(self, config: K3Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        if config.takes_images:
            self.vision = VisionTower(
                config.tower,
                config.hidden_size,
                projector_size=config.tower.merged_size,
                output_epsilon=config.projector_ln_eps,
                rngs=rngs,
            )
