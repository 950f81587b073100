"""Ling-3.0's layer stack, with a vision tower."""

from flax import nnx

from ling_jax.models.ling3.model import Ling
from ling_jax.models.ling3_vl.config import LingVLConfig
from ling_jax.modules.vision import VisionTower


class LingVL(Ling):
    """The tower is Qwen3-VL's as far as its merger's norm. The projector is Ling's own."""

    def __init__(self, config: LingVLConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        if config.takes_images:
            hidden = config.hidden_size
            self.vision = VisionTower(config.tower, hidden, projector_size=hidden, rngs=rngs)
