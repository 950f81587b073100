"""Fits the planner's constants to the published measurements in ling_jax/planner/data.

python scripts/fit_planner.py modes     # prints each topology's modes
python scripts/fit_planner.py stacks    # prints the vendor stacks, and their errors
python scripts/fit_planner.py record    # compiles the published runs' steps again

Copy what is printed into sharding/topologies and ling_jax/planner/data/stacks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import typer
from scipy.optimize import least_squares

from ling_jax.planner import serving
from ling_jax.planner.measured import published_collectives
from ling_jax.planner.serving import METRICS, Metric, PublishedRun, publisher
from ling_jax.planner.stacks import find_stack
from sharding import find_topology
from sharding.fitting import fit_mode

app = typer.Typer(add_completion=False)

# The two stacks are one program, with decode captured or not, so they share all else. Each constant
# starts at a round guess, to which a weak prior returns it where the rows say nothing.
GUESSES = {
    "request_us": 10_000,
    "step_us": 1000,
    "sequence_us": 100,
    "prefill_launch_us": 200,
    "decode_launch_us": 100,
    "collective_launch_us": 100,
    "prefill_factor": 1,
    "decode_factor": 1,
}
PRIOR = 0.03  # a constant that is e times its guess costs as much as an error of this share
ROBUST_FROM = 0.1

Errors = dict[tuple[PublishedRun, Metric], float]


@app.command()
def modes() -> None:
    """Fits each mode to its own source."""
    groups = defaultdict(list)
    for row in published_collectives():
        groups[row.topology, row.mode].append(row.measurement)
    for (topology, name), measurements in groups.items():
        print(topology, replace(fit_mode(name, measurements, find_topology(topology)), basis=""))


@app.command()
def stacks() -> None:
    """Fits the vendor's stacks to all the runs, and then without each source in turn."""
    runs = serving.published_runs()
    constants = _fit(runs)
    for name, value in constants.items():
        print(f"{name} = {value:.3g}")
    print("\n| Left out | Rows | First token | Time per token |\n|---|---|---|---|")
    _print_row("Nothing", _errors(runs, constants))
    held_out: Errors = {}
    for source in dict.fromkeys(publisher(run.source) for run in runs):
        own = [run for run in runs if publisher(run.source) == source]
        errors = _errors(own, _fit([run for run in runs if run not in own]))
        _print_row(source, errors)
        held_out |= errors
    _print_row("Each in turn", held_out)
    for stack in dict.fromkeys(run.stack for run in runs):
        _print_row(
            f"Each in turn, {stack}", {x: e for x, e in held_out.items() if x[0].stack == stack}
        )


@app.command()
def record(
    configs: Annotated[
        Path | None, typer.Option(help="A folder of configs like qwen3-8b.json; else the Hub's.")
    ] = None,
) -> None:
    """Rewrites the recorded steps, as a change to the compiler or the timing model requires."""
    samples = {}
    for run in serving.published_runs():
        print(run.id, run.model, flush=True)
        samples[run.id] = serving.fresh_samples(run, configs)
    serving.record_samples(samples)


def _fit(runs: Sequence[PublishedRun]) -> dict[str, float]:
    def constants(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(GUESSES, (np.exp(logs) * [*GUESSES.values()]).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log1p([*_errors(runs, constants(logs)).values()]), PRIOR * logs)

    options = {"loss": "cauchy", "f_scale": ROBUST_FROM, "ftol": 1e-3}
    return constants(least_squares(residuals, np.zeros(len(GUESSES)), **options).x)


def _errors(runs: Sequence[PublishedRun], constants: Mapping[str, float]) -> Errors:
    errors = {}
    for run in runs:
        stack = find_stack(run.stack)
        captured = {} if stack.constants.decode_launch_us else {"decode_launch_us": 0}
        stack = replace(
            stack, constants=stack.constants.model_copy(update={**constants, **captured})
        )
        for metric, planned in serving.predict(run, _samples()[run.id], stack).items():
            errors[run, metric] = planned / run.measured[metric] - 1
    return errors


_samples = cache(serving.recorded_samples)


def _print_row(name: str, errors: Errors) -> None:
    by_metric = ([abs(e) for (_, of), e in errors.items() if of == metric] for metric in METRICS)
    medians = " | ".join(f"{median(own):.1%}" if own else "" for own in by_metric)
    print(f"| {name} | {len(errors)} | {medians} |", flush=True)


if __name__ == "__main__":
    app()
