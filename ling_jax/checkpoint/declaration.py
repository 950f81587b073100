"""The `quantization_config` of the checkpoints that this package writes.

Its own method has two formats. In the first, each matrix's tensors say all that there is to know.
In the second, `config_groups` says which int8 matrices quantise their inputs, as it does for
compressed-tensors, and a norm or a projection may have a bias that the config does not give it.
"""

from ling_jax.checkpoint.biases import has_added_biases
from ling_jax.checkpoint.compressed_tensors import describe_w8a8
from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.stored import Tensors
from ling_jax.checkpoint.weights import common_packing
from ling_jax.files import JsonObject
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import MODELSLIM, OWN_QUANTISATION, text_settings
from ling_jax.modules.parameters import Width

FORMAT_1: JsonObject = {"quant_method": OWN_QUANTISATION, "format": 1}
FORMAT_2: JsonObject = {"quant_method": OWN_QUANTISATION, "format": 2}
_COMPRESSED_TENSORS: JsonObject = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
}


def declares_biases(config: JsonObject) -> bool:
    """Returns whether a config.json allows biases that its family does not have."""
    declared = config.get("quantization_config")
    return isinstance(declared, dict) and all(declared.get(x) == y for x, y in FORMAT_2.items())


def declaration(model: CausalLM, tensors: Tensors, width: Width | None) -> JsonObject:
    """Returns the `quantization_config` for a model that is quantised or translated as it is read.

    Plain W8A8 is declared as compressed-tensors, which other engines load too.
    """
    declared = text_settings(model.config.source).get("quantization_config")
    if not isinstance(declared, dict) or model.config.quantisation == MODELSLIM:
        declared = {}
    packings = (common_packing(parameter, tensors) for parameter in parameters(model))
    formats = {packed.format for packed in packings if packed}
    has_biases = has_added_biases(model)
    chosen = {"width": width} if width else {}
    if "w8a8" not in formats and not has_biases:
        return {**declared, **FORMAT_1, **chosen}
    if formats == {"w8a8"} and not has_biases:
        return {**_COMPRESSED_TENSORS, **describe_w8a8(model, tensors)}
    return {**declared, **FORMAT_2, **chosen, **describe_w8a8(model, tensors)}
