"""The Ling-2.6 layer stack."""

from flax import nnx

from ling_jax.models.causal_lm import CausalLM, Layer
from ling_jax.models.ling3.model import feed_forward
from ling_jax.models.ling26.config import Ling26Config
from ling_jax.modules import MLA, DecoderLayer, LightningAttention, Rope


class Ling26(CausalLM):
    """Groups of lightning attention layers that each end in an MLA layer, and Ling-3.0's MLPs."""

    def __init__(self, config: Ling26Config, *, rngs: nnx.Rngs) -> None:
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        layers = []
        for index, is_mla in enumerate(config.mla_layers):
            mixer: Layer = mla(config, rngs) if is_mla else _lightning(config, index, rngs)
            mlp = feed_forward(config, index, rngs)
            layers.append(DecoderLayer(hidden, mixer, mlp, epsilon=epsilon, rngs=rngs))
        super().__init__(config, layers, rngs=rngs)


def mla(config: Ling26Config, rngs: nnx.Rngs) -> MLA:
    return MLA(
        config.hidden_size,
        config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        q_lora_rank=config.q_lora_rank,
        gate=None,
        rope=Rope(config.rope_theta, config.rope_scaling, interleaved=True),
        rngs=rngs,
    )


def _lightning(config: Ling26Config, layer: int, rngs: nnx.Rngs) -> LightningAttention:
    """Deeper layers forget more slowly.

    The makers' Hugging Face code has `layer - 1` here. SGLang, with which they serve the model,
    and mlx-lm have `layer`.
    """
    depth = layer / max(config.num_hidden_layers - 1, 1)
    rates = [slope * (1 - depth + 1e-5) for slope in _alibi_slopes(config.num_attention_heads)]
    return LightningAttention(
        config.hidden_size,
        config.num_attention_heads,
        config.head_dim,
        decay_rates=rates,
        norm_groups=config.group_norm_size,
        qk_norm=config.use_qk_norm,
        rope=Rope(config.rope_theta, config.rope_scaling, width=config.rotary_width),
        epsilon=config.rms_norm_eps,
        rngs=rngs,
    )


def _alibi_slopes(heads: int) -> list[float]:
    """Returns the slopes of ALiBi (Press et al., arXiv:2108.12409).

    For a power of two they fall geometrically to 2^-8. Further heads take the slopes in between.
    """
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]
