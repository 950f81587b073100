"""Finds the tensors of a checkpoint that was converted to Orbax.

Orbax stores arrays through TensorStore. Opening them there lets one loader serve both formats,
slice by slice, and needs no agreement between hosts.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorstore

from ling_jax.checkpoint.stored import DTYPES, Index, StoredTensor
from ling_jax.errors import LingError
from ling_jax.files import read_json_object

FORMAT = 1
MANIFEST_FILE = "ling_jax.json"
ARRAYS_FOLDER = "orbax"


@dataclass(frozen=True)
class ChunkedTensor(StoredTensor):
    """A tensor that TensorStore reads, chunk by chunk."""

    array: tensorstore.TensorStore

    def read_into(self, target: np.ndarray, index: Index) -> None:
        try:
            source = self.array[index].translate_to[0].astype(target.dtype)
            tensorstore.array(target, copy=False, write=True).write(source).result()
        except ValueError as error:
            raise _damaged(self.where, error) from None


def is_orbax(folder: Path) -> bool:
    """Returns whether `folder` holds a checkpoint that was converted to Orbax."""
    return (folder / MANIFEST_FILE).exists()


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Opens every tensor that the manifest lists, and reads no values."""
    manifest = read_json_object(folder / MANIFEST_FILE)
    path = folder / ARRAYS_FOLDER
    if manifest.get("format") != FORMAT:
        raise LingError(
            f"{folder / MANIFEST_FILE}: `format` is {manifest.get('format')!r:.20}, but this "
            f"version reads format {FORMAT}. Upgrade ling-jax."
        )
    names = manifest.get("tensors")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise LingError(f"{folder / MANIFEST_FILE} has no list of `tensors`. Convert it again.")
    try:
        files = {"driver": "file", "path": f"{path.resolve()}/"}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
        opening = [
            tensorstore.open({"driver": "zarr3"}, kvstore=store / f"{name}/", read=True)
            for name in names
        ]
        arrays = [future.result() for future in opening]
    except ValueError as error:
        raise _damaged(str(path), error) from None
    codes = {dtype.name: code for code, dtype in DTYPES.items()}
    tensors: dict[str, StoredTensor] = {}
    for name, array in zip(names, arrays, strict=True):
        dtype = codes.get(array.dtype.name, array.dtype.name)
        tensors[name] = ChunkedTensor(name, path, dtype, array.shape, array)
    return tensors


def _damaged(what: str, error: ValueError) -> LingError:
    reason = str(error).partition(":")[0]  # a status, before a page of detail
    return LingError(f"{what} is missing or damaged ({reason}). Copy or convert it again.")
