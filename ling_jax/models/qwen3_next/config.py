"""Qwen3-Next's config.json."""

from dataclasses import dataclass

from ling_jax.files import JsonObject
from ling_jax.models.config import (
    MAX_LAYERS,
    ModelConfig,
    common_fields,
    listed_attention_layers,
    rotary_width,
)
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.qwen3.config import Mixture, read_mixture

# Keys that describe fixed behaviour: any other value would be a different model.
_FIXED = {"hidden_act": "silu", "attn_output_gate": True, "use_sliding_window": False}

# Those of transformers, where its Qwen3-Next and Qwen3.5 classes agree.
_DEFAULTS = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_topk_prob": True,
    "output_gate_type": "silu",
}


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(ModelConfig):
    """The settings of a Qwen3-Next model, or of Qwen3.5's text model."""

    attention_layers: tuple[bool, ...]  # for each layer: attention, or else the gated delta rule
    # Attention
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary_width: int
    attention_bias: bool
    # The gated delta rule
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    # Feed-forward. A width is 0 if no layer has such a part.
    intermediate_size: int
    mixture: Mixture | None
    shared_expert_intermediate_size: int


def parse_config(keys: ConfigKeys) -> Qwen3NextConfig:
    return read_text_model(keys, has_experts=keys.get("num_experts") != 0)


def read_text_model(keys: ConfigKeys, has_experts: bool) -> Qwen3NextConfig:
    """Reads what Qwen3-Next and Qwen3.5 have in common, which is all but the names of things."""
    keys = keys.with_defaults(**_DEFAULTS)
    keys.require(_FIXED, "the only value that is implemented")
    keys.choice("output_gate_type", "silu", "swish")  # two names for one function
    layers = keys.integer("num_hidden_layers", most=MAX_LAYERS)
    mixture = read_mixture(keys, layers) if has_experts else None
    has_dense_layer = not mixture or len(mixture.layers) < layers
    shared_size = keys.integer("shared_expert_intermediate_size") if mixture else 0
    head_dim = keys.integer("head_dim", least=2)
    if head_dim % 2:
        keys.refuse("head_dim", "even")
    return Qwen3NextConfig(
        **common_fields(keys),
        skips_mtp=True,
        attention_layers=listed_attention_layers(keys) or _periodic_attention_layers(keys, layers),
        num_attention_heads=keys.integer("num_attention_heads"),
        num_key_value_heads=keys.divisor("num_key_value_heads", of="num_attention_heads"),
        head_dim=head_dim,
        rotary_width=rotary_width(keys, head_dim, default_factor=0.25),
        attention_bias=keys.flag("attention_bias"),
        linear_num_key_heads=keys.divisor("linear_num_key_heads", of="linear_num_value_heads"),
        linear_num_value_heads=keys.integer("linear_num_value_heads"),
        linear_key_head_dim=keys.integer("linear_key_head_dim"),
        linear_value_head_dim=keys.integer("linear_value_head_dim"),
        linear_conv_kernel_dim=keys.integer("linear_conv_kernel_dim", least=2, most=64),
        intermediate_size=keys.integer("intermediate_size") if has_dense_layer else 0,
        mixture=mixture,
        shared_expert_intermediate_size=shared_size,
    )


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Keeps the heads, experts and routing, in one narrow layer of each kind."""
    widths = ("hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim")
    split = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    return {
        **raw,
        **dict.fromkeys(widths, 16),
        **dict.fromkeys(split, 4 * ranks),
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _periodic_attention_layers(keys: ConfigKeys, layers: int) -> tuple[bool, ...]:
    interval = keys.integer("full_attention_interval")
    return tuple((layer + 1) % interval == 0 for layer in range(layers))
