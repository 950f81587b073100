"""Prints the line that the two operands of PRINT stand for.

The header is JSON: {"format": a `str.format` string, "values": [{"dtype": ..., "shape": ...}]}.
The record holds the values one after another as 32-bit words: floats as float32, and integers and
booleans as int32. Either may be followed by padding.
"""

import ctypes
import json
import sys
from math import prod

import jax.numpy as jnp
import numpy as np


def _format_record(header: bytes, record: bytes) -> str | None:
    """Returns the line that `pl.debug_print` prints, or None if the header does not fit."""
    try:
        description = json.loads(header.rstrip(b"\0"))
        values = []
        offset = 0
        for value in description["values"]:
            dtype = jnp.dtype(value["dtype"])
            stored_as = np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32
            words = np.frombuffer(record, stored_as, prod(value["shape"]), offset)
            offset += words.nbytes
            values.append(words.astype(dtype).reshape(value["shape"])[()])
        return str(description["format"].format(*values))
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def _print(header: int, header_size: int, record: int, record_size: int) -> bool:
    """Prints a line for the emulator. Returns whether the header describes the record."""
    line = _format_record(
        ctypes.string_at(header, header_size), ctypes.string_at(record, record_size)
    )
    if line is not None:
        sys.stdout.write(f"{line}\n")
    return line is not None


_BYTES = (ctypes.c_void_p, ctypes.c_size_t)
PRINTER = ctypes.CFUNCTYPE(ctypes.c_bool, *_BYTES, *_BYTES)(_print)  # as native/print.cc calls it
