"""Random weights: a starting point for training, and stand-ins for checkpoints of any size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ling_jax.checkpoint.names import Parameter, parameters
from ling_jax.checkpoint.write import as_published, new_folder, write_json, write_weights
from ling_jax.config import parse_config
from ling_jax.kernels.operations import Operations
from ling_jax.model import Ling


def random_values(parameter: Parameter, generator: np.random.Generator) -> np.ndarray:
    name, shape = parameter.tensor_names[0], parameter.array.shape
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    if name.endswith(("A_log", "expert_bias")):
        return np.zeros(shape, np.float32)
    values = generator.random(shape, np.float32)
    if name.endswith("dt_bias"):
        return values * -6 - 1  # memories from about one token long to a few hundred
    values -= 0.5
    values *= 3.0 if "word_embeddings" in name else 2 * shape[-1] ** -0.5
    return values


def initialise(model: Ling, seed: int) -> None:
    """Fills a model with random float32 weights."""
    generator = np.random.default_rng(seed)
    for parameter in parameters(model):
        parameter.fill(jnp.asarray(random_values(parameter, generator)))


def write_random_checkpoint(
    config: Mapping[str, Any], path: Path, seed: int = 0, shard_bytes: int = 2**29
) -> None:
    model, generator = Ling(parse_config(config), Operations()), np.random.default_rng(seed)
    with new_folder(path) as folder:
        write_json(folder / "config.json", config)
        write_weights(
            model, folder, lambda p: as_published(p, random_values(p, generator)), shard_bytes
        )
