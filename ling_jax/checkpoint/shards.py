"""Finds tensors in safetensors files, and reads them straight into place.

The headers are read here, not by the safetensors library, so that a damaged file is reported by
the tensor that it lacks, and a stack of experts is filled without a second copy.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor
from ling_jax.errors import LingError
from ling_jax.files import read_json_object

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# ModelSlim's files. Its older savers add the kind of quantisation to each name.
MODELSLIM_DESCRIPTION = "quant_model_description*.json"
MODELSLIM_WEIGHTS = "quant_model_weight*.safetensors"
MODELSLIM_INDEX = f"{MODELSLIM_WEIGHTS}.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class FlatTensor(StoredTensor):
    """A tensor that is a contiguous range of bytes in a safetensors file."""

    offset: int
    size: int

    def check_bytes(self) -> None:
        if self.size != math.prod(self.shape) * DTYPES[self.dtype].itemsize:
            raise LingError(f"{self.where} has the wrong number of bytes. Download the file again.")

    def read_into(self, target: np.ndarray, index: Index) -> None:
        if not self.shape:
            replace(self, shape=(1,)).read_into(target.reshape(1), (slice(None),))
            return
        stored = DTYPES[self.dtype]
        if target.shape[1:] != self.shape[1:]:
            # Parts of rows would take one read each, so the file is mapped instead.
            target[...] = np.memmap(self.path, stored, "r", self.offset, self.shape)[index]
            return
        buffer = target if target.dtype == stored else np.empty(target.shape, stored)
        with self.path.open("rb", buffering=0) as file:
            row_bytes = self.size // max(1, self.shape[0])
            file.seek(self.offset + (index[0].start or 0) * row_bytes)
            rest = buffer.reshape(-1).view(np.uint8).data
            while rest:
                if not (count := file.readinto(rest)):
                    raise LingError(f"{self.where} changed while it was being read. Try again.")
                rest = rest[count:]
        if buffer is not target:
            target[...] = buffer


def find_one(folder: Path, pattern: str) -> Path | None:
    """Returns the file that matches a pattern, if any. Several are refused."""
    found = sorted(folder.glob(pattern))
    if len(found) > 1:
        raise LingError(
            f"{folder} has both {found[0].name} and {found[1].name}. Keep each checkpoint in a "
            "folder of its own, with its index if it has several shards."
        )
    return found[0] if found else None


def _weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor, according to the index, if there is one."""
    index = find_one(folder, MODELSLIM_INDEX) or folder / INDEX_FILE
    is_one_of_modelslims = len(list(folder.glob(MODELSLIM_WEIGHTS))) == 1
    if not index.exists() or (index.name == INDEX_FILE and is_one_of_modelslims):
        return {}
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise LingError(f"{index} has no `weight_map`. Download it again.")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise LingError(
                f"{index} puts {tensor} in {name!r}, which is not a file of its folder."
            )
    return weight_map


def shard_names(folder: Path) -> list[str]:
    """Returns the weight files that the index lists. Their names follow no reliable pattern."""
    if listed := set(_weight_map(folder).values()):
        return sorted(listed)
    modelslims = find_one(folder, MODELSLIM_WEIGHTS)
    return [modelslims.name if modelslims else SINGLE_FILE]


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors by name. If several shards hold one, the index says which counts."""
    weight_map = _weight_map(folder)
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(folder):
        for tensor in _read_header(folder / name):
            if tensor.name not in tensors or weight_map.get(tensor.name) == name:
                tensors[tensor.name] = tensor
    return tensors


def _read_header(path: Path) -> list[FlatTensor]:
    """Returns the tensors of one file, or refuses a file that is damaged or truncated."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            text = file.read(length) if length <= MAX_HEADER_BYTES else b""
        file_size = path.stat().st_size
    except OSError as error:
        raise LingError(
            f"Cannot read the weights in {path}: {error.strerror}. Finish downloading the "
            "checkpoint; only safetensors files are read."
        ) from None
    try:
        tensors = []
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                begin, end = map(int, entry["data_offsets"])
                shape = tuple(map(int, entry["shape"]))
                if not 0 <= begin <= end or not all(0 <= size < 2**48 for size in shape):
                    raise ValueError(name)
                dtype = str(entry["dtype"])
                offset = 8 + length + begin
                tensors.append(FlatTensor(name, path, dtype, shape, offset, end - begin))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise LingError(
            f"{path} has a truncated or damaged safetensors header. Download it again "
            "(in a Git clone, run `git lfs pull`)."
        ) from None
    truncated = [tensor for tensor in tensors if tensor.offset + tensor.size > file_size]
    if truncated:
        first = min(truncated, key=lambda tensor: tensor.offset)
        raise LingError(
            f"{path} is truncated: it ends at byte {file_size:,}, before the end of tensor "
            f"{first.name}. Download it again."
        )
    return tensors
