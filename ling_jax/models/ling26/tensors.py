"""How Ling-2.6's checkpoints fuse their tensors, and which ones its releases quantise."""

from collections.abc import Mapping
from typing import cast

from flax import nnx

from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Fusion, Shape, TensorNames
from ling_jax.models.ling3.model import feed_forward
from ling_jax.models.ling26.config import Ling26Config
from ling_jax.models.ling26.model import mla
from ling_jax.modules import MTP, LightningAttention

_QKV = Fusion("query_key_value", ("q_proj", "k_proj", "v_proj"))


class Ling26Tensors(TensorNames):
    def fusions(self, module: nnx.Module, model: CausalLM) -> tuple[Fusion, ...]:
        return (_QKV,) if isinstance(module, LightningAttention) else ()

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        """Without a declared MTP layer, one more layer means that the config is another's."""
        return (self.name(("mtp",), model) + ".",) if model.config.skips_mtp else ()

    def skipped_tensors(self, model: CausalLM) -> Mapping[str, Shape]:
        config = cast(Ling26Config, model.config)

        def mtp(rngs: nnx.Rngs) -> nnx.Module:
            mlp = feed_forward(config, config.num_hidden_layers, rngs)
            return MTP(config.hidden_size, mla(config, rngs), mlp, rngs=rngs)

        return self.tensors_of(mtp, ("mtp",), model) if config.skips_mtp else {}

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        """The INT4 release packs the routed experts alone."""
        return release != "int4" or "experts" in path
