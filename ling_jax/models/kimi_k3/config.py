"""Kimi K3's config.json, whose `text_config` is Kimi-Linear's."""

from dataclasses import dataclass, replace

from ling_jax.files import JsonObject
from ling_jax.models.config import MAX_LAYERS
from ling_jax.models.keys import ConfigKeys
from ling_jax.models.kimi_linear import config as kimi_linear
from ling_jax.modules.vision import TowerShape

K3 = "KimiK3ForConditionalGeneration"
K31 = "KimiK31ForConditionalGeneration"

_TOWER_EPSILON = 2**-23  # the makers leave it to PyTorch, which takes float32's for any input
_FIXED_IN_TOWER = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True, kw_only=True)
class K3Config(kimi_linear.KimiConfig):
    """The settings of the text model, and of its vision tower."""

    tower: TowerShape
    projector_ln_eps: float


def parse_config(keys: ConfigKeys) -> kimi_linear.KimiConfig:
    """A config with no `vision_config` gives the text model alone."""
    if K31 in keys.get("architectures") and not keys.has("dsa_config"):
        keys.refuse("dsa_config", "an object, since K3.1's attention is sparse")
    text = kimi_linear.parse_config(keys.with_defaults(hidden_act="situ"))
    if not keys.has("vision_config"):
        return text
    vision = keys.section("vision_config")
    epsilon = vision.positive("projector_ln_eps", 1e-5)
    config = K3Config(**vars(text), tower=_tower(vision), projector_ln_eps=epsilon)
    placeholder = keys.integer("media_placeholder_token_id", least=0, most=text.vocab_size - 1)
    return replace(config, image_token_id=placeholder)


def shrink(raw: JsonObject, ranks: int) -> JsonObject:
    """Leaves out the tower, whose weights no layout splits."""
    return {**kimi_linear.shrink(raw, ranks), "vision_config": None}


def _tower(keys: ConfigKeys) -> TowerShape:
    keys.require(_FIXED_IN_TOWER, "the only value that is implemented")
    hidden = keys.integer("vt_hidden_size")
    heads = keys.integer("vt_num_attention_heads")
    width = keys.integer("qkv_hidden_size", hidden)
    if width % (4 * heads):
        keys.refuse("qkv_hidden_size", f"a multiple of 4 times the {heads} heads")
    down, across = keys.numbers("merge_kernel_size", 2, (2, 2), above=0)
    if down != across or down % 1:
        keys.refuse("merge_kernel_size", "two equal whole numbers")
    return TowerShape(
        depth=keys.integer("vt_num_hidden_layers", most=MAX_LAYERS),
        hidden_size=hidden,
        intermediate_size=keys.integer("vt_intermediate_size"),
        num_heads=heads,
        head_dim=width // heads,
        patch_size=keys.integer("patch_size", 14),
        merge_size=int(down),
        frames=None,
        table_shape=(keys.integer("init_pos_emb_height"), keys.integer("init_pos_emb_width")),
        aligns_corners=False,
        uses_layer_norm=False,
        epsilon=_TOWER_EPSILON,
        use_bias=False,
        interleaves_rope=True,
    )
