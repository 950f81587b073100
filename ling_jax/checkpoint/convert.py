"""Copies a checkpoint from one format to the other. Only quantising changes a value."""

import logging
import math
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from ling_jax.checkpoint.declaration import declaration
from ling_jax.checkpoint.load import open_checkpoint, progress
from ling_jax.checkpoint.location import locate
from ling_jax.checkpoint.names import Parameter, part_name, stored_parameters
from ling_jax.checkpoint.orbax_read import MANIFEST_FILE, is_orbax
from ling_jax.checkpoint.packed import CentredInt4, PackedTensor, packed_size
from ling_jax.checkpoint.quantise import resolve_width
from ling_jax.checkpoint.shards import INDEX_FILE, MODELSLIM_DESCRIPTION, MODELSLIM_INDEX
from ling_jax.checkpoint.stored import Tensors
from ling_jax.checkpoint.weights import common_packing, read_parameter, stored_dtype, stored_tensors
from ling_jax.checkpoint.write import write_weights
from ling_jax.errors import LingError
from ling_jax.files import new_folder, read_json_object, write_json
from ling_jax.models.abstract import abstract_model, extents
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.registry import family_of, read_config
from sharding import Layout
from sharding.devices import make_mesh

logger = logging.getLogger(__name__)
CheckpointFormat = Literal["orbax", "hf"]
SHARD_BYTES = 2**30
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def convert_checkpoint(
    source: str | os.PathLike[str] | None,
    out: Path,
    to: str | None,
    layout: Layout,
    quantize: str | None = None,
) -> CheckpointFormat:
    """Writes a checkpoint in the format `to`, by default the other one, and returns that format.

    Orbax's chunks are cut along the slices of `layout`.
    """
    formats = get_args(CheckpointFormat)
    if to not in (None, *formats):
        raise LingError(f"There is no format {to!r}. Choose {' or '.join(formats)}.")
    width = resolve_width(quantize)
    location = locate(source)
    is_to_hf = to == "hf" or (to is None and is_orbax(location.folder))
    target: CheckpointFormat = "hf" if is_to_hf else "orbax"
    if target == "hf" and layout.devices > 1:
        raise LingError("Hugging Face files are the same under every layout. Leave it out.")
    config = read_config(location.folder / "config.json")
    layout.check(extents(config))
    described = abstract_model(config, layout=layout, mesh=make_mesh(layout))

    with new_folder(out) as folder:
        model, tensors = open_checkpoint(location, described, width)
        if skipped := family_of(config).tensors.skipped_prefixes(model):
            logger.warning("Any tensors named %s* are not used, or copied.", "* or ".join(skipped))
        size = sum(_size(parameter, tensors) for parameter in stored_parameters(model))
        _check_disk_space(out, size, shutil.disk_usage(folder).free)
        with progress("Converting", model) as advance:
            _write(model, tensors, target, folder, advance)
        # The config is copied last, so that what a killed run leaves behind cannot be loaded.
        for file in filter(_is_copied, location.folder.iterdir()):
            shutil.copyfile(file, folder / file.name)
        is_widened = any(isinstance(tensor, CentredInt4) for tensor in tensors.values())
        if width or is_widened or location.modelslim_description:
            raw = read_json_object(folder / "config.json")
            declared = declaration(model, tensors, width)
            write_json(folder / "config.json", raw | {"quantization_config": declared})
    return target


def _write(
    model: CausalLM,
    tensors: Tensors,
    target: CheckpointFormat,
    folder: Path,
    advance: Callable[[Parameter], None],
) -> None:
    """Writes the model's tensors into `folder`, reading one parameter at a time."""

    def read(parameter: Parameter) -> dict[str, Any]:
        advance(parameter)
        stored = stored_tensors(parameter, tensors)
        if not common_packing(parameter, tensors):
            with jax.enable_x64():  # or float64 would be narrowed
                return {"": read_parameter(parameter, tensors, stored_dtype(parameter, tensors))}
        published = [cast(PackedTensor, tensor).published_parts() for tensor in stored]
        if stored[0].shape == parameter.shape:
            return published[0]
        return {suffix: np.stack([parts[suffix] for parts in published]) for suffix in published[0]}

    if target == "hf":
        write_weights(model, folder, lambda parameter: jax.device_get(read(parameter)), SHARD_BYTES)
        return
    from ling_jax.checkpoint.orbax_write import write_orbax  # slow to import

    waiting: dict[str, Any] = {}  # the other parts of the parameter that was read last

    def take(parameter: Parameter, name: str) -> jax.Array:
        if name not in waiting:
            parts = read(parameter).items()
            waiting.update({part_name(parameter.name, suffix): x for suffix, x in parts})
        with jax.enable_x64():
            return jnp.asarray(waiting.pop(name))

    arrays = {}
    for parameter in stored_parameters(model):
        packed = common_packing(parameter, tensors)
        for suffix in packed.published_suffixes() if packed else [""]:
            name = part_name(parameter.name, suffix)
            arrays[name] = partial(take, parameter, name)
    write_orbax(model, folder, arrays)


def _size(parameter: Parameter, tensors: Tensors) -> int:
    """Returns the bytes that a parameter will take on disk."""
    if packed := common_packing(parameter, tensors):
        return packed_size(parameter.shape, packed)
    return math.prod(parameter.shape) * stored_dtype(parameter, tensors).itemsize


def _is_copied(file: Path) -> bool:
    """Returns whether a file is copied as it is: the config, tokenizer, licence and so on."""
    listings = INDEX_FILE, MANIFEST_FILE, MODELSLIM_DESCRIPTION, MODELSLIM_INDEX
    is_weights = file.suffix in _WEIGHT_SUFFIXES or any(map(file.match, listings))
    return file.is_file() and not is_weights


def _check_disk_space(out: Path, size: int, free: int) -> None:
    """Refuses a checkpoint of `size` bytes that the disk cannot hold."""
    if size > free:
        raise LingError(
            f"{out} needs {size / 2**30:,.1f} GiB, but its disk has {free / 2**30:,.1f} GiB free. "
            "Choose a folder on another."
        )
