"""The config.json of Qwen3 and Qwen3-MoE."""

from dataclasses import dataclass

from ling_jax.files import JsonObject
from ling_jax.models.config import MAX_EXPERTS
from ling_jax.models.keys import ConfigKeys, is_whole
from ling_jax.models.llama import config as llama

DENSE = "Qwen3ForCausalLM"
MOE = "Qwen3MoeForCausalLM"


@dataclass(frozen=True)
class Mixture:
    """The settings of Qwen3-MoE's experts."""

    layers: frozenset[int]  # those that have experts, counted from 0
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(llama.LlamaConfig):
    """The settings of a Qwen3 model. A dense one has no mixture."""

    mixture: Mixture | None


def parse_config(keys: ConfigKeys) -> Qwen3Config:
    keys.require({"use_sliding_window": False}, "since sliding windows are not implemented")
    is_moe = MOE in keys.get("architectures")
    # The defaults are those of transformers, where the two classes differ.
    keys = keys.with_defaults(num_key_value_heads=4) if is_moe else keys.with_defaults(head_dim=128)
    fields = llama.llama_fields(keys)
    fields["mlp_bias"] = False  # Qwen3 has no such key
    mixture = read_mixture(keys, fields["num_hidden_layers"]) if is_moe else None
    return Qwen3Config(**fields, mixture=mixture)


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Keeps the heads, experts and routing, in two narrow layers of which the first is dense."""
    experts: JsonObject = {
        "moe_intermediate_size": 4 * ranks,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
    }
    return {**llama.shrink(raw, ranks), **experts}


def read_mixture(keys: ConfigKeys, layers: int) -> Mixture:
    """Reads the experts' settings, for a model of so many layers."""
    # transformers 5 saves `num_experts` under another name.
    keys = keys.with_defaults(num_experts=keys.get("num_local_experts"))
    experts = keys.integer("num_experts", most=MAX_EXPERTS)
    step = keys.integer("decoder_sparse_step", 1)
    dense = keys.get("mlp_only_layers", [])
    if not (isinstance(dense, list) and all(map(is_whole, dense))):
        keys.refuse("mlp_only_layers", "a list of layers, counted from 0")
    return Mixture(
        layers=frozenset(range(step - 1, layers, step)).difference(dense),
        num_experts=experts,
        num_experts_per_tok=keys.integer("num_experts_per_tok", most=experts),
        moe_intermediate_size=keys.integer("moe_intermediate_size"),
        norm_topk_prob=keys.flag("norm_topk_prob"),
    )
