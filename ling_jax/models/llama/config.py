"""The config.json of a Llama-style model."""

from dataclasses import dataclass
from typing import Any

from ling_jax.files import JsonObject
from ling_jax.models.config import MAX_LAYERS, ModelConfig, common_fields
from ling_jax.models.keys import ConfigKeys

# Keys that describe fixed behaviour: any other value would be a different model.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1}
_WHY_FIXED = "the only value that is implemented"


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    """The settings of a Llama-style model."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    attention_bias: bool
    mlp_bias: bool


def parse_config(keys: ConfigKeys) -> LlamaConfig:
    return LlamaConfig(**llama_fields(keys.with_defaults(max_position_embeddings=2048)))


def llama_fields(keys: ConfigKeys) -> dict[str, Any]:
    """Reads the fields of LlamaConfig, as keywords for it or for a subclass."""
    keys.require(_FIXED, _WHY_FIXED)
    if isinstance(rope := keys.get("rope_parameters"), dict):  # where transformers 5 keeps some
        ConfigKeys(rope, f"{keys.origin}, in rope_parameters").require(_FIXED, _WHY_FIXED)
    heads = keys.integer("num_attention_heads")
    kv_heads = keys.divisor("num_key_value_heads", of="num_attention_heads")
    head_dim = keys.integer("head_dim", keys.integer("hidden_size") // heads, least=2)
    if head_dim % 2:
        keys.refuse("head_dim", "even, as `hidden_size` / `num_attention_heads` must be without it")
    return {
        **common_fields(keys),
        "num_hidden_layers": keys.integer("num_hidden_layers", most=MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": keys.integer("intermediate_size"),
        "attention_bias": keys.flag("attention_bias"),
        "mlp_bias": keys.flag("mlp_bias"),
    }


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Keeps the heads, in two narrow layers."""
    widths = {"hidden_size": 16, "head_dim": 16, "intermediate_size": 4 * ranks}
    return {**raw, **widths, "num_hidden_layers": 2}
