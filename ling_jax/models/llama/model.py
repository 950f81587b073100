"""The layer stack of a Llama-style model (Touvron et al., arXiv:2302.13971)."""

from flax import nnx

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.llama.config import LlamaConfig
from ling_jax.modules import GQA, MLP, DecoderLayer, Rope


class Llama(CausalLM):
    """Layers of grouped-query attention and a dense SwiGLU."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        layers = [
            DecoderLayer(
                config.hidden_size,
                attention(config, rngs=rngs),
                dense_mlp(config, rngs=rngs),
                epsilon=config.rms_norm_eps,
                rngs=rngs,
            )
            for _ in range(config.num_hidden_layers)
        ]
        super().__init__(config, layers, rngs=rngs)


def attention(config: LlamaConfig, *, qk_norm: bool = False, rngs: nnx.Rngs) -> GQA:
    return GQA(
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        use_bias=config.attention_bias,
        qk_norm=qk_norm,
        rope=Rope(config.rope_theta, config.rope_scaling),
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def dense_mlp(config: LlamaConfig, *, rngs: nnx.Rngs) -> MLP:
    return MLP(config.hidden_size, config.intermediate_size, use_bias=config.mlp_bias, rngs=rngs)
