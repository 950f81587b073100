"""The cpu backend's native library: its instruction sets, and calls into it."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_common.native import open_library
from ling_jax.errors import LingError
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import PANEL, Format, Weight, values_in_element

GROUP = 32  # inputs that share a scale. The native matmuls also take 64, 128 and so on
_HANDLERS = (
    "Project",
    "MixExperts",
    "Convolve",
    "Kda",
    "Attend",
    "ProjectHeads",
    "RmsNorm",
    "Rotate",
)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = open_library(
            "ling_cpu", Path(__file__).parent.glob("native/*"), "LingSourceDigest", LingError
        )
    except LingError as error:
        raise LingError(f"{error} Or use the xla backend.") from None
    library.LingInstructionSet.restype = ctypes.c_char_p
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"Ling{name}"))
        jax.ffi.register_ffi_target(f"ling_{name}", handler, platform="cpu")
    return library


def instruction_sets() -> list[str]:
    """Returns the names of the instruction sets that this processor has, from the slowest."""
    return [x.decode() for x in takewhile(bool, map(_library().LingInstructionSet, count()))]


def choose_instruction_set() -> str:
    """Selects the fastest instruction set, or that in LING_CPU_ISA, for the whole process."""
    if jax.default_backend() != "cpu":
        raise LingError(
            f"The cpu backend cannot run on {jax.default_backend()}. Set JAX_PLATFORMS=cpu, "
            "or use the xla backend."
        )
    names = instruction_sets()
    name = os.environ.get("LING_CPU_ISA") or names[-1]
    if name not in names:
        raise LingError(
            f"LING_CPU_ISA is {name!r}, but this processor has {', '.join(names)}. Choose one."
        )
    _library().LingChooseInstructionSet(names.index(name))
    return name


def call(
    name: str, results: Any, *arrays: Any, in_place: dict[int, int] | None = None, **attributes: Any
) -> Any:
    """Calls a native kernel. `results` gives the shapes of its outputs, which are all float32."""
    _library()
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in results]
    options: Any = {"vmap_method": "sequential", "input_output_aliases": in_place}
    return jax.ffi.ffi_call(f"ling_{name}", shapes, **options)(*arrays, **attributes)


def suits_panels(shape: Sequence[int], format: Format, block: tuple[int, int]) -> bool:
    """Returns whether the native matmuls take a shard of this shape. XLA multiplies the rest."""
    *_, outputs, inputs = shape
    if format in ("float32", "bfloat16"):
        return outputs % PANEL == 0 and inputs % 2 == 0
    has_whole_rows = block[0] == 1 or (format == "fp8" and block[0] % PANEL == 0)
    has_regular_scales = block[1] >= inputs or (block[1] % GROUP == 0 and block[1].bit_count() == 1)
    has_whole_groups = inputs % GROUP == 0 and has_regular_scales
    return outputs % PANEL == 0 and has_whole_rows and has_whole_groups


def matrix_operands(weights: Sequence[Weight], dtype: jnp.dtype) -> tuple[list[Any], Any]:
    """Returns the arrays and attributes that describe the weights to native/matmul.cc."""
    none = np.zeros(0, np.uint8)
    arrays = [x for w in weights for x in (w.data, none if w.scales is None else w.scales)]
    numbers = [x for w in weights for x in (get_args(Format).index(w.format), *w.block)]
    return arrays, {"numbers": np.array(numbers, np.int64), "is_narrow": dtype != jnp.float32}


def quantise(values: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """Quantises to int8 or int4, with a bfloat16 scale for each group along the last axis."""
    is_narrow, (*rows, inputs) = values.dtype == jnp.bfloat16, values.shape
    values = np.ascontiguousarray(values, None if is_narrow else np.float32)
    data = np.empty((*rows, inputs // values_in_element(format)), np.uint8)
    scales = np.empty((*rows, inputs // GROUP), jnp.bfloat16)
    source, *results = (ctypes.c_void_p(x.ctypes.data) for x in (values, data, scales))
    sizes = ctypes.c_bool(is_narrow), ctypes.c_int64(scales.size)
    _library().LingQuantise(get_args(Format).index(format), source, *sizes, *results)
    return data, scales


def row_table(rows: Rows) -> Array:
    """Returns a ragged batch as native/rows.h reads it, with a line for each sequence."""
    return jnp.stack([rows.starts, rows.lengths, rows.positions, rows.slots], 1, dtype=jnp.int32)
