"""Loads a model, with every cheap check made before the long work starts."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from ling_jax.checkpoint import orbax_read, shards
from ling_jax.checkpoint.location import Location
from ling_jax.checkpoint.memory import check_memory, local_bytes
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.packed import fold_companions
from ling_jax.checkpoint.quantise import Width, quantise_tensors
from ling_jax.checkpoint.stored import Tensors
from ling_jax.checkpoint.weights import check_tensors, describe_weights, load_weights
from ling_jax.config import Config
from ling_jax.errors import LingError
from ling_jax.kernels.operations import Operations
from ling_jax.model import Ling
from ling_jax.modules.step import CacheSize

logger = logging.getLogger(__name__)
SMALLEST_WITH_PROGRESS = 2**25  # values; fewer than this load at once


def load_model(
    location: Location,
    config: Config,
    ops: Operations,
    cache: CacheSize,
    width: Width | None = None,
) -> Ling:
    def check_fit(model: Ling, shrinking: int = 1) -> None:
        weights = local_bytes([parameter.variable.get_value() for parameter in parameters(model)])
        check_memory(location.name, weights // shrinking, local_bytes(model.cache_shapes(cache)))

    # Before any download, only the least that it could need is known.
    in_bfloat16 = Ling(config, ops)
    describe_weights(in_bfloat16)
    check_fit(in_bfloat16, 4 if config.quantisation or width else 1)
    model, tensors = open_checkpoint(location, config, ops, width)
    check_fit(model)
    with progress("Loading weights", model) as advance:
        load_weights(model, tensors, advance)
    return model


def open_checkpoint(
    location: Location, config: Config, ops: Operations, width: Width | None = None
) -> tuple[Ling, Tensors]:
    """The model, with its weights described but not read, and the tensors that will fill it."""
    location.fetch_weights()
    reader = orbax_read if orbax_read.is_orbax(location.folder) else shards
    tensors = fold_companions(reader.find_tensors(location.folder), config.fp8_block)
    tensors = quantise_tensors(tensors, width) if width else tensors
    mtp = f"model.layers.{config.num_hidden_layers}."
    if config.num_nextn_predict_layers and not any(name.startswith(mtp) for name in tensors):
        logger.warning("%s has no tensors for its MTP layer, so it loads without.", location.name)
        config = replace(config, num_nextn_predict_layers=0)
    model = Ling(_with_stored_indexers(config, tensors, location.name), ops)
    check_tensors(model, tensors, location.name)
    describe_weights(model, tensors)
    return model, tensors


def _with_stored_indexers(config: Config, tensors: Tensors, origin: str) -> Config:
    """The MTP layer may go without one, and then it is dense."""
    if not config.dsa:
        return config
    named = (name.split(".")[2] for name in tensors if ".indexer." in name)
    stored = {int(layer) for layer in named if layer.isdecimal()}
    if config.dsa.layers and not stored:
        raise LingError(
            f"{origin} has a `dsa_config`, but no indexer among its weights. Sparse attention "
            "needs a trained one, and Ling-3.0 has none. Remove `dsa_config` from config.json."
        )
    layers = tuple(n for n in config.dsa.layers if n < config.num_hidden_layers or n in stored)
    if missing := set(layers) - stored:
        raise LingError(
            f"{origin} has no indexer for layer {min(missing) + 1}, counted from 1. If its "
            f"download is whole, set `layers` in `dsa_config` to {sorted(n + 1 for n in stored)}."
        )
    return replace(config, dsa=replace(config.dsa, layers=layers))


@contextmanager
def progress(label: str, model: Ling) -> Iterator[Callable[[Parameter], None]]:
    """A bar on standard error, and the function that tells it of each finished parameter."""
    total = sum(math.prod(parameter.shape) for parameter in parameters(model))
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    quiet = total < SMALLEST_WITH_PROGRESS
    with Progress(*columns, console=Console(stderr=True), disable=quiet) as bar:
        task = bar.add_task("", total=total)
        yield lambda parameter: bar.advance(task, math.prod(parameter.shape))
