"""Plots a sweep's throughput and memory, and the planner against published measurements."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from ascend_xla_backend.plotting import new_figure, plain_label
from ling_jax.planner.measured import Comparison
from ling_jax.planner.sweep import Point

MOST_NAMED = 8
_MEMORY_PARTS = {
    "weights": ("weights",),
    "recurrent state and history": ("kda_state", "convolution_history"),
    "paged cache": ("latent_cache", "index_cache"),
    "MTP and rollback": ("mtp_weights", "mtp_latent_cache", "rollback"),
    "workspace (estimate)": ("activations", "kernel_workspace"),
}


def plot_throughput(
    points: Sequence[Point], ranked: Sequence[Point], limit_ms: float, title: str, path: Path
) -> None:
    """Draws a line for each layout through its concurrencies, and names the best few."""
    with new_figure(path, (10, 5), overwrite=True) as figure:
        axes = figure.subplots()
        timed = [best for best in ranked if best.load]
        for place, (best, marker) in enumerate(zip(timed, cycle("os^vD<>P"), strict=False)):
            own = [point for point in points if point.layout == best.layout]
            line = sorted((x.load.tpot_ms.mean, x.tokens_per_s) for x in own if x.load)
            plot = partial(axes.plot, *zip(*line, strict=True), linewidth=1, markersize=5)
            if place < MOST_NAMED:
                plot(marker=marker, label=plain_label(best.name), zorder=99 - place)
            else:
                plot(marker=".", color="0.8", label="others" if place == MOST_NAMED else "")
        if not timed:
            axes.text(0.5, 0.5, "No layout fits.", ha="center", transform=axes.transAxes)
        axes.axvline(limit_ms, color="black", linestyle="--", linewidth=0.8, label="latency limit")
        axes.set(
            xlabel="modelled time per token, under load (ms)", ylabel="modelled reply tokens/s"
        )
        axes.set(title=plain_label(title), xlim=(0, None), ylim=(0, None))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot_memory(ranked: Sequence[Point], title: str, path: Path) -> None:
    """Draws a bar for each layout, divided by what the memory holds."""
    with new_figure(path, (10, 1.6 + 0.22 * len(ranked)), overwrite=True) as figure:
        axes = figure.subplots()
        places = np.arange(len(ranked))
        ends = np.zeros(len(ranked))
        for label, parts in _MEMORY_PARTS.items():
            held = (point.memory.rank_bytes for point in ranked)
            gib = np.array([sum(getattr(x, part) for part in parts) for x in held]) / 2**30
            if gib.any():
                axes.barh(places, gib, left=ends, label=label)
            ends = ends + gib
        budget = ranked[0].memory.budget_bytes / 2**30
        axes.axvline(budget, color="black", linestyle="--", linewidth=0.8, label="budget")
        names = [plain_label(f"{x.name} at {x.workload.concurrency}") for x in ranked]
        axes.set_yticks(places, names)
        axes.set(
            xlabel="GiB on each rank, at the concurrency shown",
            title=plain_label(title),
            ylim=(len(ranked) - 0.4, -0.6),
        )
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot_comparisons(rows: Sequence[Comparison], path: Path) -> None:
    """Draws modelled times against measured ones, for whole runs and for collectives."""
    runs = [row for row in rows if row.is_whole_run]
    collectives = [row for row in rows if not row.is_whole_run and row.unit == "us"]
    panels = (("Whole runs", "ms", runs), ("Collectives", "us", collectives))
    with new_figure(path, (10, 4.8)) as figure:
        for axes, (title, unit, own) in zip(figure.subplots(1, 2), panels, strict=True):
            groups = defaultdict(list)
            for row in own:
                name = f"{row.kernel}, {row.schedule}" if row.is_whole_run else row.fitted
                groups[name or "not fitted"].append((row.measured, row.modelled))
            for (name, points), marker in zip(groups.items(), cycle("os^vD<>P"), strict=False):
                axes.scatter(*zip(*points, strict=True), s=16, marker=marker, label=name)
            ends = np.array([0.7, 1.4]) * np.percentile([row.measured for row in own], [0, 100])
            axes.fill_between(ends, 0.85 * ends, 1.15 * ends, color="0.88", zorder=0, label="15%")
            axes.set(xscale="log", yscale="log", title=title)
            axes.set(xlabel=f"measured ({unit})", ylabel=f"modelled ({unit})")
            axes.legend()
