"""Writes one Orbax checkpoint, with one parameter in memory at a time."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from ling_jax.checkpoint.orbax_read import ARRAYS_FOLDER, FORMAT, MANIFEST_FILE
from ling_jax.errors import LingError
from ling_jax.files import write_json
from ling_jax.models.causal_lm import CausalLM

CHUNK_BYTES = 2**20  # small, so that a rank of any layout reads little more than its slice
# Each commit writes the whole index again and keeps the old one, so small arrays go together.
COMMIT_BYTES = 2**26


@dataclass(frozen=True)
class _Unread:
    """A leaf of the saved tree, whose array is not in memory yet."""

    read: Callable[[], jax.Array]


class _OneAtATime(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads and writes each leaf in turn, although Orbax hands over the whole tree at once.

    It does its own writing, because Orbax gives chunks no checksum.
    """

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        transaction = tensorstore.Transaction(atomic=True)
        pending_bytes = 0
        for value, info in zip(values, infos, strict=True):
            pending_bytes += await _write(value.read(), info, transaction)
            if pending_bytes >= COMMIT_BYTES:
                await transaction.commit_async()
                transaction = tensorstore.Transaction(atomic=True)
                pending_bytes = 0
        await transaction.commit_async()
        return []

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)


async def _write(array: jax.Array, info: Any, transaction: tensorstore.Transaction) -> int:
    """Adds an array to a transaction, and returns its bytes."""
    await info.await_path_creation()
    spec = ocp.type_handlers.get_json_tspec_write(
        info, True, array.shape, array.shape, array.dtype, process_index=0
    )
    metadata = {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    stored = await tensorstore.open(
        spec | {"metadata": metadata}, create=True, context=info.ts_context, transaction=transaction
    )
    await stored.write(np.asarray(array))
    return array.nbytes


def _chunk_shape(array: jax.Array) -> list[int]:
    """Starts from one rank's slice, and halves its longest side until it is small enough."""
    shape = list(array.sharding.shard_shape(array.shape))
    while math.prod(shape) * array.dtype.itemsize > CHUNK_BYTES:
        longest = shape.index(max(shape))
        shape[longest] = math.ceil(shape[longest] / 2)
    return shape


def write_orbax(
    model: CausalLM, folder: Path, arrays: Mapping[str, Callable[[], jax.Array]]
) -> None:
    """Writes the arrays and their manifest. `arrays` maps each name to a function that reads it."""
    tree = {name: _Unread(read) for name, read in arrays.items()}
    registry = ocp.type_handlers.create_type_handler_registry((_Unread, _OneAtATime()))
    try:
        with _quiet():
            handler = ocp.PyTreeCheckpointHandler(
                use_ocdbt=True, use_zarr3=True, type_handler_registry=registry
            )
            ocp.Checkpointer(handler).save(
                folder.resolve() / ARRAYS_FOLDER, args=ocp.args.PyTreeSave(tree)
            )
    except LingError:
        raise
    except ValueError as error:  # TensorStore reports a full disk in this way
        raise OSError(str(error).partition(" [")[0]) from None
    manifest = {"format": FORMAT, "layout": str(model.partitioning.layout), "tensors": list(tree)}
    write_json(folder / MANIFEST_FILE, manifest)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Orbax, which logs a traceback for an error that it also raises."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
