"""Divides a step into micro-batches, so that pipeline stages can work at the same time."""

import math
from dataclasses import replace

from ling_jax.engine.scheduler import Plan, Work

# Each piece of a prefill chunk reads the weights again, which a shorter one would not repay.
SMALLEST_PIECE = 256


def micro_batches(plan: Plan, stages: int) -> list[Plan]:
    """Returns the passes of a step, in the order in which every stage runs them.

    The decode rows are dealt evenly into up to `stages` passes, the smaller ones first. Then the
    prefill chunk is cut into up to `stages` consecutive pieces. No pass has both kinds, and the
    first has all the copies.
    """
    count = min(stages, len(plan.decode))
    passes = [Plan(decode=plan.decode[first::count]) for first in reversed(range(count))]
    tokens = sum(work.length for work in plan.prefill)
    passes += [Plan(prefill=piece) for piece in _cut(plan.prefill, piece_tokens(tokens, stages))]
    if plan.copies:
        first, *others = passes or [Plan()]
        return [replace(first, copies=plan.copies), *others]
    return passes


def piece_tokens(tokens: int, stages: int) -> int:
    """Returns the length of the longest piece of a prefill chunk of that many tokens."""
    return min(tokens, max(SMALLEST_PIECE, math.ceil(tokens / stages)))


def _cut(chunk: list[Work], size: int) -> list[list[Work]]:
    """Cuts a chunk after every `size` tokens. A prompt may go on in the next piece."""
    pieces: list[list[Work]] = []
    room = 0
    for work in chunk:
        start = work.start
        end = start + work.length
        while start < end:
            if not room:
                pieces.append([])
                room = size
            length = min(room, end - start)
            pieces[-1].append(Work(work.sequence, start, length))
            start += length
            room -= length
    return pieces
