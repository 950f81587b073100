"""The Ling-3.0 layer stack."""

from flax import nnx

from ling_jax.models.causal_lm import CausalLM, Layer
from ling_jax.models.ling3.config import BailingConfig, LingConfig
from ling_jax.modules import (
    KDA,
    MLA,
    MLP,
    MTP,
    DecoderLayer,
    FeedForward,
    Indexer,
    MoE,
    Rope,
    Routing,
    SwiGlu,
)


class Ling(CausalLM):
    """Groups of KDA layers that each end in an MLA layer. All but the first few have experts."""

    def __init__(self, config: LingConfig, *, rngs: nnx.Rngs) -> None:
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        layers = []
        for index, is_mla in enumerate(config.mla_layers):
            mixer: Layer = _mla(config, index, rngs) if is_mla else _kda(config, rngs)
            mlp = feed_forward(config, index, rngs)
            layers.append(DecoderLayer(hidden, mixer, mlp, epsilon=epsilon, rngs=rngs))
        mtp = None
        if config.num_nextn_predict_layers:
            mixer = _mla(config, len(layers), rngs)
            mtp = MTP(hidden, mixer, _moe(config, len(layers), rngs), epsilon=epsilon, rngs=rngs)
        super().__init__(config, layers, mtp=mtp, rngs=rngs)


def _kda(config: LingConfig, rngs: nnx.Rngs) -> KDA:
    return KDA(
        config.hidden_size,
        config.num_attention_heads,
        config.head_dim,
        conv_size=config.short_conv_kernel_size,
        lower_bound=config.kda_lower_bound,
        low_rank_gates=not config.no_kda_lora,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _mla(config: LingConfig, layer: int, rngs: nnx.Rngs) -> MLA:
    return MLA(
        config.hidden_size,
        config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        q_lora_rank=config.q_lora_rank,
        gate=config.gated_attention_proj_granularity_type,
        use_bias=config.use_qkv_bias,
        rope=Rope(
            config.rope_theta, config.rope_scaling, interleaved=True, axes=config.rotary_axes
        ),
        indexer=_indexer(config, layer, rngs),
        rngs=rngs,
    )


def _indexer(config: LingConfig, layer: int, rngs: nnx.Rngs) -> Indexer | None:
    dsa = config.dsa
    if not dsa or layer not in dsa.layers:
        return None
    return Indexer(
        config.hidden_size,
        config.q_lora_rank or config.hidden_size,
        num_heads=dsa.index_n_heads,
        head_dim=dsa.index_head_dim,
        top_k=dsa.index_topk,
        pool=dsa.index_kpool,
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def feed_forward(config: BailingConfig, layer: int, rngs: nnx.Rngs) -> FeedForward:
    """Returns a dense MLP for each of the first few layers, and experts for the rest."""
    if layer >= config.first_k_dense_replace:
        return _moe(config, layer, rngs)
    mlp = MLP(config.hidden_size, config.intermediate_size, rngs=rngs)
    mlp.scope = MoE.scope  # a plan of Ling reports all its feed-forward time as one part
    return mlp


def _moe(config: BailingConfig, layer: int, rngs: nnx.Rngs) -> MoE:
    routing = Routing(
        score="sigmoid",
        use_bias=True,
        groups=config.n_group,
        top_groups=config.topk_group,
        normalise=config.num_experts_per_tok > 1,
        scale=config.routed_scaling_factor,
    )
    return MoE(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        routing=routing,
        shared_size=config.shared_expert_size,
        activation=_swiglu(config.expert_swiglu_limit_list, layer),
        shared_activation=_swiglu(config.share_expert_swiglu_limit_list, layer),
        rngs=rngs,
    )


def _swiglu(limits: tuple[float, ...], layer: int) -> SwiGlu:
    """Returns a layer's activation. A limit of zero, or no entry, means that it has none."""
    return SwiGlu((limits[layer] or None) if layer < len(limits) else None)
