"""Defines the interface of a tensor on disk, whichever format holds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ling_jax.errors import LingError

Index = tuple[slice, ...]  # one for each dimension

FLOATS = {
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
DTYPES = FLOATS | {
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A tensor that has been found but not read. `dtype` is a safetensors name, such as `BF16`."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]

    @property
    def where(self) -> str:
        """The file and the name, as error messages give them."""
        return f"{self.path}: tensor {self.name}"

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuses a tensor that does not hold floats of the given shape."""
        if self.dtype not in FLOATS:
            raise LingError(
                f"{self.where} is {self.dtype}, and has no scales. Without them, only "
                f"{', '.join(FLOATS)} can be read. Use a whole, official release of this model."
            )
        if self.shape != shape:
            raise LingError(
                f"{self.where} has shape {list(self.shape)}, but config.json implies "
                f"{list(shape)}. Check that the config belongs to these weights."
            )
        self.check_bytes()

    def check_bytes(self) -> None:  # noqa: B027
        """Refuses a tensor whose size on disk does not fit its shape, if its format allows that."""

    def read(self, index: Index) -> np.ndarray:
        """Returns the slice that `index` picks, in its stored type."""
        shape = [len(range(size)[part]) for size, part in zip(self.shape, index, strict=True)]
        values = np.empty(shape, DTYPES[self.dtype])
        self.read_into(values, index)
        return values

    def read_flat(self) -> np.ndarray:
        """Returns all the values of a small tensor, in one dimension."""
        if self.dtype not in DTYPES:
            raise LingError(f"{self.where} is {self.dtype:.20}, which cannot be read.")
        self.check_bytes()
        return self.read((slice(None),) * len(self.shape)).reshape(-1)

    @abstractmethod
    def read_into(self, target: np.ndarray, index: Index) -> None:
        """Reads the part that `index` picks, and converts it to the target's type."""


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A small tensor that is worked out from stored ones when it is read."""

    compute: Callable[[], np.ndarray]  # its values in order, or one value for them all

    def read_into(self, target: np.ndarray, index: Index) -> None:
        values = self.compute()
        whole = (
            values.reshape(self.shape) if values.size > 1 else np.full(self.shape, values.item())
        )
        target[...] = whole[index]


Tensors = Mapping[str, StoredTensor]
