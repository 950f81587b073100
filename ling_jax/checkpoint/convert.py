"""Copies a checkpoint from one format to the other. No stored value changes."""

import math
import os
import shutil
from pathlib import Path
from typing import Literal, get_args

import jax
import numpy as np

from ling_jax.checkpoint.load import open_checkpoint, progress
from ling_jax.checkpoint.location import locate
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.orbax_read import MANIFEST_FILE, is_orbax
from ling_jax.checkpoint.shards import INDEX_FILE
from ling_jax.checkpoint.weights import read_parameter, stored_dtype
from ling_jax.checkpoint.write import new_folder, write_weights
from ling_jax.config import read_config
from ling_jax.errors import LingError
from ling_jax.kernels.operations import Operations
from ling_jax.model import extents
from sharding import Layout
from sharding.devices import make_mesh

Form = Literal["orbax", "hf"]
SHARD_BYTES = 2**30
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def convert_checkpoint(
    source: str | os.PathLike[str] | None, out: Path, to: str | None, layout: Layout
) -> Form:
    """Writes the form `to`, by default the other one. Orbax's chunks follow `layout`'s slices."""
    if to not in (None, *get_args(Form)):
        raise LingError(f"There is no format {to!r}. Choose {' or '.join(get_args(Form))}.")
    location = locate(source)
    form: Form = "hf" if to == "hf" or (to is None and is_orbax(location.folder)) else "orbax"
    if form == "hf" and layout.devices > 1:
        raise LingError("Hugging Face files are the same under every layout. Leave it out.")
    config = read_config(location.folder / "config.json")
    layout.check(extents(config))
    ops = Operations(layout=layout, mesh=make_mesh(layout))

    with new_folder(out) as folder:
        model, tensors = open_checkpoint(location, config, ops)
        dtypes = {p.name: stored_dtype(p, tensors) for p in parameters(model)}
        size = sum(math.prod(p.array.shape) * dtypes[p.name].itemsize for p in parameters(model))
        _check_room(out, size, shutil.disk_usage(folder).free)

        with progress("Converting", model) as advance:

            def read(parameter: Parameter) -> jax.Array:
                dtype = dtypes[parameter.name]
                with jax.enable_x64():  # or float64 would be narrowed
                    array = read_parameter(parameter, tensors, dtype, dtype)
                advance(parameter)
                return array

            if form == "hf":
                write_weights(model, folder, lambda p: np.asarray(read(p)), SHARD_BYTES)
            else:
                from ling_jax.checkpoint.orbax_write import write_orbax  # slow to import

                write_orbax(model, folder, read)
        # Last, so that what a killed run leaves behind has no config, and cannot be loaded.
        for file in filter(_travels, location.folder.iterdir()):
            shutil.copyfile(file, folder / file.name)
    return form


def _travels(file: Path) -> bool:
    """The config, the tokenizer, the licence and their like."""
    is_weights = file.suffix in _WEIGHT_SUFFIXES or file.name in (INDEX_FILE, MANIFEST_FILE)
    return file.is_file() and not is_weights


def _check_room(out: Path, size: int, free: int) -> None:
    if size > free:
        raise LingError(
            f"{out} needs {size / 2**30:,.1f} GiB, but its disk has {free / 2**30:,.1f} GiB free. "
            "Choose a folder on another."
        )
