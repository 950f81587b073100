"""How Ling's vision models name the tensors of their tower. The others are named as Ling-3.0's."""

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath
from ling_jax.models.ling3.tensors import LingTensors

_PROJECTOR = {"projector_in": "linear_proj.0", "projector_out": "linear_proj.2"}
_TOWER = {
    "vision": "model.visual",
    "patch_embed": "patch_embed.proj",
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "attention_out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp_in": "mlp.linear_fc1",
    "mlp_out": "mlp.linear_fc2",
    "final_norm": "merger.norm",
}


class LingVLTensors(LingTensors):
    def name(self, path: AttributePath, model: CausalLM) -> str:
        match path:
            case ("vision", module, parameter) if module in _PROJECTOR:
                return f"{_PROJECTOR[module]}.{parameter}"
            case ("vision", *_):
                return ".".join(_TOWER.get(part, part) for part in path)
        return super().name(path, model)
