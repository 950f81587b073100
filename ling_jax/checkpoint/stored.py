"""A tensor on disk, whichever format holds it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ling_jax.errors import LingError

Index = tuple[slice, ...]  # one for each dimension

DTYPES = {
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}


@dataclass(frozen=True)
class StoredTensor(ABC):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]

    @property
    def where(self) -> str:
        return f"{self.path}: tensor {self.name}"

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in DTYPES:
            raise LingError(
                f"{self.where} is {self.dtype}, but only {', '.join(DTYPES)} can be read. "
                "Use the bfloat16 release of this model."
            )
        if self.shape != shape:
            raise LingError(
                f"{self.where} has shape {list(self.shape)}, but config.json implies "
                f"{list(shape)}. Check that the config belongs to these weights."
            )

    @abstractmethod
    def read_into(self, target: np.ndarray, index: Index) -> None:
        """Reads the part that `index` picks, and converts it to the target's type."""


Tensors = Mapping[str, StoredTensor]
