"""Counts the memory that weights take in the formats of the official releases."""

from collections.abc import Sequence
from dataclasses import dataclass

from ling_jax.checkpoint.formats import FP8, INT4, MXFP4, W8A8, Quantisation
from ling_jax.checkpoint.memory import rank_bytes
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.quantise import format_for
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.checkpoint.weights import describe_packed
from ling_jax.models.causal_lm import CausalLM
from sharding.layout import Extent


@dataclass(frozen=True)
class WeightFormat:
    """How a release packs the matrices that its family quantises. None leaves them in bfloat16."""

    name: str
    experts: Quantisation | None = None
    projections: Quantisation | None = None


FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat("bfloat16"),
        WeightFormat("fp8", FP8, FP8),
        WeightFormat("int4", INT4, INT4),
        WeightFormat("fp4", MXFP4, FP8),
        WeightFormat("w8a8", W8A8, W8A8),
    )
}


def pack_weights(model: CausalLM, weight_format: WeightFormat) -> None:
    """Describes an abstract model's matrices as a loader would hold them in this format."""
    for parameter in parameters(model):
        packing = _packing(parameter, model, weight_format)
        if packing and parameter.usage and parameter.usage.multiplied:
            block = (1, parameter.shape[-1]) if packing is W8A8 else packing.block
            scale_dtype = DTYPES[packing.scale_dtypes[0]]
            parameter.fill(describe_packed(parameter.value, packing.format, block, scale_dtype))


def packed_bytes(parameter: Parameter, model: CausalLM, weight_format: WeightFormat) -> int:
    """Returns a parameter's bytes on one rank. A block that ranks share has its scale on each."""
    if not (packing := _packing(parameter, model, weight_format)):
        return rank_bytes(parameter.array)
    return packing.published_bytes(parameter.array.sharding.shard_shape(parameter.shape))


def block_extents(extents: Sequence[Extent], weight_format: WeightFormat) -> list[Extent]:
    """Returns the routed experts' quantised blocks, which a layout may not cut."""
    if not weight_format.experts or weight_format.experts is W8A8:  # any slice of a row will do
        return []
    side = max(weight_format.experts.block)
    things = f"quantised blocks of {side} in an expert's width"
    return [Extent(x.axis, -(-x.count // side), things) for x in extents if x.axis == "expert_mlp"]


def _packing(
    parameter: Parameter, model: CausalLM, weight_format: WeightFormat
) -> Quantisation | None:
    """Returns a parameter's quantisation, if any. The embedding and the head never have one."""
    if not parameter.usage or "vocab" in parameter.axes:
        return None
    if weight_format.projections is W8A8:  # no release has it, so it is what `convert` writes
        return W8A8 if format_for(parameter, "w8a8") else None
    if not parameter.naming.is_quantised(parameter.path, model, weight_format.name):
        return None
    return weight_format.experts if parameter.is_stack else weight_format.projections
