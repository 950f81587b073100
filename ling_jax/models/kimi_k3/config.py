"""Kimi K3's config.json, whose `text_config` is Kimi-Linear's."""

from ling_jax.models.keys import ConfigKeys
from ling_jax.models.kimi_linear import config as kimi_linear

K3 = "KimiK3ForConditionalGeneration"
K31 = "KimiK31ForConditionalGeneration"


def parse_config(keys: ConfigKeys) -> kimi_linear.KimiConfig:
    if K31 in keys.get("architectures") and not keys.has("dsa_config"):
        keys.refuse("dsa_config", "an object, since K3.1's attention is sparse")
    return kimi_linear.parse_config(keys.with_defaults(hidden_act="situ"))
