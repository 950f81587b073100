"""Ling-2.6's config.json."""

from dataclasses import dataclass

from ling_jax.models.config import rotary_width
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.ling3.config import FIXED, BailingConfig, bailing_fields, check_routing

# Ling-3.0's fixed keys, and those for what Ling-2.6 lacks.
_FIXED = {
    **FIXED,
    "linear_silu": False,
    "use_qkv_bias": False,
    "gated_attention_proj_granularity_type": None,
    "dsa_config": None,
}


@dataclass(frozen=True, kw_only=True)
class Ling26Config(BailingConfig):
    """The settings of a Ling-2.6 model. Those here are lightning attention's."""

    group_norm_size: int  # the number of groups, and not the size of one
    use_qk_norm: bool
    rotary_width: int


def parse_config(keys: ConfigKeys) -> Ling26Config:
    keys.require(_FIXED, "the only value that Ling-2.6 defines")
    keys = keys.with_defaults(
        head_dim=keys.integer("hidden_size") // keys.integer("num_attention_heads"),
        use_qk_norm=True,
        moe_shared_expert_intermediate_size=keys.get("moe_intermediate_size"),
    )
    config = Ling26Config(
        **bailing_fields(keys),
        skips_mtp=keys.integer("num_nextn_predict_layers", 0, least=0) > 0,
        group_norm_size=keys.integer("group_norm_size"),
        use_qk_norm=keys.flag("use_qk_norm"),
        rotary_width=rotary_width(keys, keys.integer("head_dim"), default_factor=0.5),
    )
    check_routing(config, keys)
    channels = config.num_attention_heads * config.head_dim
    if channels % config.group_norm_size:
        keys.refuse("group_norm_size", f"a number of groups that divides the {channels} channels")
    for key in ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"):
        if any(getattr(config, key)):
            keys.refuse(key, "absent, since Ling-2.6 has no SwiGLU limits")
    return config
