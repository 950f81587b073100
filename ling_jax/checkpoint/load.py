"""Loads a model, with every cheap check made before the long work starts."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from ling_jax.checkpoint import modelslim, orbax_read, shards
from ling_jax.checkpoint.biases import adopt_biases
from ling_jax.checkpoint.compressed_tensors import declared_schemes, with_quantised_inputs
from ling_jax.checkpoint.declaration import declares_biases
from ling_jax.checkpoint.location import Location
from ling_jax.checkpoint.memory import check_card_memory, check_memory, local_bytes, rank_bytes
from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.packed import fold_companions
from ling_jax.checkpoint.quantise import quantise_tensors
from ling_jax.checkpoint.spellings import in_one_spelling, tie_head
from ling_jax.checkpoint.stored import Tensors
from ling_jax.checkpoint.views import in_own_shapes
from ling_jax.checkpoint.weights import (
    check_tensors,
    describe_weights,
    load_weights,
    stored_name,
    weight_bytes,
)
from ling_jax.errors import LingError
from ling_jax.models.abstract import with_config
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig
from ling_jax.models.registry import family_of
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.parameters import Width

logger = logging.getLogger(__name__)
SMALLEST_WITH_PROGRESS = 2**25  # values; fewer than this load at once


def load_checkpoint(
    location: Location,
    described: CausalLM,
    cache: CacheSize,
    width: Width | None = None,
    trainable: bool = False,
    card_bytes: int | None = None,
) -> CausalLM:
    """Returns a model that runs as the abstract one does, with the checkpoint's weights.

    Args:
        cache: The caches that must fit in memory beside it.
        width: Quantises the float matrices as they are read.
        trainable: Holds float matrices in the model's own type, as `jax.grad` needs them.
        card_bytes: The free memory of each Ascend card, if the weights and caches will go to cards.
    """
    # Before any download, only a lower bound on the weights' size is known.
    least = with_config(described, described.config)
    describe_weights(least)
    is_quantised = least.config.quantisation or location.modelslim_description or width
    compression = 4 if is_quantised else 1  # from 16 bits to 4 at best
    check_fit(location.name, least, cache, card_bytes, compression)

    model, tensors = open_checkpoint(location, described, width, trainable)
    check_fit(location.name, model, cache, card_bytes)
    with progress("Loading weights", model) as advance:
        load_weights(model, tensors, advance)
    return model


def check_fit(
    name: str,
    model: CausalLM,
    cache: CacheSize,
    card_bytes: int | None = None,
    compression: int = 1,
) -> None:
    """Refuses an abstract model that would not fit in memory at 1 / `compression` of its size."""
    weights = [size // compression for size in weight_bytes(model)]
    caches = list(map(rank_bytes, model.cache_shapes_by_stage(cache)))
    if card_bytes is not None:
        fullest = max(zip(weights, caches, strict=True), key=sum)
        check_card_memory(name, *fullest, card_bytes)
        caches = [0] * len(caches)  # only the weights pass through the host
    partitioning = model.partitioning
    check_memory(name, local_bytes(weights, partitioning), local_bytes(caches, partitioning))


def open_checkpoint(
    location: Location, described: CausalLM, width: Width | None = None, trainable: bool = False
) -> tuple[CausalLM, Tensors]:
    """Returns the model with its weights described but not read, and the tensors to fill it."""
    source = described.config.source
    schemes = declared_schemes(source, f"{location.folder / 'config.json'}: quantization_config")
    location.fetch_weights()
    reader = orbax_read if orbax_read.is_orbax(location.folder) else shards
    skipped = family_of(described.config).tensors.skipped_prefixes(described)
    found = reader.find_tensors(location.folder)
    stored = {name: tensor for name, tensor in found.items() if not name.startswith(skipped)}
    if description := location.modelslim_description:
        stored, schemes = modelslim.translate(description, stored)
    elif any(name.endswith((".deq_scale", ".weight_offset")) for name in stored):
        raise LingError(
            f"{location.name} has ModelSlim's tensors, but no quant_model_description.json. Copy "
            "that file from the folder that ModelSlim wrote."
        )
    stored = fold_companions(stored, described.config.fp8_block)
    config, tensors = _fit_config(described, in_one_spelling(stored), location.name)
    model = with_config(described, config)
    tensors = with_quantised_inputs(model, in_own_shapes(model, tensors), schemes)
    if description or declares_biases(source):
        tensors = adopt_biases(model, tensors)
    check_tensors(model, tensors, location.name)
    if width:
        tensors = quantise_tensors(model, tensors, width)
    describe_weights(model, tensors, trainable)
    return model, tensors


def _fit_config(model: CausalLM, tensors: Tensors, origin: str) -> tuple[ModelConfig, Tensors]:
    """Returns the config with just the optional parts that are stored, and the tensors for it."""
    config = model.config
    naming = family_of(config).tensors
    mtp = naming.name(("mtp",), model) + "."
    if model.mtp and not any(name.startswith(mtp) for name in tensors):
        logger.warning("%s has no tensors for its MTP layer, so it loads without.", origin)
        config = replace(config, num_nextn_predict_layers=0)
    tower = naming.name(("vision",), model) + "."
    if model.vision and not any(name.startswith(tower) for name in tensors):
        logger.warning("%s has no tensors for its vision tower, so it reads only text.", origin)
        config = replace(config, image_token_id=None)
    if config.tie_word_embeddings:
        names = (naming.name((x, "weight"), model) for x in ("embed_tokens", "lm_head"))
        embedding, head = (stored_name(naming, tensors, name) for name in names)
        tensors = tie_head(tensors, embedding, head)
        config = replace(config, tie_word_embeddings=head not in tensors)
    return naming.fit_config(config, tensors, origin), tensors


@contextmanager
def progress(label: str, model: CausalLM) -> Iterator[Callable[[Parameter], None]]:
    """Shows a bar on standard error, and yields the function that advances it by a parameter."""
    total = sum(math.prod(parameter.shape) for parameter in parameters(model))
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    quiet = total < SMALLEST_WITH_PROGRESS
    with Progress(*columns, console=Console(stderr=True), disable=quiet) as bar:
        task = bar.add_task("", total=total)
        yield lambda parameter: bar.advance(task, math.prod(parameter.shape))
