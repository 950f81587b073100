"""Loads a model, with every cheap check made before the long work starts."""

import logging
import math
from dataclasses import replace

import jax
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ling_jax.checkpoint.location import Location
from ling_jax.checkpoint.memory import check_memory
from ling_jax.checkpoint.shards import find_tensors
from ling_jax.checkpoint.weights import check_tensors, load_weights, weight_bytes
from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.model import Ling
from ling_jax.modules.step import CacheSize

logger = logging.getLogger(__name__)
SMALLEST_WITH_PROGRESS = 2**26  # bytes; less than this loads at once


def load_model(location: Location, config: Config, ops: Operations, cache: CacheSize) -> Ling:
    model = Ling(config, ops)
    shapes = jax.tree.leaves(model.cache_shapes(cache))
    cache_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)
    check_memory(location.name, weight_bytes(model), cache_bytes)

    location.fetch_weights()
    tensors = find_tensors(location.folder)
    mtp = f"model.layers.{config.num_hidden_layers}."
    if config.num_nextn_predict_layers and not any(name.startswith(mtp) for name in tensors):
        logger.warning("%s has no tensors for its MTP layer, so it loads without.", location.name)
        model = Ling(replace(config, num_nextn_predict_layers=0), ops)
    check_tensors(model, tensors, location.name)
    size = weight_bytes(model, tensors)
    check_memory(location.name, size, cache_bytes)  # float32 tensors may stay float32

    columns = "Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    quiet = size < SMALLEST_WITH_PROGRESS
    with Progress(*columns, console=Console(stderr=True), disable=quiet) as progress:
        task = progress.add_task("", total=size)
        load_weights(model, tensors, lambda loaded: progress.advance(task, loaded))
    return model
