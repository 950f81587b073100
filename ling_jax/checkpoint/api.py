"""Loads, creates and saves models as ordinary Flax modules."""

import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from ling_jax.checkpoint.biases import has_added_biases
from ling_jax.checkpoint.declaration import FORMAT_2
from ling_jax.checkpoint.load import load_checkpoint
from ling_jax.checkpoint.location import ASSET_FILES, find_config, locate
from ling_jax.checkpoint.memory import check_memory
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.checkpoint.weights import sharding_of
from ling_jax.checkpoint.write import Parts, as_published, joining, write_weights
from ling_jax.errors import LingError, as_ling_errors
from ling_jax.files import JsonObject, new_folder, write_json
from ling_jax.kernels.backend import check_backend, dtype_name, resolve_backend
from ling_jax.kernels.weight import Weight
from ling_jax.models.abstract import abstract_model, extents
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig, text_settings, with_settings
from ling_jax.models.registry import family_of, parse_config, read_config
from ling_jax.modules.base import configure
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.parameters import counting_rngs
from sharding import Layout, parse_layout
from sharding.devices import make_mesh

PathLike = str | os.PathLike[str]


@as_ling_errors()
def load_model(
    model: PathLike | None = None,
    dtype: DTypeLike = "float32",
    backend: str = "xla",
    layout: str | Layout | None = None,
) -> CausalLM:
    """Loads a checkpoint as a Flax NNX module.

    Args:
        model: A checkpoint's folder or hub id. None is the bundled demo model.
        dtype: `float32` or `bfloat16`, for the matrices and the operands of their products.
            Quantised matrices stay packed.
        backend: `xla`, `cpu`, `pallas`, `ascend` or `auto`. Only `xla` is differentiable.
        layout: As for `LLM`. The parameters are then sharded arrays. With `pp`, each stage is
            compiled by itself, so the model cannot be called under `jit`.
    """
    location = locate(model)
    config = read_config(location.folder / "config.json")
    described = _abstract_on_devices(config, backend, dtype, layout)
    no_caches = CacheSize(slots=0, pages=0)
    loaded = load_checkpoint(location, described, no_caches, trainable=described.backend == "xla")
    loaded.assets_folder = location.folder.resolve()
    return loaded


@as_ling_errors()
def create_model(
    config: PathLike | JsonObject,
    *,
    rngs: nnx.Rngs,
    dtype: DTypeLike = "float32",
    layout: str | Layout | None = None,
) -> CausalLM:
    """Creates a model with fresh float32 parameters, on the xla backend.

    Args:
        config: A config.json, its contents, a preset such as `tiny`, or a checkpoint's folder or
            hub id. No weights are read.
        dtype: `float32` or `bfloat16`, for the operands of the matrix products.
        layout: As for `LLM`. The parameters are then sharded arrays. Making `rngs` starts JAX, so
            on a CPU the devices must come from `JAX_NUM_CPU_DEVICES`.
    """
    if not isinstance(rngs, nnx.Rngs):
        raise LingError(f"rngs is {rngs!r:.40}. Give Flax's streams, as in rngs=nnx.Rngs(0).")
    if not isinstance(config, Mapping | str | os.PathLike):
        raise LingError(f"config is {config!r:.40}. Give a config.json, its contents or a preset.")
    if isinstance(config, Mapping):
        raw, origin, folder = dict(config), "The config", None
    else:
        found = find_config(os.fspath(config))
        raw, origin, folder = found.raw, os.fspath(config), found.folder
    raw = with_settings(raw, quantization_config=None)
    described = _abstract_on_devices(parse_config(raw, origin), "xla", dtype, layout)
    partitioning = described.partitioning
    is_abstract = isinstance(jnp.zeros(()), jax.core.Tracer)  # as under `nnx.eval_shape`
    if not is_abstract:
        values = sum(math.prod(parameter.shape) for parameter in parameters(described))
        check_memory(origin, weights=4 * values, caches=0)

    model = family_of(described.config).build(described.config, rngs=counting_rngs(rngs))
    configure(model, "xla", described.dtype, partitioning)
    model.assets_folder = folder and folder.resolve()
    if partitioning.layout.devices > 1:
        for parameter in parameters(model):
            parameter.fill(jax.device_put(parameter.array, sharding_of(model, parameter)))
    return model


def save_model(model: CausalLM, folder: PathLike, *, dtype: DTypeLike | None = None) -> None:
    """Writes a new checkpoint in the published layout, which `LLM` and transformers can load.

    The tokenizer and chat template go with it, if the model came from a folder that has them.
    Quantised matrices are written as their values.

    Args:
        dtype: `bfloat16` rounds the tensors to the types of a release. By default they are exact.
    """
    if not isinstance(model, CausalLM):
        raise LingError(f"save_model takes a model, not a {type(model).__name__}.")
    is_rounded = dtype is not None and dtype_name(dtype) == "bfloat16"
    is_exact_bfloat16 = dtype is None and model.embed_tokens.weight.as_weight().format == "bfloat16"

    def tensors(parameter: Parameter) -> Parts:
        values = _host_values(parameter)
        if is_rounded:
            return as_published(parameter, values)
        return {"": np.ascontiguousarray(values, None if dtype is None else DTYPES["F32"])}

    source = model.config.source
    stored_type = "bfloat16" if is_rounded or is_exact_bfloat16 else "float32"
    config = with_settings(
        source,
        tie_word_embeddings=model.config.tie_word_embeddings,
        quantization_config=dict(FORMAT_2) if has_added_biases(model) else None,
        **{key: stored_type for key in ("dtype", "torch_dtype") if key in text_settings(source)},
    )
    with new_folder(Path(folder).expanduser()) as staged:
        write_weights(model, staged, joining(tensors))
        write_json(staged / "config.json", config)
        for name in ASSET_FILES:
            if model.assets_folder and (model.assets_folder / name).is_file():
                shutil.copyfile(model.assets_folder / name, staged / name)


def _abstract_on_devices(
    config: ModelConfig, backend: str, dtype: DTypeLike, layout: str | Layout | None
) -> CausalLM:
    check_backend(backend)
    parsed = parse_layout(layout)
    parsed.check(extents(config))
    mesh = make_mesh(parsed) if parsed.devices > 1 else None
    chosen = resolve_backend(backend, parsed.partitioner)
    return abstract_model(config, chosen, dtype_name(dtype), parsed, mesh)


def _host_values(parameter: Parameter) -> np.ndarray:
    """Returns a parameter's values in the published order, gathered from its devices."""
    value = parameter.value
    if isinstance(parameter.array, jax.ShapeDtypeStruct):
        raise LingError(f"{parameter.name} is only a shape, so there is nothing to save.")
    if not isinstance(value, Weight):
        return np.asarray(value)
    if not value.in_panels:
        return np.asarray(value.dequantised())
    # Each device's slice was put in panels by itself.
    whole = None
    for device, index in value.data.sharding.devices_indices_map(parameter.shape).items():
        piece = np.asarray(_on_device(value, device).dequantised())
        whole = np.empty(parameter.shape, piece.dtype) if whole is None else whole
        whole[index] = piece
    return np.asarray(whole)


def _on_device(weight: Weight, device: jax.Device) -> Weight:
    def shard(x: jax.Array) -> jax.Array:
        return next(each.data for each in x.addressable_shards if each.device == device)

    return jax.tree.map(shard, weight)
