"""Reads the folders of Huawei's ModelSlim quantiser, by renaming to compressed-tensors' terms.

The format is the one that msmodelslim's AscendV1 saver writes and vllm-ascend loads. A description
file gives each tensor's kind of quantisation, and config.json says nothing of it.
"""

import logging
import math
from functools import cache, partial
from pathlib import Path

import numpy as np

from ling_jax.checkpoint.compressed_tensors import Schemes
from ling_jax.checkpoint.formats import InputScheme
from ling_jax.checkpoint.stored import DerivedTensor, StoredTensor, Tensors
from ling_jax.checkpoint.w8a8 import INPUT_SCALE, INPUT_ZERO_POINT
from ling_jax.errors import LingError
from ling_jax.files import read_json_object

logger = logging.getLogger(__name__)
_SCHEMES = {
    "W8A8": InputScheme(is_static=True, is_symmetric=False),
    "W8A8_DYNAMIC": InputScheme(),
    "W8A8_MIX": InputScheme(),  # static only on a server that does nothing but decode
    "W8A16": None,
}
_STATIC_PARTS = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_CACHE_KINDS = ("C8", "FAQuant")
_CACHE_PARTS = (".kv_cache_scale", ".kv_cache_offset")
# These change the activations at run time, and the description calls them FLOAT or omits them.
_RUN_TIME_PARTS = {
    ".div.mul_scale": "unfused smoothing",
    ".heads_rotation": "online QuaRot",
    ".kronecker_rotation_m": "online QuaRot",
}


def translate(description: Path, tensors: Tensors) -> tuple[dict[str, StoredTensor], Schemes]:
    """Returns the tensors under compressed-tensors' names, and each module's scheme."""
    kinds = read_json_object(description)
    found = _without_cache_scales(tensors, {name: str(kinds.get(name)) for name in tensors})
    schemes = {}
    for name, tensor in list(found.items()):
        kind = str(kinds.get(name, "FLOAT"))
        module, _, part = name.rpartition(".")
        _check_supported(tensor, kind)
        if module.endswith("norm.module"):  # older savers write each smoothed norm twice
            del found[name]
        elif kind != "FLOAT" and part == "weight":
            schemes[module] = _SCHEMES[kind]
            _translate_matrix(module, kind, found)
    return found, schemes.get


def _without_cache_scales(tensors: Tensors, kinds: dict[str, str]) -> dict[str, StoredTensor]:
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if kinds[name] not in _CACHE_KINDS and not name.endswith(_CACHE_PARTS)
    }
    if len(kept) < len(tensors):
        logger.warning(
            "ModelSlim's scales for attention and its cache are not used: both stay floats."
        )
    return kept


def _check_supported(tensor: StoredTensor, kind: str) -> None:
    found = next((x for ending, x in _RUN_TIME_PARTS.items() if tensor.name.endswith(ending)), kind)
    if found != "FLOAT" and found not in _SCHEMES:
        raise LingError(
            f"{tensor.where} is of ModelSlim's {found:.40}, which is not supported. Use a "
            f"checkpoint with only FLOAT, {', '.join(_SCHEMES)}."
        )


def _translate_matrix(module: str, kind: str, tensors: dict[str, StoredTensor]) -> None:
    """Replaces the tensors of one quantised module, in place."""
    weight = tensors[f"{module}.weight"]
    if weight.dtype != "I8" or len(weight.shape) != 2:
        raise LingError(
            f"{weight.where} is {weight.dtype}{list(weight.shape)}, but ModelSlim's {kind} is an "
            "int8 matrix. Check that the description belongs to these weights."
        )
    for part in _STATIC_PARTS if kind == "W8A8" else ["weight_scale"]:
        if f"{module}.{part}" not in tensors:
            raise LingError(
                f"{weight.where} is ModelSlim's {kind}, but there is no tensor {module}.{part}. "
                "Check that the download is whole."
            )
    offset = tensors.pop(f"{module}.weight_offset", None)
    if offset and offset.read_flat().any():
        raise LingError(
            f"{offset.where} is not zero, and asymmetric weights are not supported. Quantise "
            "the model again with symmetric ones."
        )
    static = [tensors.pop(f"{module}.{part}", None) for part in _STATIC_PARTS]
    if kind == "W8A8":
        tensors |= _static_tensors(module, weight, *filter(None, static))


def _static_tensors(
    module: str,
    weight: StoredTensor,
    input_scale: StoredTensor,
    input_offset: StoredTensor,
    deq_scale: StoredTensor,
    quant_bias: StoredTensor,
) -> dict[str, StoredTensor]:
    """Takes apart `(q @ weight.T + quant_bias) * deq_scale`, so that any layout can split it.

    `deq_scale` is the product of both scales. `quant_bias` holds the layer's bias, less the input's
    offset times the sum of each row.
    """
    outputs = weight.shape[0]
    sizes = (input_scale, 1), (input_offset, 1), (deq_scale, outputs), (quant_bias, outputs)
    for tensor, size in sizes:
        if math.prod(tensor.shape) != size:
            raise LingError(
                f"{tensor.where} has shape {list(tensor.shape)}, but ModelSlim's W8A8 needs "
                f"[{size}]. Check that the description belongs to these weights."
            )

    def weight_scale() -> np.ndarray:
        scales: np.ndarray = _read_deq_scale(deq_scale) / np.float32(input_scale.read_flat()[0])
        return scales

    @cache
    def bias() -> np.ndarray:
        weight.check_bytes()
        row_sums = weight.read((slice(None),) * 2).sum(1, np.int32)
        # The saver rounds this product to float32 too.
        correction = row_sums.astype(np.float32) * np.float32(input_offset.read_flat()[0])
        steps = quant_bias.read_flat() + correction.astype(np.float64)
        values: np.ndarray = steps * _read_deq_scale(deq_scale)
        return values

    derived = partial(DerivedTensor, path=weight.path, dtype="F32")
    scales = derived(f"{module}.weight_scale", shape=(outputs, 1), compute=weight_scale)
    biases = derived(f"{module}.bias", shape=(outputs,), compute=bias)
    return {
        module + INPUT_SCALE: input_scale,
        module + INPUT_ZERO_POINT: input_offset,
        scales.name: scales,
        biases.name: biases,
    }


def _read_deq_scale(tensor: StoredTensor) -> np.ndarray:
    """For a float16 model, each is an int64 whose low half is the bits of a float32."""
    values = tensor.read_flat()
    if tensor.dtype == "I64":
        return values.astype(np.uint32).view(np.float32)
    return values.astype(np.float32)
