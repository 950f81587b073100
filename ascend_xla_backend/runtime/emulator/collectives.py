"""What a collective gives each rank. On the emulator, this stands in for Huawei's HCCL."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.steps import Collective

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def exchange(step: Collective, sent: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Returns the bytes that each rank receives, given those that each sends.

    Groups whose ranks are not in `sent` take no part.
    """
    if step.kind == "permute":
        received = {rank: np.zeros_like(data) for rank, data in sent.items()}
        return received | {to: sent[rank].copy() for rank, to in step.groups if rank in sent}
    received = {}
    for group in step.groups:
        if group[0] in sent:
            parts = [sent[rank] for rank in group]
            received.update(zip(group, _within_group(step, parts), strict=True))
    return received


def _within_group(step: Collective, parts: list[np.ndarray]) -> list[np.ndarray]:
    members = len(parts)
    match step.kind:
        case "all_gather":
            return [np.concatenate(parts)] * members
        case "all_reduce":
            return [_reduce(step, parts)] * members
        case "reduce_scatter":
            return np.split(_reduce(step, parts), members)
    pieces = [np.split(part, members) for part in parts]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def _reduce(step: Collective, parts: list[np.ndarray]) -> np.ndarray:
    """Combines the parts in rank order. 16-bit floats are rounded once, at the end."""
    dtype = NUMPY[step.dtype]
    wide = np.float32 if step.dtype in FLOATS else dtype
    with np.errstate(all="ignore"):
        total = reduce(_REDUCTIONS[step.reduction], (x.view(dtype).astype(wide) for x in parts))
        return np.asarray(total).astype(dtype).view(np.uint8)
