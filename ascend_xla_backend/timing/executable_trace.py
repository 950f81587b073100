"""An Executable's timeline for Perfetto: each step is a slice inside those of its named scopes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.files import Json
from ascend_xla_backend.timing.stream import TimedStep
from ascend_xla_backend.timing.trace import Event, name_tracks, write_events

_THREAD = 1


def write_executable_trace(
    chip: Chip, steps: Sequence[TimedStep], path: Path, overwrite: bool
) -> None:
    """Writes steps that follow each other."""
    # They are in the viewers' own whole nanoseconds, so that rounding cannot upset the nesting.
    times = [round(1000 * x) for x in accumulate((x.time_us for x in steps), initial=0.0)]
    scopes = [x.step.scope.split("/") if x.step.scope else [] for x in steps]

    def piece(name: str, category: str, first: int, last: int) -> Event:
        extent = {"ts": times[first] / 1000, "dur": (times[last + 1] - times[first]) / 1000}
        return {"ph": "X", "pid": 1, "tid": _THREAD, "name": name, "cat": category, **extent}

    def nested(numbers: Sequence[int], depth: int) -> Iterator[Event]:
        for names, group in groupby(numbers, lambda n: scopes[n][depth : depth + 1]):
            inside = list(group)
            if names:
                yield piece(names[0], "scope", inside[0], inside[-1])
                yield from nested(inside, depth + 1)
                continue
            for number in inside:
                step = steps[number]
                category = "launch" if step.simulated else "collective"
                yield piece(step.name, category, number, number) | {"args": _details(step)}

    events = [*name_tracks(chip, {"steps": _THREAD}), *nested(range(len(steps)), 0)]
    write_events(events, path, overwrite)


def _details(timed: TimedStep) -> dict[str, Json]:
    details: dict[str, Json] = {"source": str(timed.step.source)} if timed.step.source else {}
    if timed.simulated:
        details["groups"] = timed.program.groups
        details["roofline_us"] = max(vars(timed.simulated.roofline).values())
    return details
