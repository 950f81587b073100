"""A checkpoint's config.json as a frozen dataclass."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ling_jax.errors import LingError
from ling_jax.files import parse_json, read_json_object

_ORIGINAL, _RESAVED = "BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"
_MAX_LAYERS, _MAX_EXPERTS = 1024, 16384
_MAX_POOL = 128  # so that no block crosses a page
_DSA_LAYER_KEYS = ("layers", "dsa_layers", "indexer_layers")
MAX_CONTEXT = 2**24  # so that float32 holds every position
OWN_QUANTISATION = "ling-jax"  # the method that `convert` declares
FP8_BLOCK = (128, 128)

# Names that transformers writes when it saves a config again. They win: it reuses `head_dim`
# for the rotary width.
_RESAVED_NAMES = {
    "linear_head_dim": "head_dim",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "moe_renormalize": "norm_topk_prob",
}

# Keys that describe fixed behaviour: any other value would be a different model.
_FIXED: dict[str, Any] = {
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
class Yarn:
    """YaRN's stretch of the rotary frequencies."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


@dataclass(frozen=True)
class Dsa:
    """Sparse attention's indexer, from `dsa_config`."""

    layers: tuple[int, ...]  # those that have one, counted from 0
    index_n_heads: int
    index_head_dim: int
    index_topk: int  # the budget, in tokens
    index_kpool: int  # the tokens in a block that shares one key


@dataclass(frozen=True)
class Config:
    """What decides the computation. Fields keep the names that they have in config.json."""

    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    mla_layers: tuple[bool, ...]  # for each layer of the main stack: MLA, or else KDA
    num_nextn_predict_layers: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    # KDA
    head_dim: int
    short_conv_kernel_size: int
    no_kda_lora: bool
    kda_lower_bound: float | None
    # MLA
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    gated_attention_proj_granularity_type: str | None
    use_qkv_bias: bool
    rope_theta: float
    yarn: Yarn | None
    dsa: Dsa | None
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

    quantisation: str | None  # the method that the checkpoint declares
    fp8_block: tuple[int, int]

    @property
    def num_hidden_layers(self) -> int:
        return len(self.mla_layers)

    @property
    def context_length(self) -> int:
        stretched = (
            self.yarn.factor * self.yarn.original_max_position_embeddings if self.yarn else 0
        )
        return int(min(max(self.max_position_embeddings, stretched), MAX_CONTEXT))

    def swiglu_limits(self, layer: int) -> tuple[float | None, float | None]:
        """The limits of a layer's routed and shared experts. Zero, or no entry, means none."""
        routed, shared = (
            (limits[layer] or None) if layer < len(limits) else None
            for limits in (self.expert_swiglu_limit_list, self.share_expert_swiglu_limit_list)
        )
        return routed, shared


def read_config(path: Path, rope_scaling: Mapping[str, Any] | str | None = None) -> Config:
    return with_rope_scaling(parse_config(read_json_object(path), str(path)), rope_scaling)


def with_rope_scaling(config: Config, scaling: Mapping[str, Any] | str | None) -> Config:
    """`scaling` is an object as in config.json, or its JSON. None leaves the config's own."""
    if scaling is None:
        return config
    given = parse_json(scaling, "rope_scaling") if isinstance(scaling, str) else scaling
    if not (isinstance(given, Mapping) and {"rope_type", "type"} & set(given)):
        raise LingError(
            f"rope_scaling is {scaling!r:.60}. Give an object with a type, such as "
            '{"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 131072}.'
        )
    values = {
        "rope_scaling": dict(given),
        "max_position_embeddings": config.max_position_embeddings,
    }
    keys = _Keys(given, "rope_scaling")
    if (theta := keys.positive("rope_theta", config.rope_theta)) <= 1:
        keys.refuse("rope_theta", "above 1")
    return replace(config, yarn=_yarn(_Keys(values, "The options")), rope_theta=theta)


def parse_config(raw: Mapping[str, Any], origin: str = "config.json") -> Config:
    """Checks every value that matters and ignores unknown keys."""
    keys = _Keys(_original_names(raw, origin), origin)
    _refuse_unsupported(keys)
    quantisation, fp8_block = _quantisation(keys)
    config = Config(
        vocab_size=keys.integer("vocab_size"),
        hidden_size=keys.integer("hidden_size"),
        num_attention_heads=keys.integer("num_attention_heads"),
        mla_layers=_mla_layers(keys),
        num_nextn_predict_layers=keys.integer("num_nextn_predict_layers", 0, least=0, most=1),
        max_position_embeddings=keys.integer("max_position_embeddings", 32768),
        rms_norm_eps=keys.positive("rms_norm_eps", 1e-6),
        tie_word_embeddings=keys.flag("tie_word_embeddings"),
        eos_token_ids=token_id_list(raw.get("eos_token_id"), origin),
        head_dim=keys.integer("head_dim"),
        short_conv_kernel_size=keys.integer("short_conv_kernel_size", least=2, most=64),
        no_kda_lora=keys.flag("no_kda_lora"),
        kda_lower_bound=_kda_lower_bound(keys),
        q_lora_rank=keys.integer("q_lora_rank") if keys.has("q_lora_rank") else None,
        kv_lora_rank=keys.integer("kv_lora_rank"),
        qk_nope_head_dim=keys.integer("qk_nope_head_dim"),
        qk_rope_head_dim=keys.integer("qk_rope_head_dim"),
        v_head_dim=keys.integer("v_head_dim"),
        gated_attention_proj_granularity_type=keys.choice(
            "gated_attention_proj_granularity_type", "head_wise", "element_wise", None
        ),
        use_qkv_bias=keys.flag("use_qkv_bias"),
        rope_theta=keys.positive("rope_theta"),
        yarn=_yarn(keys),
        dsa=_dsa(keys),
        first_k_dense_replace=keys.integer("first_k_dense_replace", least=0),
        intermediate_size=keys.integer("intermediate_size"),
        num_experts=keys.integer("num_experts", most=_MAX_EXPERTS),
        num_experts_per_tok=keys.integer("num_experts_per_tok"),
        n_group=keys.integer("n_group"),
        topk_group=keys.integer("topk_group"),
        moe_intermediate_size=keys.integer("moe_intermediate_size"),
        shared_expert_size=keys.integer("moe_shared_expert_intermediate_size")
        * keys.integer("num_shared_experts", 1, least=0),
        routed_scaling_factor=keys.positive("routed_scaling_factor"),
        expert_swiglu_limit_list=keys.limits("expert_swiglu_limit_list"),
        share_expert_swiglu_limit_list=keys.limits("share_expert_swiglu_limit_list"),
        quantisation=quantisation,
        fp8_block=fp8_block,
    )
    _check_consistency(config, keys)
    return config


def token_id_list(value: Any, origin: str) -> tuple[int, ...]:
    """An `eos_token_id` entry: null, one id or a list."""
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(_is_whole(token) and token >= 0 for token in ids):
        _Keys({"eos_token_id": value}, origin).refuse("eos_token_id", "an id or a list of ids")
    return tuple(int(token) for token in ids)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == math.floor(value)


@dataclass(frozen=True)
class _Keys:
    """Typed access to a JSON object, with errors that name the key."""

    values: Mapping[str, Any]
    origin: str

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = json.dumps(self.values[key], default=str)[:80] if key in self.values else "missing"
        raise LingError(f"{self.origin}: `{key}` is {found}, but it must be {wanted}.")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self.get(key, default)
        if not (_is_whole(value) and least <= value <= most):
            self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not (_is_number(value) and value > 0):
            self.refuse(key, "a positive number")
        return float(value)

    def positive_or_none(self, key: str) -> float | None:
        return self.positive(key) if self.get(key) else None

    def flag(self, key: str) -> bool:
        if self.get(key, False) not in (True, False):
            self.refuse(key, "true or false")
        return bool(self.get(key))

    def choice(self, key: str, *options: str | None) -> str | None:
        if key not in self.values or self.values[key] not in options:
            self.refuse(key, " or ".join(json.dumps(option) for option in options))
        return options[options.index(self.values[key])]

    def limits(self, key: str) -> tuple[float, ...]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(
            value is None or (_is_number(value) and value >= 0) for value in values
        ):
            self.refuse(key, "null or a list of numbers, none negative")
        return tuple(float(value or 0) for value in values)


def _original_names(raw: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The config in the makers' spelling, once its architecture is known to be Ling-3.0."""
    names = raw.get("architectures")
    if not isinstance(names, list) or not (_ORIGINAL in names or _RESAVED in names):
        raise LingError(
            f"{origin}: `architectures` is {json.dumps(names)}, but ling-jax runs only Ling-3.0 "
            f"({_ORIGINAL} or {_RESAVED}). Ling-2.6 has the same `model_type` and is a different "
            "model. Choose a Ling-3.0 checkpoint, such as inclusionAI/Ling-3.0-tiny."
        )
    values = dict(raw)
    values.update(
        {old: raw[new] for new, old in _RESAVED_NAMES.items() if raw.get(new) is not None}
    )
    if raw.get("max_position_embeddings") is None:
        values["max_position_embeddings"] = raw.get("model_max_length")
    # A `rope_scaling` beside `rope_parameters` is the user's own override.
    for rope in (raw.get("rope_parameters"), raw.get("rope_scaling")):
        if rope is not None:
            values["rope_scaling"] = rope
        if isinstance(rope, dict) and "rope_theta" in rope:
            values["rope_theta"] = rope["rope_theta"]
    if _ORIGINAL not in names:  # transformers hard-codes these, so it may not write them
        values.setdefault("no_kda_lora", True)
        values.setdefault("gated_attention_proj_granularity_type", "head_wise")
        values.setdefault("moe_shared_expert_intermediate_size", raw.get("moe_intermediate_size"))
    return values


def _refuse_unsupported(keys: _Keys) -> None:
    for key, value in _FIXED.items():
        if keys.get(key, value) != value:
            keys.refuse(key, f"{json.dumps(value)}, the only value that Ling-3.0 defines")


def _quantisation(keys: _Keys) -> tuple[str | None, tuple[int, int]]:
    """Its method, and FP8's block. Each tensor's own companions say what its format is."""
    if not (values := keys.get("quantization_config")):
        return None, FP8_BLOCK
    if not isinstance(values, dict):
        keys.refuse("quantization_config", "an object")
    inner = _Keys(values, f"{keys.origin}: quantization_config")
    method = inner.choice("quant_method", "fp8", "compressed-tensors", OWN_QUANTISATION)
    if method == OWN_QUANTISATION and inner.get("format") != 1:
        inner.refuse("format", "1 for this version. Upgrade ling-jax")
    block = inner.get("weight_block_size", FP8_BLOCK)
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not (is_pair and all(_is_whole(side) and side >= 1 for side in block)):
        inner.refuse("weight_block_size", "two whole numbers")
    return method, (int(block[0]), int(block[1]))


def _mla_layers(keys: _Keys) -> tuple[bool, ...]:
    layers = keys.integer("num_hidden_layers", most=_MAX_LAYERS)
    if keys.has("layer_types"):
        kinds, known = keys.get("layer_types"), ("full_attention", "linear_attention")
        if (
            not isinstance(kinds, list)
            or len(kinds) != layers
            or any(k not in known for k in kinds)
        ):
            keys.refuse("layer_types", f"a list of {layers} entries, each {' or '.join(known)}")
        return tuple(kind == "full_attention" for kind in kinds)
    group = keys.integer("layer_group_size")
    grouped = layers // group * group  # a trailing incomplete group is all MLA
    return tuple((layer + 1) % group == 0 or layer >= grouped for layer in range(layers))


def _kda_lower_bound(keys: _Keys) -> float | None:
    bound = keys.values.get("kda_lower_bound", "missing")
    if bound is not None and not (_is_number(bound) and bound < 0):
        keys.refuse("kda_lower_bound", "a negative number, or null for the unbounded gate")
    # Runtimes disagree on which of the two keys picks the gate law, so they must agree.
    if keys.has("kda_safe_gate") and keys.flag("kda_safe_gate") != (bound is not None):
        wanted = json.dumps(bound is not None)
        keys.refuse("kda_safe_gate", f"{wanted} when `kda_lower_bound` is {json.dumps(bound)}")
    return None if bound is None else float(bound)


def _yarn(keys: _Keys) -> Yarn | None:
    scaling = keys.get("rope_scaling", {})
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else "?"
    if kind == "default" or (kind is None and "factor" not in scaling):
        return None
    if kind != "yarn" or scaling.get("truncate") is False:
        keys.refuse("rope_scaling", 'null, or an object of type "default" or "yarn" (truncated)')
    yarn = _Keys(scaling, f"{keys.origin}, in rope_scaling")
    if yarn.positive("factor") < 1:
        yarn.refuse("factor", "1 or more")
    return Yarn(
        factor=yarn.positive("factor"),
        original_max_position_embeddings=yarn.integer(
            "original_max_position_embeddings", keys.get("max_position_embeddings")
        ),
        beta_fast=yarn.positive("beta_fast", 32.0),
        beta_slow=yarn.positive("beta_slow", 1.0),
        attention_factor=yarn.positive_or_none("attention_factor"),
        mscale=yarn.positive_or_none("mscale"),
        mscale_all_dim=yarn.positive_or_none("mscale_all_dim"),
    )


def _dsa(keys: _Keys) -> Dsa | None:
    if (values := keys.get("dsa_config", False)) is False:
        return None
    if not isinstance(values, dict):
        keys.refuse("dsa_config", "null or an object")
    dsa = _Keys(values, f"{keys.origin}, in dsa_config")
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


def _check_consistency(config: Config, keys: _Keys) -> None:
    heads, experts = config.num_attention_heads, config.num_experts
    if keys.integer("num_key_value_heads", heads) != heads:
        keys.refuse("num_key_value_heads", f"equal to `num_attention_heads` ({heads})")
    if config.qk_rope_head_dim % 2:
        keys.refuse("qk_rope_head_dim", "even")
    if config.rope_theta <= 1:
        keys.refuse("rope_theta", "above 1")
    if experts % config.n_group or experts < 2 * config.n_group:
        keys.refuse("n_group", f"a divisor of the {experts} experts that leaves 2 or more a group")
    if config.topk_group > config.n_group:
        keys.refuse("topk_group", f"at most `n_group` ({config.n_group})")
    candidates = config.topk_group * experts // config.n_group
    if config.num_experts_per_tok > candidates:
        keys.refuse("num_experts_per_tok", f"at most {candidates}, the experts in the kept groups")
