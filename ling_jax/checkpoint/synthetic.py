"""Writes checkpoints with random weights, as stand-ins for real ones of any size."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ling_jax.checkpoint.names import Parameter
from ling_jax.checkpoint.write import as_published, joining, write_weights
from ling_jax.files import JsonObject, new_folder, write_json
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import parse_config
from ling_jax.modules.parameters import fan_in_uniform


def write_random_checkpoint(
    config: JsonObject, path: Path, seed: int = 0, shard_bytes: int = 2**29
) -> None:
    """Draws each parameter as its module would, with about one shard in memory at a time."""
    model = abstract_model(parse_config(config))
    generator = np.random.default_rng(seed)

    def draw(parameter: Parameter) -> Mapping[str, np.ndarray]:
        return as_published(parameter, _random_values(parameter, generator))

    with new_folder(path) as folder:
        write_json(folder / "config.json", config)
        write_weights(model, folder, joining(draw), shard_bytes)


def _random_values(parameter: Parameter, generator: np.random.Generator) -> np.ndarray:
    default = fan_in_uniform(max(parameter.shape, default=1))  # for one of Flax's own modules
    initialiser = parameter.variable.get_metadata().get("initialiser", default)
    if parameter.path[-1] == "bias":  # zeros would hide a bias that is left out or added twice
        initialiser = default
    if initialiser.start == initialiser.end:
        return np.full(parameter.shape, initialiser.start, np.float32)
    values = generator.random(parameter.shape, np.float32)
    values *= initialiser.end - initialiser.start
    values += initialiser.start
    return values
