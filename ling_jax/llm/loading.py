"""The stages in which an `LLM` opens a checkpoint. The cheap ones, which can refuse, come first."""

import os
from dataclasses import dataclass
from functools import partial

from ling_jax.checkpoint.assets import Assets, read_assets
from ling_jax.checkpoint.load import load_checkpoint
from ling_jax.checkpoint.location import Location, locate
from ling_jax.checkpoint.weights import weight_bytes
from ling_jax.engine.compile_cache import use_compile_cache
from ling_jax.engine.devices import JaxDevices
from ling_jax.engine.engine import Engine
from ling_jax.engine.limits import Limits, fit_caches, sequence_bytes, size_caches, smallest_caches
from ling_jax.files import JsonObject
from ling_jax.images.processor import ImageProcessor
from ling_jax.kernels.backend import resolve_backend
from ling_jax.llm.images import ImagePlacer
from ling_jax.llm.options import check_drafts
from ling_jax.llm.prompts import PromptEncoder
from ling_jax.models.abstract import abstract_model
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig
from ling_jax.models.registry import family_of, read_config, read_image_processor
from ling_jax.modules.parameters import Width
from sharding import Layout
from sharding.devices import make_mesh


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose small files have been read, and whose weights have not."""

    location: Location
    config: ModelConfig
    assets: Assets
    image_processor: ImageProcessor | None


def read_checkpoint(
    model: str | os.PathLike[str] | None, rope_scaling: JsonObject | str | None
) -> Checkpoint:
    location = locate(model)
    config = read_config(location.folder / "config.json", rope_scaling)
    assets = read_assets(location.folder, config, family_of(config).chat_format)
    processor = read_image_processor(config, location.folder) if config.takes_images else None
    return Checkpoint(location, config, assets, processor)


def describe_on_devices(config: ModelConfig, backend: str, dtype: str, layout: Layout) -> CausalLM:
    """Makes the layout's devices, and returns the abstract model that will run on them."""
    mesh = make_mesh(layout)
    return abstract_model(config, resolve_backend(backend, layout.partitioner), dtype, layout, mesh)


def prompt_encoder(checkpoint: Checkpoint, model: CausalLM, limits: Limits) -> PromptEncoder:
    """The model may be abstract. Once loaded, it may turn out to have no vision tower."""
    processor, placeholder = checkpoint.image_processor, model.config.image_token_id
    return PromptEncoder(
        checkpoint.location.name,
        checkpoint.assets,
        checkpoint.config.vocab_size,
        limits.max_model_len,
        checkpoint.config.context_length,
        partial(sequence_bytes, model, limits.drafts),
        ImagePlacer(processor, placeholder) if processor and placeholder is not None else None,
    )


def start_engine(
    checkpoint: Checkpoint,
    described: CausalLM,
    limits: Limits,
    width: Width | None,
    device: JaxDevices,
) -> tuple[CausalLM, Engine]:
    """Loads the weights and allocates the caches."""
    use_compile_cache()
    size = size_caches(described, limits)
    free = device.card_bytes(described.partitioning.layout)
    if free is None or limits.cache_bytes:
        model = load_checkpoint(checkpoint.location, described, size, width, card_bytes=free)
    else:
        least = smallest_caches(described, limits)
        model = load_checkpoint(checkpoint.location, described, least, width, card_bytes=free)
        size = fit_caches(described, limits, free, weight_bytes(model))
    check_drafts(checkpoint.location.name, model.config, limits)  # its tensors may be missing
    unknown_ids = checkpoint.assets.unknown_ids(model.config.vocab_size)
    processor = checkpoint.image_processor if model.vision else None
    return model, Engine(model, size, limits, device, unknown_ids, processor)
