"""Writes a Ling or Llama checkpoint as a bfloat16 GGUF file, for prompts of token ids."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ling_jax import LingError
from ling_jax.checkpoint.shards import find_tensors
from ling_jax.checkpoint.stored import Tensors
from ling_jax.models.config import ModelConfig
from ling_jax.models.ling3.config import LingConfig
from ling_jax.models.llama.config import LlamaConfig
from ling_jax.models.registry import read_config

NamedArrays = Iterator[tuple[str, np.ndarray]]

# GGUF's name for each module of a layer, and for those outside the layers.
_LLAMA_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
_LING_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attention.dense": "attn_output",
    "attention.o_proj": "attn_output",
    **{f"attention.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "q_a", "q_b")},
    **{f"attention.{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
    **{f"attention.{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")},
    "attention.f_proj": "ssm_f_a",
    "attention.g_proj": "ssm_g_a",
    "attention.b_proj": "ssm_beta",
    "attention.o_norm": "ssm_norm",
    "attention.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}
_OUTER_NAMES = {
    "model.word_embeddings": "token_embd",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}


def write_gguf(checkpoint: Path, path: Path, with_tokenizer: bool = False) -> None:
    import gguf

    config = read_config(checkpoint / "config.json")
    stored = find_tensors(checkpoint)
    if isinstance(config, LingConfig):
        architecture = "bailingmoe3"
        metadata = _ling_metadata(config)
        layers = _ling_layers(stored, config)
    elif type(config) is LlamaConfig and _is_plain(config):
        architecture = "llama"
        metadata = _llama_metadata(config)
        layers = _llama_layers(stored, config)
    else:
        raise LingError(
            f"{checkpoint} cannot be written as GGUF. Give Ling-3.0, or a Llama with no biases "
            "and no RoPE scaling."
        )
    unfinished = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(unfinished, architecture, use_temp_file=True)
    writer.add_uint32("general.file_type", gguf.LlamaFileType.MOSTLY_BF16)
    if with_tokenizer:  # llama.cpp's server needs the tokens' text, which must be byte-level BPE
        tokens, _, kinds = zip(*gguf.BpeVocab(checkpoint).all_tokens(), strict=True)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)
    else:
        writer.add_tokenizer_model("none")
    adders: dict[type, Callable[..., None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in (_common_metadata(config) | metadata).items():
        adders[type(value)](f"{architecture}.{key}", value)
    for name, values in chain(_outer_tensors(stored), layers):
        if values.ndim == 1 or any(x in name for x in ("conv1d", "ssm_a", "gate_inp")):
            writer.add_tensor(name, values.astype(np.float32))
        else:
            bits = np.ascontiguousarray(values, jnp.bfloat16).view(np.uint16)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def _read(stored: Tensors, name: str) -> np.ndarray:
    return stored[name].read((slice(None),) * len(stored[name].shape))


def _outer_tensors(stored: Tensors) -> NamedArrays:
    for ours, theirs in _OUTER_NAMES.items():
        if f"{ours}.weight" in stored:
            yield f"{theirs}.weight", _read(stored, f"{ours}.weight")


def _common_metadata(config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_theta),
    }


def _is_plain(config: LlamaConfig) -> bool:
    return not (config.attention_bias or config.mlp_bias or config.rope_scaling)


def _llama_metadata(config: LlamaConfig) -> dict[str, Any]:
    return {
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
    }


def _llama_layers(stored: Tensors, config: LlamaConfig) -> NamedArrays:
    for layer in range(config.num_hidden_layers):
        for module, name in _LLAMA_NAMES.items():
            values = _read(stored, f"model.layers.{layer}.{module}.weight")
            if name in ("attn_q", "attn_k"):  # llama.cpp's RoPE pairs adjacent channels
                pattern = "(head member pair) input -> (head pair member) input"
                values = rearrange(values, pattern, member=2, pair=config.head_dim // 2)
            yield f"blk.{layer}.{name}.weight", values


def _ling_metadata(config: LingConfig) -> dict[str, Any]:
    return {
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": config.first_k_dense_replace,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [int(is_mla) for is_mla in config.mla_layers],
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.v_head_dim,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "ssm.conv_kernel": config.short_conv_kernel_size,
        "rope.dimension_count": config.qk_rope_head_dim,
        "kda.head_dim": config.head_dim,
        "kda.safe_gate": True,
        "kda.gate_lower_bound": config.kda_lower_bound,
        "expert_gating_func": 2,  # the sigmoid
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_size,
        "expert_shared_count": 1,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": True,
    }


def _ling_layers(stored: Tensors, config: LingConfig) -> NamedArrays:
    read = partial(_read, stored)
    for layer, is_mla in enumerate(config.mla_layers):
        ours, theirs = f"model.layers.{layer}.", f"blk.{layer}."
        modules = _LING_NAMES | ({"attention.g_proj": "attn_gate"} if is_mla else {})
        for module, name in modules.items():
            if f"{ours}{module}.weight" in stored:
                values = read(f"{ours}{module}.weight")
                yield f"{theirs}{name}.weight", values[None] if "conv1d" in name else values
        if is_mla:
            up = read(f"{ours}attention.kv_b_proj.weight")
            up = up.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = np.split(up, [config.qk_nope_head_dim], axis=1)
            yield f"{theirs}attn_k_b.weight", keys.swapaxes(1, 2)
            yield f"{theirs}attn_v_b.weight", values
        else:
            yield f"{theirs}ssm_a", np.exp(read(f"{ours}attention.A_log"))[:, None]
            yield f"{theirs}ssm_dt.bias", read(f"{ours}attention.dt_bias")
        if layer >= config.first_k_dense_replace:
            yield f"{theirs}exp_probs_b.bias", read(f"{ours}mlp.gate.expert_bias")
            for x in ("gate", "up", "down"):
                names = (
                    f"{ours}mlp.experts.{e}.{x}_proj.weight" for e in range(config.num_experts)
                )
                yield f"{theirs}ffn_{x}_exps.weight", np.stack(list(map(read, names)))
