"""The layer stack of Qwen3 (arXiv:2505.09388)."""

from flax import nnx

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.llama.model import attention, dense_mlp
from ling_jax.models.qwen3.config import Qwen3Config
from ling_jax.modules import DecoderLayer, FeedForward, MoE, Routing


class Qwen3(CausalLM):
    """Layers of grouped-query attention and either a dense SwiGLU or a mixture of experts."""

    def __init__(self, config: Qwen3Config, *, rngs: nnx.Rngs) -> None:
        layers = [
            DecoderLayer(
                config.hidden_size,
                attention(config, qk_norm=True, rngs=rngs),
                _feed_forward(config, layer, rngs),
                epsilon=config.rms_norm_eps,
                rngs=rngs,
            )
            for layer in range(config.num_hidden_layers)
        ]
        super().__init__(config, layers, rngs=rngs)


def _feed_forward(config: Qwen3Config, layer: int, rngs: nnx.Rngs) -> FeedForward:
    mixture = config.mixture
    if not mixture or layer not in mixture.layers:
        return dense_mlp(config, rngs=rngs)
    return MoE(
        config.hidden_size,
        mixture.moe_intermediate_size,
        mixture.num_experts,
        mixture.num_experts_per_tok,
        routing=Routing(score="softmax", normalise=mixture.norm_topk_prob),
        rngs=rngs,
    )
