"""The time of a call if its collectives ran beside its launches, found by list scheduling."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from ascend_xla_backend.program.steps import Buffer, Collective, reads, writes
from ascend_xla_backend.timing.stream import TimedStep


def overlapped_us(steps: Sequence[TimedStep]) -> float:
    """Returns the time at which the last step ends.

    The cores and the links each take the step that can start first. Ties go by program order. A
    step waits only for what it reads, as if no temporaries shared memory.
    """
    awaited: list[set[int]] = []
    consumers = defaultdict(list)
    writers: dict[Buffer, int] = {}
    for number, timed in enumerate(steps):
        awaited.append({writers[x] for x in reads(timed.step) if x in writers})
        for producer in awaited[-1]:
            consumers[producer].append(number)
        writers.update(dict.fromkeys(writes(timed.step), number))

    resource = ["links" if isinstance(x.step, Collective) else "cores" for x in steps]
    free_at = {"links": 0.0, "cores": 0.0}
    inputs_at = [0.0] * len(steps)

    def entry(number: int) -> tuple[float, int]:
        return max(inputs_at[number], free_at[resource[number]]), number

    ready = [entry(number) for number in range(len(steps)) if not awaited[number]]
    while ready:
        start, number = heapq.heappop(ready)
        if entry(number) > (start, number):  # its resource has been taken since
            heapq.heappush(ready, entry(number))
            continue
        end = start + steps[number].time_us
        free_at[resource[number]] = end
        for consumer in consumers[number]:
            inputs_at[consumer] = max(inputs_at[consumer], end)
            awaited[consumer].remove(number)
            if not awaited[consumer]:
                heapq.heappush(ready, entry(consumer))
    return max(free_at.values())
