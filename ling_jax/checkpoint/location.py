"""Finds a checkpoint: the bundled demo, a folder, or a repository on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ling_jax.checkpoint.shards import (
    INDEX_FILE,
    MODELSLIM_DESCRIPTION,
    MODELSLIM_INDEX,
    MODELSLIM_WEIGHTS,
    find_one,
    shard_names,
)
from ling_jax.errors import LingError
from ling_jax.files import read_json_object
from ling_jax.models.registry import presets

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
ASSET_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "preprocessor_config.json",
)
# Only these files and the weights are fetched. A repository's Python files never are.
_SMALL_FILES = ["config.json", *ASSET_FILES, INDEX_FILE, MODELSLIM_DESCRIPTION, MODELSLIM_INDEX]


@dataclass(frozen=True)
class Location:
    """A checkpoint's local folder, and the name that messages give it."""

    name: str
    folder: Path
    on_hub: bool = False

    @property
    def modelslim_description(self) -> Path | None:
        """The file in which ModelSlim lists each tensor's quantisation, if it wrote the folder."""
        return find_one(self.folder, MODELSLIM_DESCRIPTION)

    def fetch_weights(self) -> None:
        """Downloads the weights if the checkpoint is on the Hub."""
        if self.on_hub:  # a snapshot's folder is named after its commit
            unlisted = [MODELSLIM_WEIGHTS] if self.modelslim_description else []
            _download(self.name, [*shard_names(self.folder), *unlisted], revision=self.folder.name)


class FoundConfig(NamedTuple):
    """The contents of a model's config.json, and where they came from."""

    name: str  # of the model, as a launch command would give it
    raw: dict[str, Any]
    folder: Path | None  # that holds the model's other files


def find_config(model: str) -> FoundConfig:
    """Reads the config of a preset, a config.json, a checkpoint's folder or a hub id."""
    if preset := presets().get(model):
        return FoundConfig(preset.hub_id, read_json_object(preset.config_path), None)
    if model.lower().endswith(".json"):
        path = Path(model).expanduser()
        return FoundConfig(str(Path(model).parent), read_json_object(path), path.parent)
    try:
        folder = locate(model).folder
        return FoundConfig(model, read_json_object(folder / "config.json"), folder)
    except LingError as error:
        raise LingError(f"{error} There are also the presets {' and '.join(presets())}.") from None


def locate(model: str | os.PathLike[str] | None) -> Location:
    """Finds a checkpoint. From a Hub repository, it fetches everything but the weights."""
    if model is None:
        return Location("the demo model", DEMO_FOLDER)
    name = os.fspath(model)
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112  (unlike Path's, these never raise)
        return Location(name, path)
    if os.path.exists(path):  # noqa: PTH110
        raise LingError(
            f"{name} is a file. Give the folder that holds config.json and the weights."
        )
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise LingError(
            f"There is no folder {name} that can be read. Give a checkpoint's folder, or a hub "
            "id such as inclusionAI/Ling-3.0-tiny."
        )
    return Location(name, _download(name, _SMALL_FILES), on_hub=True)


def _download(repository: str, files: list[str], revision: str | None = None) -> Path:
    """Fetches files into the Hub's local cache, and returns the snapshot's folder."""
    import huggingface_hub  # slow to import, and most runs do not need it

    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=files)
        )
    except Exception as error:  # the hub's own errors, its HTTP client's and the disk's
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise LingError(
            f"{repository} is not a local folder, and fetching it from the Hugging Face Hub "
            f"failed: {reason}\nCheck the name, the network and the free disk space. For a "
            "private or gated model, run `hf auth login`."
        ) from None
