"""Places an Executable's temporaries in one arena. Those that are never live together share bytes.

The largest are placed first, each at the lowest offset that is free for all of its life: the
"greedy by size" of Pisarchyk and Lee (arXiv:2001.03288).
"""

from dataclasses import replace
from itertools import count

import numpy as np

from ascend_xla_backend.graph.whole.bufferise import renamed
from ascend_xla_backend.program.dtypes import round_up
from ascend_xla_backend.program.steps import ALIGNMENT, Branch, Buffer, Loop, Steps, reads, writes


def place_temporaries(steps: Steps) -> Steps:
    """Returns the steps with an offset for each temporary, and the temporaries named in order."""
    lives = _lifetimes(steps)
    births, deaths = np.array(list(lives.values()), np.int64).reshape(-1, 2).T
    sizes = np.array([round_up(x.size, ALIGNMENT) for x in lives], np.int64)
    offsets = np.full(len(lives), -1, np.int64)
    for number in np.argsort(-sizes, kind="stable"):
        clashes = (offsets >= 0) & (births <= deaths[number]) & (deaths >= births[number])
        offset = 0
        for start, size in sorted(zip(offsets[clashes], sizes[clashes], strict=True)):
            if offset + sizes[number] <= start:
                break
            offset = max(offset, start + size)
        offsets[number] = offset
    placed = {x: replace(x, name=f"t{n}", offset=int(offsets[n])) for n, x in enumerate(lives)}
    return renamed(steps, placed)


def _lifetimes(steps: Steps) -> dict[Buffer, tuple[int, int]]:
    """Returns the first and the last moment at which each temporary holds a value."""
    lives: dict[Buffer, tuple[int, int]] = {}
    clock = count()

    def touch(*buffers: Buffer) -> int:
        now = next(clock)
        for buffer in buffers:
            if buffer.role == "temporary":
                birth, _ = lives.get(buffer, (now, now))
                lives[buffer] = birth, now
        return now

    def visit(region: Steps) -> None:
        for step in region:
            if isinstance(step, Loop):
                start = touch()
                visit(step.head)
                touch(step.condition)
                visit(step.body)
                # The next iteration needs whatever came from before the loop.
                touch(*(x for x, (birth, death) in lives.items() if birth < start < death))
            else:
                touch(*reads(step), *writes(step))
            for case in step.cases if isinstance(step, Branch) else ():
                visit(case)

    visit(steps)
    return lives
