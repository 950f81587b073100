"""The config.json of Ling-3.0, and of its successors 3.1 and 3.2."""

import json
from dataclasses import dataclass
from typing import Any

from ling_jax.files import JsonObject
from ling_jax.models.config import (
    MAX_EXPERTS,
    MAX_LAYERS,
    ModelConfig,
    common_fields,
    listed_attention_layers,
)
from ling_jax.models.keys import ConfigKeys, is_number
from ling_jax.modules.mla import Gate

ORIGINAL = "BailingMoeV3ForCausalLM"  # the makers' architecture name
RESAVED = "BailingHybridForCausalLM"  # the one that transformers writes
_GATES: tuple[Gate | None, ...] = ("head_wise", "element_wise", None)
_MAX_POOL = 128  # so that no block crosses a page
_DSA_LAYER_KEYS = ("layers", "dsa_layers", "indexer_layers")
_SIZES = (
    *("num_attention_heads", "head_dim"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("intermediate_size", "moe_intermediate_size", "num_experts_per_tok", "n_group", "topk_group"),
)

# Names that transformers writes when it saves a config again. They win: it reuses `head_dim`
# for the rotary width.
_RESAVED_NAMES = {
    "linear_head_dim": "head_dim",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "moe_renormalize": "norm_topk_prob",
}

# Keys that describe fixed behaviour: any other value would be a different model.
FIXED: JsonObject = {
    "hidden_act": "silu",
    "score_function": "sigmoid",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "router_dtype": "fp32",
    "rope_interleave": True,
    "norm_topk_prob": True,
    "moe_router_enable_expert_bias": True,
    "linear_silu": True,
    "use_mla_nope": False,
    "mtp_use_kda": False,
    "use_bias": False,
    "use_nGPT": False,
    "value_norm": False,
    "up_proj_norm": False,
    "scale_router_input": False,
}


@dataclass(frozen=True)
class Dsa:
    """The settings of sparse attention's indexer, from `dsa_config`."""

    layers: tuple[int, ...]  # those that have one, counted from 0
    index_n_heads: int
    index_head_dim: int
    index_topk: int  # the budget, in tokens
    index_kpool: int  # the tokens in a block that shares one key


@dataclass(frozen=True, kw_only=True)
class BailingConfig(ModelConfig):
    """The settings that Ling-3.0 shares with Ling-2.6."""

    num_attention_heads: int
    mla_layers: tuple[bool, ...]  # for each layer of the main stack: MLA, or else linear attention
    head_dim: int  # of linear attention
    # MLA
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    # Feed-forward
    first_k_dense_replace: int
    intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    moe_intermediate_size: int
    shared_expert_size: int
    routed_scaling_factor: float
    expert_swiglu_limit_list: tuple[float, ...]
    share_expert_swiglu_limit_list: tuple[float, ...]

    @property
    def num_hidden_layers(self) -> int:
        return len(self.mla_layers)


@dataclass(frozen=True, kw_only=True)
class LingConfig(BailingConfig):
    """The settings of a Ling-3.0 model."""

    # KDA
    short_conv_kernel_size: int
    no_kda_lora: bool
    kda_lower_bound: float | None
    # MLA
    gated_attention_proj_granularity_type: Gate | None
    use_qkv_bias: bool
    dsa: Dsa | None
    rotary_axes: tuple[int, ...] | None = None  # as `Rope.axes`, in a model that takes images


def parse_config(keys: ConfigKeys) -> LingConfig:
    keys = _in_the_makers_spelling(keys)
    keys.require(FIXED, "the only value that Ling-3.0 defines")
    config = LingConfig(
        **bailing_fields(keys),
        num_nextn_predict_layers=keys.integer("num_nextn_predict_layers", 0, least=0, most=1),
        short_conv_kernel_size=keys.integer("short_conv_kernel_size", least=2, most=64),
        no_kda_lora=keys.flag("no_kda_lora"),
        kda_lower_bound=_kda_lower_bound(keys),
        gated_attention_proj_granularity_type=keys.choice(
            "gated_attention_proj_granularity_type", *_GATES
        ),
        use_qkv_bias=keys.flag("use_qkv_bias"),
        dsa=_dsa(keys),
    )
    heads = config.num_attention_heads
    if keys.integer("num_key_value_heads", heads) != heads:
        keys.refuse("num_key_value_heads", f"equal to `num_attention_heads` ({heads})")
    check_routing(config, keys)
    return config


def bailing_fields(keys: ConfigKeys) -> dict[str, Any]:
    """Reads the fields of BailingConfig, as keywords for a subclass."""
    if keys.integer("qk_rope_head_dim") % 2:
        keys.refuse("qk_rope_head_dim", "even")
    shared_experts = keys.integer("num_shared_experts", 1, least=0)
    return {
        **common_fields(keys, rope_theta=None, rope_types=("yarn", "deepseek_yarn")),
        **{key: keys.integer(key) for key in _SIZES},
        "mla_layers": _mla_layers(keys),
        "q_lora_rank": keys.integer("q_lora_rank") if keys.has("q_lora_rank") else None,
        "first_k_dense_replace": keys.integer("first_k_dense_replace", least=0),
        "num_experts": keys.integer("num_experts", most=MAX_EXPERTS),
        "shared_expert_size": keys.integer("moe_shared_expert_intermediate_size") * shared_experts,
        "routed_scaling_factor": keys.positive("routed_scaling_factor"),
        "expert_swiglu_limit_list": _limits(keys, "expert_swiglu_limit_list"),
        "share_expert_swiglu_limit_list": _limits(keys, "share_expert_swiglu_limit_list"),
    }


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Keeps the heads, experts and routing, in two narrow layers: KDA and dense, MLA and MoE."""
    widths = ("hidden_size", "kv_lora_rank", "head_dim", "linear_head_dim", "v_head_dim")
    split = ("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size")
    return {
        **raw,
        **dict.fromkeys((*widths, "qk_nope_head_dim", "qk_rope_head_dim"), 16),
        **dict.fromkeys(split, 4 * ranks),
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        "dsa_config": raw.get("dsa_config") and {"index_head_dim": 16, "index_topk": 16},
    }


def _in_the_makers_spelling(keys: ConfigKeys) -> ConfigKeys:
    values = dict(keys.values)
    values.update({old: keys.get(new) for new, old in _RESAVED_NAMES.items() if keys.has(new)})
    if not keys.has("max_position_embeddings"):
        values["max_position_embeddings"] = keys.get("model_max_length")
    if ORIGINAL not in values["architectures"]:  # transformers fixes these, and may not write them
        values.setdefault("no_kda_lora", True)
        values.setdefault("gated_attention_proj_granularity_type", "head_wise")
        values.setdefault("moe_shared_expert_intermediate_size", keys.get("moe_intermediate_size"))
    return ConfigKeys(values, keys.origin)


def _limits(keys: ConfigKeys, key: str) -> tuple[float, ...]:
    values = keys.get(key, [])
    if not isinstance(values, list) or not all(
        value is None or (is_number(value) and value >= 0) for value in values
    ):
        keys.refuse(key, "null or a list of numbers, none negative")
    return tuple(float(value or 0) for value in values)


def _mla_layers(keys: ConfigKeys) -> tuple[bool, ...]:
    if listed := listed_attention_layers(keys):
        return listed
    layers = keys.integer("num_hidden_layers", most=MAX_LAYERS)
    group = keys.integer("layer_group_size")
    grouped = layers // group * group  # a trailing incomplete group is all MLA
    return tuple((layer + 1) % group == 0 or layer >= grouped for layer in range(layers))


def _kda_lower_bound(keys: ConfigKeys) -> float | None:
    bound = keys.values.get("kda_lower_bound", "missing")
    if bound is not None and not (is_number(bound) and bound < 0):
        keys.refuse("kda_lower_bound", "a negative number, or null for the unbounded gate")
    # Runtimes disagree on which of the two keys picks the gate law, so they must agree.
    if keys.has("kda_safe_gate") and keys.flag("kda_safe_gate") != (bound is not None):
        wanted = json.dumps(bound is not None)
        keys.refuse("kda_safe_gate", f"{wanted} when `kda_lower_bound` is {json.dumps(bound)}")
    return None if bound is None else float(bound)


def _dsa(keys: ConfigKeys) -> Dsa | None:
    if (values := keys.get("dsa_config", False)) is False:
        return None
    if not isinstance(values, dict):
        keys.refuse("dsa_config", "null or an object")
    dsa = ConfigKeys(values, f"{keys.origin}, in dsa_config")
    is_mla = _mla_layers(keys) + (True,) * keys.integer("num_nextn_predict_layers", 0, least=0)
    allowed = [number for number, mla in enumerate(is_mla, 1) if mla]
    name = next(filter(dsa.has, _DSA_LAYER_KEYS), "layers")
    layers = dsa.get(name, allowed)
    if not isinstance(layers, list) or any(x not in allowed for x in layers):
        dsa.refuse(name, f"a list of MLA layers, counted from 1: any of {allowed}")
    pool, budget = dsa.integer("index_kpool", 1), dsa.integer("index_topk", 2048)
    if _MAX_POOL % pool:
        dsa.refuse("index_kpool", f"a power of two up to {_MAX_POOL}")
    if budget % pool:
        dsa.refuse("index_topk", f"a multiple of `index_kpool` ({pool})")
    if not dsa.get("index_kpool_always_select_tail", True):
        dsa.refuse("index_kpool_always_select_tail", "true")
    heads, width = dsa.integer("index_n_heads", 32), dsa.integer("index_head_dim", 128)
    return Dsa(tuple(sorted({int(x) - 1 for x in layers})), heads, width, budget, pool)


def check_routing(config: BailingConfig, keys: ConfigKeys) -> None:
    """Refuses groups of experts from which the router could not choose."""
    experts = config.num_experts
    if experts % config.n_group or experts < 2 * config.n_group:
        keys.refuse("n_group", f"a divisor of the {experts} experts that leaves 2 or more a group")
    if config.topk_group > config.n_group:
        keys.refuse("topk_group", f"at most `n_group` ({config.n_group})")
    candidates = config.topk_group * experts // config.n_group
    if config.num_experts_per_tok > candidates:
        keys.refuse("num_experts_per_tok", f"at most {candidates}, the experts in the kept groups")
