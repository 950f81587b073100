"""Qwen3.5's config.json.

A text token's three positions are equal, so `mrope_section` has no effect and is not read.
"""

from dataclasses import replace

from ling_jax.models.keys import ConfigKeys
from ling_jax.models.qwen3_next.config import Qwen3NextConfig, read_text_model

# Each as it is published, and as transformers saves its text model alone.
DENSE = "Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"
MOE = "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"

# Qwen3.5's layers do not read these keys of Qwen3-Next's, and always behave as if they said this.
_ALWAYS = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}


def parse_config(keys: ConfigKeys) -> Qwen3NextConfig:
    has_experts = any(name in MOE for name in keys.get("architectures"))
    return read_text_model(replace(keys, values={**keys.values, **_ALWAYS}), has_experts)
