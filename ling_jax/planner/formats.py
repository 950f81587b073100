"""What the official checkpoint formats take in memory."""

import math
from dataclasses import dataclass

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import Parameter
from ling_jax.config import Config
from sharding.layout import Extent


@dataclass(frozen=True)
class Packing:
    """Values of `bits`, with a scale for each block [out, in] of them."""

    bits: int
    block: tuple[int, int]
    scale_bytes: int


@dataclass(frozen=True)
class WeightFormat:
    """None leaves matrices in bfloat16."""

    experts: Packing | None = None
    projections: Packing | None = None


_BLOCK_FP8 = Packing(8, (128, 128), 4)
FORMATS = {
    "bfloat16": WeightFormat(),
    "fp8": WeightFormat(_BLOCK_FP8, _BLOCK_FP8),
    "int4": WeightFormat(Packing(4, (1, 32), 2)),
    "fp4": WeightFormat(Packing(4, (1, 32), 1), _BLOCK_FP8),
}
# The projections that the releases quantise. MLA's gate is not one, though it has KDA's name.
_PROJECTIONS = {f"{x}_proj" for x in "q k v f g o gate up down eh".split()} | {"dense"}


def packed_bytes(parameter: Parameter, config: Config, weight_format: WeightFormat) -> int:
    """On one rank. A block that ranks share has its scale on each."""
    if not (packing := _packing(parameter, config, weight_format)):
        return rank_bytes(parameter.array)
    shape = parameter.array.sharding.shard_shape(parameter.shape)
    blocks = (-(-size // side) for size, side in zip(shape[-2:], packing.block, strict=True))
    scales = math.prod((*shape[:-2], *blocks))
    return math.prod(shape) * packing.bits // 8 + scales * packing.scale_bytes


def block_extents(config: Config, weight_format: WeightFormat) -> list[Extent]:
    """A layout may not cut the routed experts' blocks."""
    if not weight_format.experts:
        return []
    side = max(weight_format.experts.block)
    blocks = -(-config.moe_intermediate_size // side)
    return [Extent("expert_mlp", blocks, f"quantised blocks of {side} in an expert's width")]


def _packing(parameter: Parameter, config: Config, weight_format: WeightFormat) -> Packing | None:
    if parameter.axes[0] == "experts":
        return weight_format.experts
    *path, module, leaf = parameter.name.split(".")
    if module not in _PROJECTIONS or leaf != "weight":
        return None
    is_mla_gate = module == "g_proj" and (*config.mla_layers, True)[int(path[2])]
    return None if is_mla_gate else weight_format.projections
