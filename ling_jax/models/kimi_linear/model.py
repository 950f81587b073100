"""The layer stack of Kimi-Linear (arXiv:2510.26692), which Kimi K3 shares."""

from flax import nnx
from jax import Array

from ling_jax.models.causal_lm import CausalLM, Layer
from ling_jax.models.kimi_linear.config import KimiConfig
from ling_jax.modules import (
    KDA,
    MLA,
    MLP,
    AttentionResidual,
    AttentionResidualLayer,
    DecoderLayer,
    Indexer,
    LatentProjection,
    MoE,
    Stream,
)


class Kimi(CausalLM):
    """KDA and MLA layers, joined by a residual sum or by attention residuals."""

    def __init__(self, config: KimiConfig, *, rngs: nnx.Rngs) -> None:
        layers = [_layer(config, index, rngs) for index in range(config.num_hidden_layers)]
        super().__init__(config, layers, rngs=rngs)
        self.output_attn_res = (
            AttentionResidual(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)
            if config.attn_res_block_size
            else None
        )

    def read_out(self, stream: Stream) -> Array:
        return self.output_attn_res(stream) if self.output_attn_res else stream.hidden


def _layer(config: KimiConfig, index: int, rngs: nnx.Rngs) -> Layer:
    mixer: Layer = _mla(config, rngs) if config.mla_layers[index] else _kda(config, rngs)
    mlp = _moe(config, rngs) if config.moe_layers[index] else _dense_mlp(config, rngs)
    parts = config.hidden_size, mixer, mlp
    epsilon = config.rms_norm_eps
    if not config.attn_res_block_size:
        return DecoderLayer(*parts, epsilon=epsilon, rngs=rngs)
    starts_block = index % config.attn_res_block_size == 0
    return AttentionResidualLayer(*parts, starts_block=starts_block, epsilon=epsilon, rngs=rngs)


def _kda(config: KimiConfig, rngs: nnx.Rngs) -> KDA:
    kda = config.kda
    return KDA(
        config.hidden_size,
        kda.num_heads,
        kda.head_dim,
        conv_size=kda.short_conv_kernel_size,
        lower_bound=kda.gate_lower_bound,
        low_rank_gates=True,
        full_rank_output_gate=kda.use_full_rank_gate,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _mla(config: KimiConfig, rngs: nnx.Rngs) -> MLA:
    return MLA(
        config.hidden_size,
        config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        q_lora_rank=config.q_lora_rank,
        gate="element_wise" if config.mla_use_output_gate else None,
        rope=None,
        indexer=_indexer(config, rngs),
        rngs=rngs,
    )


def _indexer(config: KimiConfig, rngs: nnx.Rngs) -> Indexer | None:
    if not (config.dsa and config.q_lora_rank):
        return None
    return Indexer(
        config.hidden_size,
        config.q_lora_rank,
        num_heads=config.dsa.index_num_heads,
        head_dim=config.dsa.index_head_dim,
        top_k=config.dsa.index_topk,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _dense_mlp(config: KimiConfig, rngs: nnx.Rngs) -> MLP:
    sizes = config.hidden_size, config.intermediate_size
    return MLP(*sizes, activation=config.activation, rngs=rngs)


def _moe(config: KimiConfig, rngs: nnx.Rngs) -> MoE:
    latent = None
    if config.routed_expert_hidden_size:
        latent = LatentProjection(
            config.hidden_size,
            config.routed_expert_hidden_size,
            use_norm=config.latent_moe_use_norm,
            epsilon=config.rms_norm_eps,
            rngs=rngs,
        )
    return MoE(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_token,
        routing=config.routing,
        shared_size=config.moe_intermediate_size * config.num_shared_experts,
        activation=config.activation,
        shared_activation=config.activation,
        latent=latent,
        rngs=rngs,
    )
