"""Packs the scheduler's work into arrays, in one of a few shapes so that few are compiled.

Every data-parallel replica pads its batch to the same shape, and the arrays hold the replicas'
parts end to end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from ling_jax.engine.micro_batches import piece_tokens
from ling_jax.engine.scheduler import MAX_PREFILL_ROWS, Batches
from ling_jax.kernels.rows import Rows
from ling_jax.modules.step import Step

SMALLEST_PREFILL = 32
BUCKET_RATIO = 4


class Shape(NamedTuple):
    """The padded shape of a replica's step. A stride above 1 has room for drafts."""

    rows: int
    tokens: int
    stride: int | None


def decode_shapes(rows: int, drafts: int, stages: int) -> list[Shape]:
    """Returns the shapes of the decode passes of up to `rows` sequences, the smallest first."""
    stride = 1 + drafts
    return [Shape(n, n * stride, stride) for n in _buckets(1, math.ceil(rows / stages))]


def prefill_shapes(rows: int, chunk: int, stages: int) -> list[Shape]:
    """Returns the shapes of the passes that read a chunk of up to `rows` prompts."""
    return [
        Shape(n, tokens, None)
        for n in sorted({1, min(rows, MAX_PREFILL_ROWS)})
        for tokens in _buckets(SMALLEST_PREFILL, piece_tokens(chunk, stages))
    ]


def pack(batches: Batches, shape: Shape, table_width: int, ahead: Sequence[Batches] = ()) -> Step:
    """Returns `batches` as a ragged batch of the given shape."""
    count, tokens, stride = shape
    lengths, positions, slots = np.zeros((3, len(batches), count), np.int32)
    table = np.zeros((len(batches), count, table_width), np.int32)
    for replica, batch in enumerate(batches):
        for row, work in enumerate(batch):
            lengths[replica, row] = work.length
            positions[replica, row] = work.start
            table[replica, row, : len(work.sequence.pages)] = work.sequence.pages
        # A step's slots must be distinct, so padding rows get ones that the batch does not use.
        used = [work.sequence.slot for work in batch]
        reserved = [work.sequence.slot for other in ahead for work in other[replica]]
        unused = sorted(set(range(count + len(reserved))).difference(used, reserved))
        slots[replica] = [*used, *unused][:count]
    widths = np.full_like(lengths, stride) if stride else lengths
    starts = widths.cumsum(1, np.int32) - widths
    rows = Rows(_flat(starts), _flat(lengths), _flat(positions), _flat(slots), stride)
    page_table = _flat(table).reshape(-1, table_width)
    token_ids = _token_ids(batches, starts, tokens, shift=0)
    return Step(token_ids, rows, page_table, is_speculative=(stride or 1) > 1)


def with_successors(step: Step, batches: Batches) -> Step:
    """Returns the step with each token's successor in its place."""
    starts = np.reshape(step.rows.starts, (len(batches), -1))
    replica_tokens = len(step.token_ids) // len(batches)
    return replace(step, token_ids=_token_ids(batches, starts, replica_tokens, shift=1))


def logit_rows(step: Step) -> int:
    """Returns the number of predictions that a step makes, for all replicas."""
    return len(step.token_ids) if step.is_speculative else step.rows.count


def padded(values: list[list[int]], size: int) -> Array:
    """Pads each replica's values with zeros, and joins them into one array of `size`."""
    width = size // len(values)
    padded = [row + [0] * (width - len(row)) for row in values]
    return _flat(np.array(padded, np.int32))


def _buckets(smallest: int, largest: int) -> list[int]:
    """Returns sizes that grow geometrically from `smallest`, and end with `largest`."""
    sizes = []
    while smallest < largest:
        sizes.append(smallest)
        smallest *= BUCKET_RATIO
    return [*sizes, largest]


def _flat(x: np.ndarray) -> Array:
    """Flattens a host array for a step, which takes it in place of a JAX array."""
    return cast(Array, x.ravel())


def _token_ids(batches: Batches, starts: np.ndarray, size: int, shift: int) -> Array:
    """Lays out each row's tokens and drafts, from `shift` tokens past the row's start."""
    flat = np.zeros((len(batches), size), np.int32)
    for replica, batch in enumerate(batches):
        for work, start in zip(batch, starts[replica].tolist(), strict=False):
            first = work.start + shift
            known = work.sequence.token_ids[first : first + work.length]
            ids = (known + work.sequence.drafts)[: work.length]
            flat[replica, start : start + len(ids)] = ids
    return _flat(flat)
