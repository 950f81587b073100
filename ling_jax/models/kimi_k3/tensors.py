"""How Kimi K3's checkpoints differ from Kimi-Linear's."""

from typing import cast

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Shape
from ling_jax.models.kimi_k3.config import K3Config
from ling_jax.models.kimi_linear.config import KimiConfig
from ling_jax.models.kimi_linear.tensors import KimiTensors

_PROJECTOR = {"projector_in": "proj.0", "projector_out": "proj.2", "output_norm": "post_norm"}
_TOWER = {
    "vision": "vision_tower",
    "patch_embed": "patch_embed.proj",
    "pos_embed": "patch_embed.pos_emb",
    "blocks": "encoder.blocks",
    "attention_norm": "norm0",
    "qkv": "wqkv",
    "attention_out": "wo",
    "mlp_norm": "norm1",
    "mlp_in": "mlp.fc0",
    "mlp_out": "mlp.fc1",
    "final_norm": "encoder.final_layernorm",
}


class K3Tensors(KimiTensors):
    """The text model lies under `language_model`, beside a vision tower."""

    def name(self, path: AttributePath, model: CausalLM) -> str:
        match path:
            case ("vision", module, parameter) if module in _PROJECTOR:
                return f"mm_projector.{_PROJECTOR[module]}.{parameter}"
            case ("vision", *_):
                return ".".join(_TOWER.get(part, part) for part in path)
        return f"language_model.{super().name(path, model)}"

    def published_shape(self, path: AttributePath, shape: Shape, model: CausalLM) -> Shape:
        """`A_log` has a value for each head, and is then padded to a head's width."""
        if path[:2] == ("vision", "pos_embed"):
            return (*cast(K3Config, model.config).tower.table_shape, shape[-1])
        if path[-1] != "A_log":
            return shape
        kda = cast(KimiConfig, model.config).kda
        return (max(kda.num_heads, kda.head_dim),)

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        return path[0] != "vision" and super().is_quantised(path, model, release)
