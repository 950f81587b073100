"""The two operands of PRINT, and the line that they stand for.

The header is JSON: {"format": a `str.format` string, "values": [{"dtype": ..., "shape": ...}]}.
The record holds the values one after another as 32-bit words: floats as float32, and integers and
booleans as int32. Either may be followed by padding.
"""

import json
from math import prod

import jax.numpy as jnp
import numpy as np


def format_record(header: bytes, record: bytes) -> str | None:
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
