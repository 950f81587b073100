"""How Ling-3.0's checkpoints name their tensors, and which ones its releases quantise."""

from collections.abc import Collection
from dataclasses import replace
from typing import cast

from ling_jax.errors import LingError
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, TensorNames
from ling_jax.models.ling3.config import LingConfig

_QUANTISED_PROJECTIONS = {f"{x}_proj" for x in "q k v f g o gate up down eh".split()} | {"dense"}


class LingTensors(TensorNames):
    def alternative(self, name: str) -> str:
        # transformers saves KDA's output projection under MLA's name for it.
        renamed = name.replace("attention.o_proj", "attention.dense")
        return renamed.replace("attention.indexer", "self_attn.indexer")

    def fit_config(self, config: LingConfig, stored: Collection[str], origin: str) -> LingConfig:
        """The MTP layer may go without an indexer, and then its attention is dense."""
        if not config.dsa:
            return config
        numbers = (name.split(".")[2] for name in stored if ".indexer." in name)
        indexed = {int(layer) for layer in numbers if layer.isdecimal()}
        if config.dsa.layers and not indexed:
            raise LingError(
                f"{origin} has a `dsa_config`, but no indexer among its weights. Sparse attention "
                "needs a trained one, and Ling-3.0 has none. Remove `dsa_config` from config.json."
            )
        layers = tuple(n for n in config.dsa.layers if n < config.num_hidden_layers or n in indexed)
        if missing := set(layers) - indexed:
            raise LingError(
                f"{origin} has no indexer for layer {min(missing) + 1}, counted from 1. If its "
                "download is whole, set `layers` in `dsa_config` to "
                f"{sorted(n + 1 for n in indexed)}."
            )
        return replace(config, dsa=replace(config.dsa, layers=layers))

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        """The INT4 release packs the routed experts alone, and the others most projections too."""
        if "experts" in path:
            return True
        module = path[-2]
        if release == "int4" or module not in _QUANTISED_PROJECTIONS:
            return False
        # MLA's gate is never quantised, though it has the same name as KDA's.
        config = cast(LingConfig, model.config)
        is_mla = path[0] == "mtp" or config.mla_layers[int(path[1])]
        return not (is_mla and module == "g_proj")
