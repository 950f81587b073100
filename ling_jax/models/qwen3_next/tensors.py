"""How Qwen3-Next's checkpoints name and fuse their tensors."""

from collections.abc import Mapping
from functools import partial
from typing import cast

from flax import nnx

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Fusion, Shape, TensorNames
from ling_jax.models.qwen3_next.config import Qwen3NextConfig
from ling_jax.models.qwen3_next.model import decoder_layer
from ling_jax.modules import GatedDeltaNet

RENAMES = {"mixer": "self_attn", "shared_experts": "shared_expert"}
CONVOLUTION = Fusion("conv1d", ("q_conv1d", "k_conv1d", "v_conv1d"))


class Qwen3NextTensors(TensorNames):
    def name(self, path: AttributePath, model: CausalLM) -> str:
        if path[0] == "mtp":
            return ".".join(self.renames.get(part, part) for part in path)
        name = super().name(path, model)
        config = cast(Qwen3NextConfig, model.config)
        is_linear = path[0] == "layers" and not config.attention_layers[int(path[1])]
        return name.replace(".self_attn.", ".linear_attn.") if is_linear else name

    def fusions(self, module: nnx.Module, model: CausalLM) -> tuple[Fusion, ...]:
        """The projections' rows go key head by key head, but the convolution's do not."""
        if not isinstance(module, GatedDeltaNet):
            return ()
        key_heads = cast(Qwen3NextConfig, model.config).linear_num_key_heads
        return (
            Fusion("in_proj_qkvz", ("q_proj", "k_proj", "v_proj", "z_proj"), groups=key_heads),
            Fusion("in_proj_ba", ("b_proj", "a_proj"), groups=key_heads),
            CONVOLUTION,
        )

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        return ("mtp.",)

    def skipped_tensors(self, model: CausalLM) -> Mapping[str, Shape]:
        """The MTP layer is an attention layer with the feed-forward of the last one."""
        config = cast(Qwen3NextConfig, model.config)
        hidden = config.hidden_size
        layer = partial(decoder_layer, config, len(model.layers) - 1, True)
        norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        return {
            **self.tensors_of(layer, ("mtp", "layers", "0"), model),
            **{f"mtp.{norm}.weight": (hidden,) for norm in norms},
            "mtp.fc.weight": (hidden, 2 * hidden),
        }

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        """The projections to the delta rule's two gates are too narrow for a block."""
        return path[-2] not in ("b_proj", "a_proj")
