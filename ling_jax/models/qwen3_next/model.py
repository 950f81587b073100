"""The layer stack of Qwen3-Next, which Qwen3.5 shares."""

from flax import nnx

from ling_jax.models.causal_lm import CausalLM, Layer
from ling_jax.models.qwen3_next.config import Qwen3NextConfig
from ling_jax.modules import (
    GQA,
    MLP,
    DecoderLayer,
    FeedForward,
    GatedDeltaNet,
    MoE,
    Rope,
    Routing,
    ZeroCentredRMSNorm,
)


class Qwen3Next(CausalLM):
    """Gated delta rule layers, with a gated attention layer after every few.

    Every norm is zero-centred, except the one inside a gated delta rule layer.
    """

    def __init__(self, config: Qwen3NextConfig, *, rngs: nnx.Rngs) -> None:
        layers = [
            decoder_layer(config, index, is_attention, rngs)
            for index, is_attention in enumerate(config.attention_layers)
        ]
        super().__init__(config, layers, norm=ZeroCentredRMSNorm, rngs=rngs)


def decoder_layer(config: Qwen3NextConfig, index: int, is_attention: bool, rngs: nnx.Rngs) -> Layer:
    mixer: Layer = _attention(config, rngs) if is_attention else _gated_delta_net(config, rngs)
    return DecoderLayer(
        config.hidden_size,
        mixer,
        _feed_forward(config, index, rngs),
        norm=ZeroCentredRMSNorm,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _attention(config: Qwen3NextConfig, rngs: nnx.Rngs) -> GQA:
    return GQA(
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        use_bias=config.attention_bias,
        qk_norm=True,
        norm=ZeroCentredRMSNorm,
        output_gate=True,
        rope=Rope(config.rope_theta, config.rope_scaling, width=config.rotary_width),
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _gated_delta_net(config: Qwen3NextConfig, rngs: nnx.Rngs) -> GatedDeltaNet:
    return GatedDeltaNet(
        config.hidden_size,
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _feed_forward(config: Qwen3NextConfig, layer: int, rngs: nnx.Rngs) -> FeedForward:
    mixture = config.mixture
    if not mixture or layer not in mixture.layers:
        return MLP(config.hidden_size, config.intermediate_size, rngs=rngs)
    return MoE(
        config.hidden_size,
        mixture.moe_intermediate_size,
        mixture.num_experts,
        mixture.num_experts_per_tok,
        routing=Routing(score="softmax", normalise=mixture.norm_topk_prob),
        shared_size=config.shared_expert_intermediate_size,
        shared_gate=True,
        rngs=rngs,
    )
