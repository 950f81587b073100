"""Counts the memory that weights take in the formats of the official releases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import Parameter
from ling_jax.models.causal_lm import CausalLM
from sharding.layout import Extent


@dataclass(frozen=True)
class Packing:
    """A quantisation that stores values of `bits`, with a scale for each block [out, in]."""

    bits: int
    block: tuple[int, int]
    scale_bytes: int


@dataclass(frozen=True)
class WeightFormat:
    """How a release packs the matrices that its family quantises. None leaves them in bfloat16."""

    name: str
    experts: Packing | None = None
    projections: Packing | None = None


_BLOCK_FP8 = Packing(8, (128, 128), 4)
_INT4 = Packing(4, (1, 32), 2)
_MXFP4 = Packing(4, (1, 32), 1)
FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat("bfloat16"),
        WeightFormat("fp8", _BLOCK_FP8, _BLOCK_FP8),
        WeightFormat("int4", _INT4, _INT4),
        WeightFormat("fp4", _MXFP4, _BLOCK_FP8),
    )
}


def packed_bytes(parameter: Parameter, model: CausalLM, weight_format: WeightFormat) -> int:
    """Returns a parameter's bytes on one rank. A block that ranks share has its scale on each."""
    if not (packing := _packing(parameter, model, weight_format)):
        return rank_bytes(parameter.array)
    shape = parameter.array.sharding.shard_shape(parameter.shape)
    blocks = (-(-size // side) for size, side in zip(shape[-2:], packing.block, strict=True))
    scales = math.prod((*shape[:-2], *blocks))
    return math.prod(shape) * packing.bits // 8 + scales * packing.scale_bytes


def block_extents(extents: Sequence[Extent], weight_format: WeightFormat) -> list[Extent]:
    """Returns the routed experts' quantised blocks, which a layout may not cut."""
    if not weight_format.experts:
        return []
    side = max(weight_format.experts.block)
    things = f"quantised blocks of {side} in an expert's width"
    return [Extent(x.axis, -(-x.count // side), things) for x in extents if x.axis == "expert_mlp"]


def _packing(parameter: Parameter, model: CausalLM, weight_format: WeightFormat) -> Packing | None:
    """Returns a parameter's quantisation, if any. The embedding and the head never have one."""
    if not parameter.usage or "vocab" in parameter.axes:
        return None
    if not parameter.naming.is_quantised(parameter.path, model, weight_format.name):
        return None
    return weight_format.experts if parameter.is_stack else weight_format.projections
