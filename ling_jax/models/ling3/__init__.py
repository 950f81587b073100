"""Ant Group's Ling-3.0: KDA and MLA layers, with a mixture of experts and an MTP layer."""

from pathlib import Path

from ling_jax.models.family import Family, Preset
from ling_jax.models.ling3.chat import CHAT_FORMAT
from ling_jax.models.ling3.config import ORIGINAL, RESAVED, parse_config, shrink
from ling_jax.models.ling3.model import Ling
from ling_jax.models.ling3.tensors import LingTensors


def _preset(name: str, has_vendor_recipe: bool) -> Preset:
    note = "The makers use YaRN only to reach 262,144 tokens. No 1M setting is official."
    path = Path(__file__).with_name(f"{name}.json")
    return Preset(f"inclusionAI/Ling-3.0-{name}", path, has_vendor_recipe, note)


FAMILY = Family(
    name="Ling-3.0",
    architectures=(ORIGINAL, RESAVED),
    parse_config=parse_config,
    build=Ling,
    tensors=LingTensors(
        renames={"embed_tokens": "word_embeddings", "mixer": "attention"},
        float32=("A_log", "dt_bias", "expert_bias"),
    ),
    chat_format=CHAT_FORMAT,
    presets={
        "flash": _preset("flash", has_vendor_recipe=True),
        "tiny": _preset("tiny", has_vendor_recipe=False),
    },
    shrink=shrink,
)
