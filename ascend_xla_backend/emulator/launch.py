"""A Program as a JAX operation."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from ascend_xla_backend.emulator.library import TARGET, load_library
from ascend_xla_backend.ir.dtypes import NUMPY
from ascend_xla_backend.program.encode import encode
from ascend_xla_backend.program.program import Program


def launch(
    program: Program,
    operands: Sequence[Any],
    result_types: Sequence[Any] | None = None,
    *,
    shuffle: int | None = None,
    vector_bits: int = 512,
) -> Sequence[Array]:
    """`vector_bits` caps the width of the host's own vector instructions."""
    load_library()
    words, strings = encode(program)
    call = jax.ffi.ffi_call(
        TARGET,
        result_types or [jax.ShapeDtypeStruct(x.shape, NUMPY[x.dtype]) for x in program.results],
        input_output_aliases={
            1 + program.operands.index(tensor): number
            for number, tensor in enumerate(program.results)
            if tensor in program.operands
        },
    )
    assert program.constants.data is not None
    results: Sequence[Array] = call(
        program.constants.data,
        *operands,
        words=words,
        strings=strings,
        seed=np.int64(-1 if shuffle is None else shuffle),
        vector_bits=np.int64(vector_bits),
    )
    return results


def launches() -> Counter[tuple[str, str]]:
    """How many times this process has run each kernel on the emulator, by kernel and chip."""
    lines = (
        line.split(" ", 4) for line in load_library().AscendLaunchCounts().decode().splitlines()
    )
    return Counter({(kernel, chip): int(count) for count, kernel, _, _, chip in lines})
