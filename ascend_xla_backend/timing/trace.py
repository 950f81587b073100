"""Timelines in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.files import Json, new_file
from ascend_xla_backend.program.instructions import PIPES
from ascend_xla_backend.timing.engine import CORES

if TYPE_CHECKING:
    from ascend_xla_backend.timing.profile import Profile

TRACKS = [f"{core}.{pipe}" for core in CORES for pipe in PIPES[core.rstrip("01")]]
Event = dict[str, Json]


def write_trace(profiles: Sequence[Profile], path: Path, overwrite: bool) -> None:
    """Writes the timelines of launches that follow each other."""
    write_events(_events(profiles), path, overwrite)


def write_events(events: Iterable[Event], path: Path, overwrite: bool) -> None:
    """Writes a trace file."""
    with new_file(path, overwrite=overwrite) as staged:
        lines = ",\n".join(map(json.dumps, events))
        staged.write_text(f'{{"displayTimeUnit": "ns", "traceEvents": [\n{lines}\n]}}\n')


def name_tracks(chip: Chip, threads: Mapping[str, int]) -> Iterator[Event]:
    """Yields the events that name a trace and its tracks, and put the tracks in order."""
    title = f"Ascend {chip.name}, modelled"
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
    for track, number in threads.items():
        about: Event = {"ph": "M", "pid": 1, "tid": number}
        yield about | {"name": "thread_name", "args": {"name": track}}
        yield about | {"name": "thread_sort_index", "args": {"sort_index": number}}


def _events(profiles: Sequence[Profile]) -> Iterator[Event]:
    threads = {track: number for number, track in enumerate(["launches", *TRACKS], 1)}
    yield from name_tracks(profiles[0].program.chip, threads)

    # One instruction's latency overlaps the next one's work, but a track's slices may not. They
    # are counted in the viewers' own whole nanoseconds, so that rounding cannot make them.
    free = dict.fromkeys(threads, 0)

    def piece(track: str, name: str, start_us: float, end_us: float) -> Event:
        start = max(free[track], round(start_us * 1000))
        free[track] = max(start, round(end_us * 1000))
        times = {"ts": start / 1000, "dur": (free[track] - start) / 1000}
        return {"ph": "X", "pid": 1, "tid": threads[track], "name": name, **times}

    origin = 0.0
    for profile in profiles:
        yield piece("launches", profile.program.name, origin, origin + profile.time_us)
        for span in profile.timeline:
            event = piece(
                span.track, span.instruction, origin + span.start_us, origin + span.end_us
            )
            details: Event = {"args": {"source": str(span.source)}} if span.source else {}
            if event["dur"]:
                yield event | {"cat": "wait" if span.is_wait else "work"} | details
        origin += profile.time_us
