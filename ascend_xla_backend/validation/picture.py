"""The plot of modelled against measured times."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.plotting import new_figure
from ascend_xla_backend.validation.families import family_of
from ascend_xla_backend.validation.predict import Prediction

BAND = 0.25


def write_scatter(predictions: Sequence[Prediction], path: Path, overwrite: bool) -> None:
    points = [x for x in predictions if x.error is not None]
    if not points:
        raise AscendError(
            "No row has both times, so there is nothing to plot.", fix="Fill in time_us."
        )
    measured, modelled = np.array([(x.row.time_us, x.time_us) for x in points]).T
    families = np.array([family_of(x.row) for x in points])
    ends = np.array([min(*measured, *modelled) / 2, max(*measured, *modelled) * 2])
    with new_figure(path, (10.5, 4.6), overwrite) as figure:
        times, errors = figure.subplots(1, 2)
        times.plot(ends, ends, color="0.6", linewidth=0.8)
        errors.axhspan(-BAND, BAND, color="0.93", label=f"within {BAND:.0%}")
        errors.axhline(0, color="0.6", linewidth=0.8)
        for family, marker in zip(sorted(set(families)), cycle("os^vD<>P"), strict=False):
            x = measured[families == family]
            y = modelled[families == family]
            times.scatter(x, y, 22, marker=marker, zorder=2)
            errors.scatter(x, y / x - 1, 22, marker=marker, label=family, zorder=2)
        times.set(yscale="log", ylim=ends, ylabel="modelled (us)", title="Time")
        errors.set(ylabel="modelled / measured - 1", title="Error")
        errors.yaxis.set_major_formatter("{x:.0%}")
        for axes in (times, errors):
            axes.set(xscale="log", xlim=ends, xlabel="measured on hardware, as published (us)")
        errors.legend(loc="upper left", bbox_to_anchor=(1, 1))
