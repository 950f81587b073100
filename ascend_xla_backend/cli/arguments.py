"""A function and its arguments, as the command line names them."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_types import PyTree
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.tuning.space import Keywords

MAX_ARRAY_BYTES = 2**32
_SHORT_NAMES = {**NUMPY, "i4": np.dtype(jnp.int4), "u4": np.dtype(jnp.uint4)}
_OTHERS = map(np.dtype, (np.bool_, jnp.float8_e4m3fn, jnp.float8_e5m2))
_DTYPES = {**_SHORT_NAMES, **{dtype.name: dtype for dtype in (*_SHORT_NAMES.values(), *_OTHERS)}}
_EXAMPLES = "such as f32[64,128], f32[8]=-5..0, i32[3]=4,0,2 or a .npy file"


def parse_keywords(settings: list[str], option: str = "--set") -> Keywords:
    """Parses NAME=VALUE settings. A value is a Python literal if it can be, and otherwise text."""
    keywords: dict[str, PyTree] = {}
    for name, text in _pairs(settings, option + " {} is not NAME=VALUE."):
        if name in keywords:
            raise AscendError(f"{option} gives `{name}` twice.", fix="Drop one.")
        keywords[name] = _literal(text)
    return keywords


def parse_space(settings: list[str]) -> dict[str, list[PyTree]]:
    """Parses NAME=A,B,C settings, splitting at commas outside parentheses. A name may repeat."""
    space: dict[str, list[PyTree]] = {}
    for name, text in _pairs(settings, "--try {} is not NAME=A,B,C."):
        options = re.findall(r"\([^()]*\)|[^,\s][^,]*", text)
        space.setdefault(name, []).extend(_literal(x.strip()) for x in options)
    return space


def require_distinct(**outputs: Path | None) -> None:
    """Refuses two options that would write one file."""
    given = [(option, path) for option, path in outputs.items() if path]
    for (first, path), (second, other) in combinations(given, 2):
        if os.path.realpath(path) == os.path.realpath(other):
            raise AscendError(
                f"--{first} and --{second} are both {path}.", fix="Give each its own file."
            )


def _pairs(settings: list[str], complaint: str) -> Iterator[tuple[str, str]]:
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or not name.isidentifier():
            raise AscendError(complaint.format(setting))
        yield name, text


def _literal(text: str) -> PyTree:
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return text


@dataclass(frozen=True)
class ArraySpec:
    """An array as the command line gives it, such as `f32[8]=-5..0`."""

    text: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: str | np.ndarray | None

    @classmethod
    def parse(cls, text: str) -> "ArraySpec":
        if text.endswith(".npy"):
            try:
                array = np.load(text, allow_pickle=False)
                return cls(text, array.shape, jax.dtypes.canonicalize_dtype(array.dtype), array)
            except (OSError, ValueError, TypeError, EOFError, AttributeError) as error:
                raise AscendError(f"Cannot read an array from {text}: {error}") from None
        match = re.fullmatch(
            r"(\w+)\[((?:[1-9]\d{0,9}[,x]?)*+)\](?:=(.+))?", text.replace(" ", ""), re.ASCII
        )
        if not match or match[1] not in _DTYPES:
            raise AscendError(
                f"{text} is not an array.", fix=f"Give a type and a shape, {_EXAMPLES}."
            )
        return cls(text, tuple(map(int, re.findall(r"\d+", match[2]))), _DTYPES[match[1]], match[3])

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def array(self, random: np.random.Generator) -> np.ndarray:
        """Makes the array. By default floats are drawn from -1 to 1, and integers are zero."""
        if isinstance(self.values, np.ndarray):
            return self._narrowed(self.values)
        if prod(self.shape) * self.dtype.itemsize > MAX_ARRAY_BYTES:
            raise AscendError(
                f"{self.text} is over {MAX_ARRAY_BYTES >> 30} GiB.", fix="Use a smaller shape."
            )
        is_whole = self._is_whole
        low, dots, high = (self.values or ("0" if is_whole else "-1..1")).partition("..")
        try:
            if not dots:
                listed = np.array(low.split(","), np.int64 if is_whole else np.float64)
                values = (
                    np.full(self.shape, listed[0])
                    if listed.size == 1
                    else listed.reshape(self.shape)
                )
            elif is_whole:
                values = random.integers(int(low), int(high), self.shape, endpoint=True)
            else:
                width = float(high) - float(low)
                values = random.random(self.shape, np.float32) * width + float(low)
        except (ValueError, OverflowError):
            raise AscendError(
                f"The values in {self.text} do not fit.", fix="Give one, all of them, or LOW..HIGH."
            ) from None
        return self._narrowed(np.asarray(values))

    @property
    def _is_whole(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.inexact)

    def _narrowed(self, values: np.ndarray) -> np.ndarray:
        narrowed = values.astype(self.dtype)
        if self._is_whole and (narrowed.astype(np.int64) != values).any():
            raise AscendError(
                f"The values in {self.text} do not fit {self.dtype}.", fix="Correct them."
            )
        return narrowed
