"""Ling-3.0-flash-VL and Ling-3.2-air: Ling-3.0 with a vision tower and three-axis positions."""

from dataclasses import replace

from ling_jax.models import ling3
from ling_jax.models.ling3_vl.chat import CHAT_FORMAT
from ling_jax.models.ling3_vl.config import parse_config, shrink
from ling_jax.models.ling3_vl.images import read_processor
from ling_jax.models.ling3_vl.model import LingVL
from ling_jax.models.ling3_vl.tensors import LingVLTensors

FAMILY = replace(
    ling3.FAMILY,
    name="Ling-3.0-VL",
    architectures=("BailingMoeV3VLForConditionalGeneration",),
    parse_config=parse_config,
    build=LingVL,
    tensors=LingVLTensors(ling3.FAMILY.tensors.renames, ling3.FAMILY.tensors.float32),
    chat_format=CHAT_FORMAT,
    image_processor=read_processor,
    presets={},
    shrink=shrink,
)
