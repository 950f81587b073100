"""Timelines as a picture: how busy each pipe is over a launch, and a close view of its middle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.plotting import new_figure, plain_label
from ascend_xla_backend.timing.trace import TRACKS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ascend_xla_backend.timing.profile import Profile, Span

MAX_LAUNCHES = 8
BINS = 400
CLOSE_SPANS = 1500
COLOURS = [f"C{n}" for n in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # the default cycle, less its grey
OTHER = "0.75"


def write_picture(profiles: Sequence[Profile], path: Path, overwrite: bool) -> None:
    if len(profiles) > MAX_LAUNCHES:
        raise AscendError(
            f"A picture holds {MAX_LAUNCHES} launches, not {len(profiles)}.",
            fix="Write a trace instead.",
        )
    with new_figure(path, (12, 6 * len(profiles)), overwrite) as figure:
        panels = figure.subplots(2 * len(profiles), squeeze=False).reshape(-1, 2)
        for profile, (whole, close) in zip(profiles, panels, strict=True):
            work = [span for span in profile.timeline if not span.is_wait]
            active = {span.track for span in work}
            tracks = [track for track in TRACKS if track in active] or TRACKS[:1]
            _draw_whole(whole, profile, work, tracks)
            whole.axvspan(*_draw_close(close, work, tracks), fill=False, edgecolor="C3")
            for axes in (whole, close):
                axes.set_yticks(range(len(tracks)), tracks)
                axes.set(ylim=(len(tracks) - 0.5, -0.5), xlabel="modelled time (us)")


def _draw_whole(axes: Axes, profile: Profile, work: list[Span], tracks: list[str]) -> None:
    program = profile.program
    end = max((x.end_us for x in work), default=profile.time_us)
    edges = np.linspace(0, end, BINS + 1)
    shares = [_busy_shares([x for x in work if x.track == track], edges) for track in tracks]
    image = axes.imshow(
        shares, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest",
        extent=(0, end, len(tracks) - 0.5, -0.5),
    )  # fmt: skip
    axes.figure.colorbar(image, cax=axes.inset_axes((1.015, 0, 0.012, 1)), label="share busy")
    axes.set_title(
        f"{plain_label(program.name)} on the {program.chip.name}: "
        f"{profile.time_us:,.1f} us modelled. The last of {program.groups} core groups to finish:"
    )


def _busy_shares(spans: list[Span], edges: np.ndarray) -> np.ndarray:
    """Returns the share of each bin that is busy. Time that two spans share counts once."""
    times = [0.0]
    totals = [0.0]
    for span in spans:
        start = max(span.start_us, times[-1])
        if span.end_us > start:
            times += start, span.end_us
            totals += totals[-1], totals[-1] + span.end_us - start
    return np.diff(np.interp(edges, times, totals)) / np.diff(edges)


def _draw_close(axes: Axes, work: list[Span], tracks: list[str]) -> tuple[float, float]:
    """Draws the middle of a launch by source line, and returns the times that it shows."""
    middle = work[max(0, len(work) - CLOSE_SPANS) // 2 :][:CLOSE_SPANS]
    if not middle:
        return 0, 0
    left = middle[0].start_us
    right = middle[-1].end_us
    by_source: dict[str, list[Span]] = defaultdict(list)
    for span in work:
        if span.end_us > left and span.start_us < right:
            by_source[str(span.source or "")].append(span)
    others = by_source.pop("", [])
    ranked = sorted(by_source.items(), key=lambda x: sum(s.start_us - s.end_us for s in x[1]))
    others += (span for _, spans in ranked[len(COLOURS) :] for span in spans)
    for (label, spans), colour in (*zip(ranked, COLOURS, strict=False), (("other", others), OTHER)):
        rows = [tracks.index(x.track) for x in spans]
        starts = [x.start_us for x in spans]
        widths = [x.end_us - x.start_us for x in spans]
        axes.barh(rows, widths, 0.8, starts, color=colour, label=label if spans else None)
    axes.set(xlim=(left, right), title="The red box, by source line:")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return left, right
