"""How Kimi's checkpoints name and shape their tensors, and which ones its releases quantise."""

from typing import cast

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Shape, TensorNames
from ling_jax.models.kimi_linear.config import KimiConfig

# Each run of attributes whose spelling differs in a checkpoint, and that spelling.
_SPELLINGS = {
    ".mixer.": ".self_attn.",
    ".dense.": ".o_proj.",
    ".expert_bias": ".e_score_correction_bias",
    ".latent.": ".routed_expert_",
    "_res.": "_res_",
}
_EXPERT_MATRICES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class KimiTensors(TensorNames):
    """The tensors of Kimi-Linear, on which Kimi K3's are based."""

    def name(self, path: AttributePath, model: CausalLM) -> str:
        name = super().name(path, model)
        if path[0] == "layers" and cast(KimiConfig, model.config).moe_layers[int(path[1])]:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        for own, published in _SPELLINGS.items():
            name = name.replace(own, published)
        return name

    def expert_name(self, stack: str, expert: int) -> str:
        experts, _, projection = stack.rpartition(".")
        return f"{experts}.{expert}.{_EXPERT_MATRICES[projection]}.weight"

    def alternative(self, name: str) -> str:
        """Returns the name under which transformers may save a tensor again."""
        if ".block_sparse_moe." in name:
            return name.replace(".block_sparse_moe.", ".mlp.")
        return name.replace(".mlp.", ".block_sparse_moe.")

    def published_shape(self, path: AttributePath, shape: Shape, model: CausalLM) -> Shape:
        return (1, 1, *shape, 1) if path[-1] == "A_log" else shape

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        """No release has MTP layers. Any that a config declares would follow the stack."""
        if not model.config.skips_mtp:
            return ()
        stack = self.name(("embed_tokens",), model).replace("embed_tokens", "layers")
        return (f"{stack}.{len(model.layers)}.",)

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        """A 4-bit release packs the routed experts alone."""
        if release in ("int4", "fp4"):
            return "experts" in path
        return "indexer" not in path and path[-2] not in ("b_proj", "kv_b_proj", "proj")
