"""Moonshot AI's Kimi K3 and K3.1 Pro.

The text model is Kimi-Linear's with attention residuals, a latent MoE, the situ activation and
gated MLA. K3.1 Pro adds an indexer to each MLA layer.
"""

from ling_jax.models.family import Family
from ling_jax.models.kimi_k3.chat import CHAT_FORMAT
from ling_jax.models.kimi_k3.config import K3, K31, parse_config, shrink
from ling_jax.models.kimi_k3.images import read_processor
from ling_jax.models.kimi_k3.model import KimiK3
from ling_jax.models.kimi_k3.tensors import K3Tensors

FAMILY = Family(
    name="Kimi K3",
    architectures=(K3, K31),
    parse_config=parse_config,
    build=KimiK3,
    tensors=K3Tensors(
        float32=("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias")
    ),
    chat_format=CHAT_FORMAT,
    image_processor=read_processor,
    shrink=shrink,
)
