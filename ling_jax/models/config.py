"""The settings that every family's config has, and how they are read from config.json."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from pydantic import JsonValue

from ling_jax.errors import LingError
from ling_jax.files import JsonObject, parse_json
from ling_jax.models.keys import ConfigKeys, is_whole
from ling_jax.modules.rope import LinearScaling, Llama3Scaling, Scaling, Yarn

MAX_LAYERS = 1024
MAX_VOCABULARY = 2**22
MAX_EXPERTS = 16384
MAX_CONTEXT = 2**24  # so that float32 holds every position
OWN_QUANTISATION = "ling-jax"  # the method that `convert` declares
MODELSLIM = "ascend"  # as vllm-ascend calls it
FP8_BLOCK = (128, 128)
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")  # though `rope_scaling` may hold them
_OUTER_KEYS = ("architectures", "quantization_config", "tie_word_embeddings")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The base of each family's config. Fields keep the names that they have in config.json.

    Attributes:
        num_nextn_predict_layers: 1 if there is a multi-token prediction (MTP) layer, or else 0.
        skips_mtp: The family is published with an MTP layer, which is not loaded.
        image_token_id: The placeholder for an image's features, if there is a vision tower.
        quantisation: The method that the checkpoint declares.
        family: The name of the family that read it.
        source: The JSON object that it was read from.
    """

    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    rope_theta: float
    rope_scaling: Scaling | None
    quantisation: str | None
    fp8_block: tuple[int, int]
    num_nextn_predict_layers: int = 0
    skips_mtp: bool = False
    image_token_id: int | None = None
    family: str = ""
    source: JsonObject = field(default_factory=dict, compare=False, repr=False)

    @property
    def why_no_mtp(self) -> str:
        """What follows the model's name, in the refusal of anything that needs an MTP layer."""
        if self.skips_mtp:
            return f"has no MTP layer here ({self.family}'s is skipped, for want of a reference)"
        return "has no MTP layer"

    @property
    def takes_images(self) -> bool:
        return self.image_token_id is not None

    @property
    def yarn(self) -> Yarn | None:
        return self.rope_scaling if isinstance(self.rope_scaling, Yarn) else None

    @property
    def context_length(self) -> int:
        """The most tokens that the model can take. YaRN stretches that by its factor."""
        yarn = self.yarn
        stretched = yarn.factor * yarn.original_max_position_embeddings if yarn else 0
        return int(min(max(self.max_position_embeddings, stretched), MAX_CONTEXT))


def text_settings(raw: JsonObject) -> JsonObject:
    """Returns a config with the keys of its `text_config`, if it has one, at the top level.

    They win over those that are there, except for the keys that describe the whole checkpoint.
    """
    text = raw.get("text_config")
    if not isinstance(text, dict):
        return raw
    outer = {key: value for key, value in raw.items() if key != "text_config"}
    inner = {key: value for key, value in text.items() if value is not None or key not in outer}
    return outer | inner | {key: outer[key] for key in _OUTER_KEYS if outer.get(key)}


def with_settings(raw: JsonObject, **changes: JsonValue) -> dict[str, JsonValue]:
    """Returns a config with some keys changed, in its `text_config` too. None removes a key."""
    changed = {key: value for key, value in raw.items() if key not in changes}
    changed |= {key: value for key, value in changes.items() if value is not None}
    if isinstance(text := raw.get("text_config"), dict):
        changed["text_config"] = with_settings(text, **changes)
    return changed


def common_fields(
    keys: ConfigKeys,
    *,
    rope_theta: float | None = 10000.0,
    rope_types: Sequence[str] = ("yarn", "llama3", "linear"),
) -> dict[str, Any]:
    """Reads the fields of ModelConfig, as keywords for a family's own subclass.

    Args:
        rope_theta: The default, or None if the config must give it.
        rope_types: The RoPE scalings that the family's layers define.
    """
    keys = _with_rope_at_top_level(keys)
    theta = keys.positive("rope_theta", rope_theta)
    if theta <= 1:
        keys.refuse("rope_theta", "above 1")
    quantisation, fp8_block = _quantisation(keys)
    return {
        "vocab_size": keys.integer("vocab_size", most=MAX_VOCABULARY),
        "hidden_size": keys.integer("hidden_size"),
        "max_position_embeddings": keys.integer("max_position_embeddings", 32768),
        "rms_norm_eps": keys.positive("rms_norm_eps", 1e-6),
        "tie_word_embeddings": keys.flag("tie_word_embeddings"),
        "eos_token_ids": keys.token_ids("eos_token_id"),
        "rope_theta": theta,
        "rope_scaling": _rope_scaling(keys, rope_types),
        "quantisation": quantisation,
        "fp8_block": fp8_block,
    }


def listed_attention_layers(keys: ConfigKeys) -> tuple[bool, ...]:
    """Says of each layer whether `layer_types` gives it full attention. It is empty without one."""
    if not keys.has("layer_types"):
        return ()
    layers = keys.integer("num_hidden_layers", most=MAX_LAYERS)
    kinds = keys.get("layer_types")
    known = "full_attention", "linear_attention"
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in known for x in kinds):
        keys.refuse("layer_types", f"a list of {layers} entries, each {' or '.join(known)}")
    return tuple(kind == "full_attention" for kind in kinds)


def rotary_width(keys: ConfigKeys, head_dim: int, default_factor: float) -> int:
    """Returns how many of a head's channels are rotated. transformers 5 says so beside theta."""
    key = "partial_rotary_factor"
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := keys.get(name), dict) and key in rope:
            keys = ConfigKeys(rope, f"{keys.origin}, in {name}")
            break
    width = int(head_dim * min(keys.positive(key, default_factor), 2))
    if width % 2 or not 2 <= width <= head_dim:
        keys.refuse(key, f"a share that gives an even number of a head's {head_dim} channels")
    return width


def with_rope_scaling(raw: JsonObject, scaling: JsonObject | str | None) -> JsonObject:
    """Puts the user's `rope_scaling`, an object or its JSON, in place of a config's own."""
    if scaling is None:
        return raw
    given = parse_json(scaling, "rope_scaling") if isinstance(scaling, str) else scaling
    if not (isinstance(given, Mapping) and {"rope_type", "type"} & set(given)):
        raise LingError(
            f"rope_scaling is {scaling!r:.60}. Give an object with a type, such as "
            '{"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 131072}.'
        )
    own = text_settings(raw).get("rope_scaling")
    kept = {key: own[key] for key in _NOT_SCALING if key in own} if isinstance(own, dict) else {}
    return with_settings(raw, rope_scaling={**kept, **given})


def _gives_theta(rope: JsonValue) -> TypeGuard[dict[str, JsonValue]]:
    return isinstance(rope, dict) and "rope_theta" in rope


def _with_rope_at_top_level(keys: ConfigKeys) -> ConfigKeys:
    """transformers 5 writes `rope_parameters`. A `rope_scaling` beside it overrides that."""
    values = dict(keys.values)
    for rope in (keys.get("rope_parameters"), keys.get("rope_scaling")):
        if rope not in (None, {}):
            values["rope_scaling"] = rope
        if _gives_theta(rope):
            values["rope_theta"] = rope["rope_theta"]
    return ConfigKeys(values, keys.origin)


def _rope_scaling(keys: ConfigKeys, rope_types: Sequence[str]) -> Scaling | None:
    scaling = keys.get("rope_scaling", {})
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else "?"
    if kind == "default" or (kind is None and "factor" not in scaling):
        return None
    if kind not in rope_types:
        types = " or ".join(map(json.dumps, ("default", *rope_types)))
        keys.refuse("rope_scaling", f"null, or an object of type {types}")
    inner = ConfigKeys(scaling, f"{keys.origin}, in rope_scaling").with_defaults(
        original_max_position_embeddings=keys.get("max_position_embeddings", 32768)
    )
    if inner.positive("factor") < 1:
        inner.refuse("factor", "1 or more")
    return _SCALINGS[str(kind)](inner)


def _yarn(keys: ConfigKeys) -> Yarn:
    keys.require({"truncate": True}, "the only form of YaRN that is implemented")
    return Yarn(
        factor=keys.positive("factor"),
        original_max_position_embeddings=keys.integer("original_max_position_embeddings"),
        beta_fast=keys.positive("beta_fast", 32.0),
        beta_slow=keys.positive("beta_slow", 1.0),
        attention_factor=keys.positive_or_none("attention_factor"),
        mscale=keys.positive_or_none("mscale"),
        mscale_all_dim=keys.positive_or_none("mscale_all_dim"),
    )


def _deepseek_yarn(keys: ConfigKeys) -> Yarn:
    """This is vLLM's and SGLang's name for YaRN. There, `mscale` counts even when it is alone."""
    keys.require({"attn_factor": 1, "extrapolation_factor": 1}, "since no other is implemented")
    yarn = _yarn(keys)
    amplitude = yarn.temperature(yarn.mscale or 1) / yarn.temperature(yarn.mscale_all_dim or 0)
    return replace(yarn, attention_factor=amplitude)


def _llama3(keys: ConfigKeys) -> Llama3Scaling:
    low = keys.positive("low_freq_factor")
    high = keys.positive("high_freq_factor")
    if high <= low:
        keys.refuse("high_freq_factor", f"above `low_freq_factor` ({low:g})")
    original = keys.integer("original_max_position_embeddings")
    return Llama3Scaling(keys.positive("factor"), original, low, high)


_SCALINGS: dict[str, Callable[[ConfigKeys], Scaling]] = {
    "yarn": _yarn,
    "deepseek_yarn": _deepseek_yarn,
    "llama3": _llama3,
    "linear": lambda keys: LinearScaling(keys.positive("factor")),
}


def _quantisation(keys: ConfigKeys) -> tuple[str | None, tuple[int, int]]:
    """Returns the declared method, and FP8's block. A tensor's companions say its own format."""
    if not (values := keys.get("quantization_config")):
        return None, FP8_BLOCK
    if not isinstance(values, dict):
        keys.refuse("quantization_config", "an object")
    inner = ConfigKeys(values, f"{keys.origin}: quantization_config")
    if "model_quant_type" in values:  # a copy of ModelSlim's description
        return MODELSLIM, FP8_BLOCK
    method = inner.choice("quant_method", "fp8", "compressed-tensors", MODELSLIM, OWN_QUANTISATION)
    if method == OWN_QUANTISATION and inner.get("format") not in (1, 2):
        inner.refuse("format", "1 or 2 for this version. Upgrade ling-jax")
    block = inner.get("weight_block_size", FP8_BLOCK)
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not (is_pair and all(is_whole(side) and side >= 1 for side in block)):
        inner.refuse("weight_block_size", "two whole numbers")
    return method, (int(block[0]), int(block[1]))
