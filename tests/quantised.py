"""Quantised matrices and checkpoints, made here from the formats' published descriptions."""

import shutil

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import edit_json

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CONFIGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
}
CONFIGS["fp8-e8m0"] = CONFIGS["fp8"] | {"scale_fmt": "ue8m0"}
CONFIGS["fp4"] = CONFIGS["fp8"] | {"routed_experts_quant_method": "mxfp4"}
PROJECTIONS = {f"{x}_proj" for x in "q k v f g o gate up down eh".split()} | {"dense"}


def random_matrix(format, shape, seed=0, group=32, scale_dtype=jnp.bfloat16, whole_powers=False):
    """Its data, scales and block, and its values in float64. Those are about 1 / sqrt(inputs)."""
    random, size = np.random.default_rng(seed), shape[-1] ** -0.5
    if format in ("float32", "bfloat16"):
        data = (random.standard_normal(shape) * size).astype(jnp.dtype(format))
        return data, None, (1, 1), data.astype(np.float64)
    block = (128, 128) if format == "fp8" else (1, group)
    codes = random.integers(256 if format in ("fp8", "int8") else 16, size=shape).astype(np.uint8)
    if format == "fp8":
        codes[codes & 127 == 127] = 1  # those are NaN
    values = {
        "fp8": lambda: codes.view(jnp.float8_e4m3fn).astype(np.float64),
        "int8": lambda: codes.view(np.int8).astype(np.float64),
        "int4": lambda: codes - 8.0,
        "mxfp4": lambda: E2M1[codes & 7] * np.where(codes & 8, -1, 1),
    }[format]()
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    factors = random.uniform(0.5, 1.5, grid) * size / values.std()
    if format == "mxfp4" or whole_powers:
        exponents = np.round(np.log2(factors))
        factors, scales = 2**exponents, (exponents + 127).astype(np.uint8)
    else:
        factors = scales = factors.astype(np.float32 if format == "fp8" else scale_dtype)
    spread = np.float64(factors).repeat(block[0], -2).repeat(block[1], -1)
    values = np.float64(np.float32(values * spread[..., : shape[-2], : shape[-1]]))
    data = codes if format in ("fp8", "int8") else codes[..., ::2] | codes[..., 1::2] << 4
    return data, scales, block, values


def published(name, format, shape, seed, whole_powers=False):
    """A matrix's tensors by name, and its values."""
    data, scales, _, values = random_matrix(format, shape, seed, whole_powers=whole_powers)
    if format == "int4":
        parts = {"_packed": data.view(np.int32), "_scale": scales, "_shape": np.array(shape)}
    elif format == "mxfp4":
        parts = {"": data.view(np.int8), "_scale_inv": scales}
    else:
        held = scales.view(jnp.float8_e8m0fnu) if whole_powers else scales
        parts = {"": data.view(jnp.float8_e4m3fn), "_scale_inv": held}
    return {name + suffix: x for suffix, x in parts.items()}, np.float32(values)


def release_and_twin(source, release, folder):
    """A checkpoint with matrices as in an official `release`, and one with their plain values."""
    packed, plain = {}, load_file(source / "model.safetensors")
    for seed, (name, tensor) in enumerate(sorted(plain.items())):
        is_expert = ".experts." in name
        format = {"int4": "int4", "fp4": "mxfp4"}.get(release, "fp8") if is_expert else "fp8"
        if name.split(".")[-2] in PROJECTIONS and (is_expert or release != "int4"):
            parts, plain[name] = published(name, format, tensor.shape, seed, release == "fp8-e8m0")
            packed |= parts
        else:
            packed[name] = tensor
    for name, tensors in ((release, packed), ("twin", plain)):
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors")
    edit_json(folder / release / "config.json", quantization_config=CONFIGS[release])
    return folder / release, folder / "twin"
