"""Writes one Orbax checkpoint, with one parameter in memory at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from ling_jax.checkpoint.orbax_read import ARRAYS_FOLDER, FORMAT, MANIFEST_FILE
from ling_jax.errors import LingError
from ling_jax.files import write_json
from ling_jax.models.causal_lm import CausalLM

CHUNK_BYTES = 2**20  # small, so that a rank of any layout reads little more than its slice


@dataclass(frozen=True)
class _Unread:
    """A leaf of the saved tree, whose array is not in memory yet."""

    read: Callable[[], jax.Array]


class _OneAtATime(ocp.type_handlers.ArrayHandler):  # type: ignore[misc]
    """Reads and writes each leaf in turn, although Orbax hands over the whole tree at once."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        for value, info, options in zip(values, infos, args, strict=True):
            for commit in await super().serialize([value.read()], [info], [options]):
                commit.result()
        return []

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)


def write_orbax(
    model: CausalLM, folder: Path, arrays: Mapping[str, Callable[[], jax.Array]]
) -> None:
    """Writes the arrays and their manifest. `arrays` maps each name to a function that reads it."""
    tree = {name: _Unread(read) for name, read in arrays.items()}
    options = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
    with _quiet():
        registry = ocp.type_handlers.create_type_handler_registry((_Unread, _OneAtATime()))
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=True, use_zarr3=True, use_compression=False, type_handler_registry=registry
        )
        try:
            ocp.Checkpointer(handler).save(
                folder.resolve() / ARRAYS_FOLDER, args=ocp.args.PyTreeSave(tree, options)
            )
        except LingError:
            raise
        except ValueError as error:  # TensorStore reports a full disk in this way
            raise OSError(str(error).partition(" [")[0]) from None
    manifest = {"format": FORMAT, "layout": str(model.partitioning.layout), "tensors": list(tree)}
    write_json(folder / MANIFEST_FILE, manifest)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Orbax's warning about the chunk size, which it repeats for each array."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
