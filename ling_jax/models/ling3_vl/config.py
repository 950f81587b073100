"""The config.json of Ling's vision models. Its `text_config` is Ling-3.0's."""

import math
from dataclasses import dataclass, replace

from ling_jax.files import JsonObject
from ling_jax.models.config import MAX_LAYERS
from ling_jax.models.keys import ConfigKeys, is_whole
from ling_jax.models.ling3 import config as ling3
from ling_jax.modules.vision import TowerShape

_TIME, _ROW, _COLUMN = range(3)
_FIXED_IN_TOWER = {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "disable_merger_proj": True,
}


@dataclass(frozen=True, kw_only=True)
class LingVLConfig(ling3.LingConfig):
    """The settings of a Ling-3.0 model, and of its vision tower."""

    tower: TowerShape


def parse_config(keys: ConfigKeys) -> ling3.LingConfig:
    """A config with no `vision_config` gives the text model alone."""
    text = ling3.parse_config(keys)
    if not keys.has("vision_config"):
        return text
    keys.require({"norm_query_embeds": False}, "the only value that is implemented")
    keys = keys.with_defaults(image_token_id=keys.get("image_patch_token"))
    return replace(
        LingVLConfig(**vars(text), tower=_tower(keys.section("vision_config"))),
        image_token_id=keys.integer("image_token_id", least=0, most=text.vocab_size - 1),
        rotary_axes=_rotary_axes(keys, text.qk_rope_head_dim // 2),
    )


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Leaves out the tower, whose weights no layout splits."""
    return {**ling3.shrink(raw, ranks), "vision_config": None}


def _rotary_axes(keys: ConfigKeys, pairs: int) -> tuple[int, ...]:
    """The fast pairs turn by row and by column in turn, and the slowest by time."""
    match keys.get("mrope_section"):
        case [time, rows, columns] if all(is_whole(n) and n >= 0 for n in (time, rows, columns)):
            if rows == columns and time + rows + columns == pairs:
                return (_ROW, _COLUMN) * int(rows) + (_TIME,) * int(time)
    keys.refuse("mrope_section", f"three counts that add up to {pairs}, the last two being equal")


def _tower(keys: ConfigKeys) -> TowerShape:
    keys.require(_FIXED_IN_TOWER, "the only value that is implemented")
    hidden = keys.integer("hidden_size")
    heads = keys.integer("num_heads")
    if hidden % (4 * heads):
        keys.refuse("hidden_size", f"a multiple of 4 times `num_heads` ({heads})")
    entries = keys.integer("num_position_embeddings")
    side = math.isqrt(entries)
    if side * side != entries:
        keys.refuse("num_position_embeddings", "a square number")
    return TowerShape(
        depth=keys.integer("depth", most=MAX_LAYERS),
        hidden_size=hidden,
        intermediate_size=keys.integer("intermediate_size"),
        num_heads=heads,
        head_dim=hidden // heads,
        patch_size=keys.integer("patch_size", 16),
        merge_size=keys.integer("spatial_merge_size", 2),
        frames=keys.integer("temporal_patch_size", 2),
        table_shape=(side, side),
        aligns_corners=True,
        uses_layer_norm=True,
        epsilon=1e-6,
        use_bias=True,
        interleaves_rope=False,
    )
