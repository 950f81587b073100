"""Traces a loop over the blocks of an axis that a mask leaves."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jax import Array, lax

from ascend_xla_backend.graph.ir.masks import Condition, Integer, Masking
from ascend_xla_backend.graph.tiling.loops import BlockRun

_Carry = TypeVar("_Carry")
Bound = int | Array  # of a loop


def block_ranges(
    run: BlockRun, masking: Masking | None
) -> list[tuple[Bound, Bound, list[Condition]]]:
    """Returns the ranges of a run's blocks that a mask leaves, and what is known in each."""

    def blocks_before(position: Integer) -> Bound:
        if isinstance(position, Array):
            return lax.min(lax.div(lax.max(position - run.start, 0), run.size), run.count)
        return int(np.clip((position - run.start) // run.size, 0, run.count))

    if masking is None:
        return [(0, run.count, [])]
    live, clear, known = masking
    low = blocks_before(live.low)
    high = blocks_before(live.high + (run.size - 1))
    is_causal = not isinstance(clear.low, Array) and clear.low == 0 and isinstance(high, Array)
    if not (known and is_causal and run.count > 2):
        return [(low, high, [])]
    edge = lax.min(lax.max(blocks_before(clear.high), low), high)
    return [(low, edge, known), (edge, high, [])]


def short_loop(
    low: Bound, high: Bound, body: Callable[[Bound, _Carry], _Carry], carry: _Carry
) -> _Carry:
    """A `fori_loop` that is not worth unrolling. The kernel compiler leaves a `while` as it is."""
    _, carry = lax.while_loop(
        lambda state: state[0] < high, lambda state: (state[0] + 1, body(*state)), (low, carry)
    )
    return carry
