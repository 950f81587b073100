"""Finds a checkpoint's family by the `architectures` in its config.

Each folder beside this file is a family. Others come from `register_model`, or from installed
packages. A checkpoint only ever names a family: none of its own code is run.
"""

import json
import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import JsonValue

from ling_jax.errors import LingError
from ling_jax.files import JsonObject, read_json_object
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.config import ModelConfig, text_settings, with_rope_scaling
from ling_jax.models.family import Family, Preset
from ling_jax.models.keys import ConfigKeys

ENTRY_POINT_GROUP = "ling_jax.models"


@cache
def _families() -> dict[str, Family]:
    """The registered families by name. At first they are those that come with the package."""
    folders = (x.name for x in pkgutil.iter_modules([str(Path(__file__).parent)]) if x.ispkg)
    shipped = (import_module(f"{__package__}.{folder}").FAMILY for folder in folders)
    return {family.name: family for family in shipped}


def register_model(family: Family) -> Family:
    """Makes a family's checkpoints loadable in this process, and returns the family.

    Registering a name again replaces its family. An architecture belongs to one family only.
    """
    if not isinstance(family, Family) or isinstance(family.architectures, str):
        raise LingError(
            "register_model takes a ling_jax.models.Family, whose architectures are a tuple of "
            f"names. It was given {family!r:.80}."
        )
    for architecture in family.architectures:
        owner = _owner(architecture)
        if owner and owner.name != family.name:
            raise LingError(
                f"{architecture} already belongs to the family {owner.name}. Use another "
                "architecture name, or that family's name to replace it."
            )
    _families()[family.name] = family
    return family


def family_of(config: ModelConfig) -> Family:
    if config.family not in _families():
        raise LingError(
            "This model's config was not read by a registered family. Register its family, and "
            "make the model with create_model or load_model."
        )
    return _families()[config.family]


def presets() -> dict[str, Preset]:
    return {name: x for family in _families().values() for name, x in family.presets.items()}


def read_config(path: Path, rope_scaling: JsonObject | str | None = None) -> ModelConfig:
    """Reads a config.json. `rope_scaling`, an object or its JSON, replaces the file's own."""
    return parse_config(with_rope_scaling(read_json_object(path), rope_scaling), str(path))


def parse_config(raw: JsonObject, origin: str = "config.json") -> ModelConfig:
    """Has a config read by its family, which checks every value that matters."""
    family = _find_family(raw.get("architectures"), origin)
    config = family.parse_config(ConfigKeys(text_settings(raw), origin))
    try:
        hash(config)  # it is a key of JAX's caches
    except TypeError as error:
        raise LingError(
            f"The {family.name} family's config cannot be hashed ({error}). Make it a frozen "
            "dataclass, with tuples in place of lists."
        ) from None
    return replace(config, family=family.name, source=raw)


def read_image_processor(config: ModelConfig, folder: Path | None) -> ImageProcessor:
    """Reads a checkpoint's preprocessor_config.json. The family has defaults for what it lacks."""
    read = family_of(config).image_processor
    if read is None:
        raise LingError(
            f"The {config.family} family's config has an `image_token_id`, but the family has no "
            "`image_processor`. Give it one."
        )
    path = (folder or Path()) / "preprocessor_config.json"
    values = read_json_object(path, optional=True) if folder else {}
    return read(config, ConfigKeys(values, str(path)))


def _owner(architecture: object) -> Family | None:
    return next((x for x in _families().values() if architecture in x.architectures), None)


def _find_family(architectures: JsonValue, origin: str) -> Family:
    names = architectures if isinstance(architectures, list) else []
    if not any(map(_owner, names)):
        _load_entry_points(names)
    for name in names:
        if family := _owner(name):
            return family
    known = ", ".join(f"{x.name} ({' or '.join(x.architectures)})" for x in _families().values())
    raise LingError(
        f"{origin}: `architectures` is {json.dumps(architectures, default=str):.200}, but ling-jax "
        f"runs only {known}. Choose such a checkpoint, or install a package that adds its family."
    )


def _load_entry_points(architectures: list[JsonValue]) -> None:
    """An entry point is named after its architecture, so no other package's code is imported."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name not in architectures:
            continue
        try:
            family = entry.load()
        except Exception as error:  # importing a package can fail in any way
            raise LingError(
                f"The plug-in for {entry.name}, {entry.value}, failed to load: {error!r}. "
                "Reinstall or upgrade its package."
            ) from error
        register_model(family)
