"""How Qwen3.5's checkpoints name and fuse their tensors, and which ones text does not need."""

from collections.abc import Mapping

from flax import nnx

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import text_settings
from ling_jax.models.family import AttributePath, Fusion, Shape
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.qwen3_next import tensors as qwen3_next
from ling_jax.modules import GatedDeltaNet

RENAMES = qwen3_next.RENAMES | {f"{x}_proj": f"in_proj_{x}" for x in "zba"}
_TEXT = "model.language_model."
_TOWER = "model.visual."


class Qwen35Tensors(qwen3_next.Qwen3NextTensors):
    def name(self, path: AttributePath, model: CausalLM) -> str:
        """transformers reads these names into the whole model, and into its text model alone."""
        name = super().name(path, model)
        return _TEXT + name.removeprefix("model.") if name.startswith("model.") else name

    def alternative(self, name: str) -> str:
        """A text model that was saved alone may have no prefix of its own."""
        return name.replace(_TEXT, "model.")

    def fusions(self, module: nnx.Module, model: CausalLM) -> tuple[Fusion, ...]:
        if not isinstance(module, GatedDeltaNet):
            return ()
        return Fusion("in_proj_qkv", ("q_proj", "k_proj", "v_proj")), qwen3_next.CONVOLUTION

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        return *super().skipped_prefixes(model), _TOWER

    def skipped_tensors(self, model: CausalLM) -> Mapping[str, Shape]:
        settings = text_settings(model.config.source)
        mtp = super().skipped_tensors(model) if settings.get("mtp_num_hidden_layers") else {}
        vision = settings.get("vision_config")
        tower = _tower(ConfigKeys(vision, "vision_config")) if isinstance(vision, dict) else {}
        return {**mtp, **tower}


def _tower(keys: ConfigKeys) -> dict[str, Shape]:
    """Lists the vision tower's tensors. Each but the position embedding has a bias."""
    width = keys.integer("hidden_size")
    mlp = keys.integer("intermediate_size")
    side = keys.integer("patch_size")
    patch = keys.integer("in_channels"), keys.integer("temporal_patch_size"), side, side
    merged = width * keys.integer("spatial_merge_size") ** 2
    block: dict[str, Shape] = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.linear_fc1": (mlp, width),
        "mlp.linear_fc2": (width, mlp),
    }
    modules: dict[str, Shape] = {
        "patch_embed.proj": (width, *patch),
        **{f"blocks.{n}.{x}": block[x] for n in range(keys.integer("depth")) for x in block},
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (keys.integer("out_hidden_size"), merged),
    }
    return {
        **{f"{_TOWER}{module}.weight": shape for module, shape in modules.items()},
        **{f"{_TOWER}{module}.bias": shape[:1] for module, shape in modules.items()},
        f"{_TOWER}pos_embed.weight": (keys.integer("num_position_embeddings"), width),
    }
