"""Kimi-Linear's config.json. Kimi K3's `text_config` is one too, with more of its options set."""

from dataclasses import dataclass

from pydantic import JsonValue

from ling_jax.files import JsonObject
from ling_jax.models.config import MAX_EXPERTS, MAX_LAYERS, ModelConfig, common_fields
from ling_jax.models.keys import ConfigKeys, is_number, is_whole
from ling_jax.modules import Routing, Situ, SwiGlu

# Keys that describe fixed behaviour: any other value would be a different model.
_FIXED: JsonObject = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "attention_bias": False,
    "mlp_bias": False,
}
_FIXED_IN_INDEXER: JsonObject = {
    "index_topk_freq": 1,
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_kpool": 1,
}

# The makers' keys, and what transformers may call them when it saves a config again.
_RESAVED_NAMES = {
    "max_position_embeddings": "model_max_length",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_DEFAULTS = {"rms_norm_eps": 1e-5, "moe_renormalize": True, "hidden_act": "silu"}


@dataclass(frozen=True)
class Kda:
    """The settings of the KDA layers, from `linear_attn_config`."""

    num_heads: int
    head_dim: int
    short_conv_kernel_size: int
    gate_lower_bound: float | None  # None is the unbounded softplus gate
    use_full_rank_gate: bool  # for the output gate alone: the decay stays low-rank


@dataclass(frozen=True)
class Dsa:
    """The settings of the indexer that each MLA layer has, from `dsa_config`."""

    index_num_heads: int
    index_head_dim: int
    index_topk: int


@dataclass(frozen=True, kw_only=True)
class KimiConfig(ModelConfig):
    """The settings of a Kimi text model."""

    mla_layers: tuple[bool, ...]  # for each layer: MLA, or else KDA
    moe_layers: tuple[bool, ...]  # for each layer: experts, or else a dense MLP
    attn_res_block_size: int | None  # None is the plain residual sum
    kda: Kda
    # MLA
    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    mla_use_output_gate: bool
    dsa: Dsa | None
    # Feed-forward
    activation: SwiGlu | Situ
    intermediate_size: int
    moe_intermediate_size: int
    num_experts: int
    num_experts_per_token: int
    num_shared_experts: int
    routing: Routing
    routed_expert_hidden_size: int | None
    latent_moe_use_norm: bool

    @property
    def num_hidden_layers(self) -> int:
        return len(self.mla_layers)


def parse_config(keys: ConfigKeys) -> KimiConfig:
    resaved = {own: keys.get(other) for own, other in _RESAVED_NAMES.items() if keys.has(other)}
    keys = keys.with_defaults(**resaved).with_defaults(**_DEFAULTS)
    keys.require(_FIXED, "the only value that Kimi's models define")
    heads = keys.integer("num_attention_heads")
    if keys.integer("num_key_value_heads", heads) != heads:
        keys.refuse("num_key_value_heads", f"equal to `num_attention_heads` ({heads})")
    mla_layers = _mla_layers(keys)
    return KimiConfig(
        **common_fields(keys, rope_types=()),
        skips_mtp=keys.integer("num_nextn_predict_layers", 0, least=0) > 0,
        mla_layers=mla_layers,
        moe_layers=_moe_layers(keys, len(mla_layers)),
        attn_res_block_size=_integer_or_none(keys, "attn_res_block_size"),
        kda=_kda(keys),
        num_attention_heads=heads,
        q_lora_rank=_integer_or_none(keys, "q_lora_rank"),
        kv_lora_rank=keys.integer("kv_lora_rank"),
        qk_nope_head_dim=keys.integer("qk_nope_head_dim"),
        qk_rope_head_dim=keys.integer("qk_rope_head_dim"),
        v_head_dim=keys.integer("v_head_dim"),
        mla_use_output_gate=keys.flag("mla_use_output_gate"),
        dsa=_dsa(keys, mla_layers),
        activation=_activation(keys),
        intermediate_size=keys.integer("intermediate_size"),
        moe_intermediate_size=keys.integer("moe_intermediate_size"),
        num_experts=keys.integer("num_experts", most=MAX_EXPERTS),
        num_experts_per_token=keys.integer("num_experts_per_token"),
        num_shared_experts=keys.integer("num_shared_experts", 0, least=0),
        routing=_routing(keys),
        routed_expert_hidden_size=_integer_or_none(keys, "routed_expert_hidden_size"),
        latent_moe_use_norm=keys.flag("latent_moe_use_norm"),
    )


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Keeps the heads, experts and routing, in two narrow layers: KDA and dense, MLA and MoE."""
    config = parse_config(ConfigKeys(raw, "config.json"))
    widths = ("hidden_size", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    indexer: JsonValue = {"index_num_heads": 4, "index_head_dim": 16, "index_topk": 16}
    return {
        **raw,
        **dict.fromkeys(widths, 16),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 4 * ranks),
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "linear_attn_config": {**vars(config.kda), "head_dim": 16},
        "q_lora_rank": config.q_lora_rank and 16,
        "routed_expert_hidden_size": config.routed_expert_hidden_size and 4 * ranks,
        "dsa_config": indexer if config.dsa else None,
    }


def _integer_or_none(keys: ConfigKeys, key: str) -> int | None:
    return keys.integer(key) if keys.has(key) else None


def _section(keys: ConfigKeys, key: str) -> ConfigKeys:
    values = keys.get(key, {})
    if not isinstance(values, dict):
        keys.refuse(key, "an object")
    return ConfigKeys(values, f"{keys.origin}, in {key}")


def _layer_numbers(keys: ConfigKeys, key: str, layers: int) -> set[int]:
    numbers = keys.get(key)
    if not isinstance(numbers, list) or not all(is_whole(n) and 1 <= n <= layers for n in numbers):
        keys.refuse(key, f"a list of layers, counted from 1 to {layers}")
    return {int(number) for number in numbers}


def _is_each_layer(keys: ConfigKeys, key: str, layers: int, kind: str, other: str) -> list[bool]:
    """Reads one of the lists, with a word for each layer, that transformers writes."""
    kinds = keys.get(key)
    is_whole_list = isinstance(kinds, list) and len(kinds) == layers
    if not is_whole_list or any(word not in (kind, other) for word in kinds):
        keys.refuse(key, f"a list of {layers} entries, each {kind} or {other}")
    return [word == kind for word in kinds]


def _mla_layers(keys: ConfigKeys) -> tuple[bool, ...]:
    layers = keys.integer("num_hidden_layers", most=MAX_LAYERS)
    if keys.has("layer_types"):
        kinds = "full_attention", "linear_attention"
        return tuple(_is_each_layer(keys, "layer_types", layers, *kinds))
    linear = _section(keys, "linear_attn_config")
    numbers = range(1, layers + 1)
    full = _layer_numbers(linear, "full_attn_layers", layers)
    if _layer_numbers(linear, "kda_layers", layers) != set(numbers) - full:
        linear.refuse("kda_layers", f"those from 1 to {layers} that are not in `full_attn_layers`")
    return tuple(number in full for number in numbers)


def _moe_layers(keys: ConfigKeys, layers: int) -> tuple[bool, ...]:
    if keys.has("mlp_layer_types"):
        return tuple(_is_each_layer(keys, "mlp_layer_types", layers, "sparse", "dense"))
    first = keys.integer("first_k_dense_replace", least=0)
    period = keys.integer("moe_layer_freq", 1)
    return tuple(layer >= first and layer % period == 0 for layer in range(layers))


def _kda(keys: ConfigKeys) -> Kda:
    linear = _section(keys, "linear_attn_config").with_defaults(
        num_heads=keys.get("linear_num_heads"),
        head_dim=keys.get("linear_head_dim"),
        short_conv_kernel_size=keys.get("linear_conv_kernel_dim"),
    )
    bound = linear.get("gate_lower_bound")
    if bound is not None and not (is_number(bound) and bound < 0):
        linear.refuse("gate_lower_bound", "a negative number, or null for the unbounded gate")
    return Kda(
        num_heads=linear.integer("num_heads"),
        head_dim=linear.integer("head_dim"),
        short_conv_kernel_size=linear.integer("short_conv_kernel_size", least=2, most=64),
        gate_lower_bound=None if bound is None else float(bound),
        use_full_rank_gate=linear.flag("use_full_rank_gate"),
    )


def _dsa(keys: ConfigKeys, mla_layers: tuple[bool, ...]) -> Dsa | None:
    if not keys.has("dsa_config"):
        return None
    if not keys.has("q_lora_rank"):
        keys.refuse("q_lora_rank", "set, since the indexer of `dsa_config` reads that latent")
    full = [number for number, is_mla in enumerate(mla_layers, 1) if is_mla]
    dsa = _section(keys, "dsa_config").with_defaults(dsa_layers=full)
    dsa.require(_FIXED_IN_INDEXER, "the only value that Kimi's indexer defines")
    if _layer_numbers(dsa, "dsa_layers", len(mla_layers)) != set(full):
        dsa.refuse("dsa_layers", "equal to `full_attn_layers`")
    return Dsa(*map(dsa.integer, ("index_num_heads", "index_head_dim", "index_topk")))


def _activation(keys: ConfigKeys) -> SwiGlu | Situ:
    if keys.choice("hidden_act", "silu", "situ") == "silu":
        return SwiGlu()
    gate_cap = keys.positive("activation_situ_beta", 1.0)
    is_up_capped = keys.has("activation_situ_linear_beta")
    return Situ(gate_cap, keys.positive("activation_situ_linear_beta") if is_up_capped else None)


def _routing(keys: ConfigKeys) -> Routing:
    experts = keys.integer("num_experts")
    groups = keys.integer("num_expert_group", 1)
    if groups > 1:
        keys.require({"use_grouped_topk": True}, "since the experts are in groups")
        if experts % groups or experts < 2 * groups:
            keys.refuse("num_expert_group", f"a divisor of {experts} that leaves 2 or more a group")
    top_groups = keys.integer("topk_group", 1, most=groups)
    top_k = keys.integer("num_experts_per_token", most=experts // groups * top_groups)
    return Routing(
        score="sigmoid",
        use_bias=True,
        groups=groups,
        top_groups=top_groups,
        normalise=keys.flag("moe_renormalize") and top_k > 1,
        scale=keys.positive("routed_scaling_factor", 1.0),
    )
